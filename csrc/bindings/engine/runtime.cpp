// The objects from which Python puts a communicator together, and its view of a call.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "base/thread.h"
#include "bindings/engine/call.h"
#include "bindings/engine/module.h"
#include "transport/mpi/ompio.h"

namespace mpicoll {
namespace {

using namespace nb::literals;
using Lock = Runtime::Lock;
using BoardPair = std::pair<Block, std::uint64_t>;

void make_mpi(Mpi* mpi, const std::array<std::uintptr_t, 8>& functions, MpiHandle comm,
              MpiHandle byte, int any_source, int last_tag, std::size_t source_offset) {
    static_assert(sizeof functions == sizeof(Mpi::Functions));
    new (mpi) Mpi{{}, comm, byte, any_source, last_tag, source_offset};
    std::memcpy(static_cast<void*>(&mpi->call), functions.data(), sizeof functions);
}

std::shared_ptr<Endpoint> make_endpoint(int rank, std::vector<int> local_ranks,
                                        std::shared_ptr<SharedFile> file, std::optional<Mpi> mpi,
                                        bool oversubscribed) {
    const auto size =
        std::count_if(local_ranks.begin(), local_ranks.end(), [](int local) { return local >= 0; });
    auto pool = file ? std::make_unique<Pool>(file, local_ranks.at(rank), size) : nullptr;
    return std::make_shared<Endpoint>(rank, std::move(local_ranks), std::move(pool), mpi,
                                      oversubscribed, Tuning{});
}

using Steps = std::vector<std::tuple<int, bool, Topology::Step::Then>>;
using Tree = std::tuple<std::vector<int>, int, std::vector<int>, bool, Steps>;

std::shared_ptr<Topology> make_topology(int rank, std::vector<int> members, std::vector<int> local,
                                        std::optional<Tree> tree) {
    auto made =
        std::make_shared<Topology>(Topology{rank, std::move(members), std::move(local), {}, {}});
    if (!tree) return made;
    auto& [order, parent, children, reduces, steps] = *tree;
    made->positions.resize(order.size());
    for (std::size_t i = 0; i < order.size(); ++i) made->positions.at(order[i]) = i;
    made->tree = {std::move(order), parent, std::move(children), reduces, {}};
    for (const auto& [peer, sends, then] : steps) made->tree->steps.push_back({peer, sends, then});
    return made;
}

// Unlike Python's mmap, it holds no descriptor.
nb::object map_file(int fd, npy_intp bytes) {
    using Mapping = std::pair<void*, std::size_t>;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start == MAP_FAILED) throw Fault{Fault::system, errno};
    nb::capsule owner(new Mapping(start, bytes), [](void* held) noexcept {
        const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(held));
        munmap(mapping->first, mapping->second);
    });
    nb::object array = checked(PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, start));
    if (PyArray_SetBaseObject(as_array(array), owner.release().ptr())) nb::raise_python_error();
    return array;
}

void mark_helper_thread() { in_helper_thread = true; }

void bind_endpoint(nb::module_& module) {
    nb::class_<SharedFile>(module, "SharedFile")
        .def(nb::init<int>())
        .def("mapped_bytes", &SharedFile::mapped_bytes);
    nb::class_<Mpi>(module, "Mpi").def("__init__", make_mpi);
    nb::class_<Topology>(module, "Topology");
    module.def("topology", make_topology, "rank"_a, "members"_a, "local"_a, "tree"_a.none());
    nb::class_<MpiCollectives>(module, "MpiCollectives")
        .def(nb::init<std::vector<std::uintptr_t>, std::vector<std::uintptr_t>,
                      std::vector<MpiHandle>, std::vector<MpiHandle>, std::uintptr_t, MpiHandle,
                      MpiHandle>());
    nb::class_<Tuning>(module, "Tuning")
        .def_rw("serves_mpi", &Tuning::serves_mpi)
        .def_rw("ring", &Tuning::ring)
        .def_rw("direct_handicap", &Tuning::direct_handicap);
    nb::class_<Endpoint>(module, "Endpoint")
        .def_rw("tuning", &Endpoint::tuning)
        .def_ro("oversubscribed", &Endpoint::oversubscribed)
        .def_ro("networked", &Endpoint::networked);
    module.def("endpoint", make_endpoint, "rank"_a, "local_ranks"_a, "file"_a.none(),
               "mpi"_a.none(), "oversubscribed"_a);
    module.def("mark_helper_thread", mark_helper_thread);
    module.def("name_thread", [] { pthread_setname_np(pthread_self(), "mpicoll"); });
    module.def("watch_addresses", [] {
        return std::pair(reinterpret_cast<std::uintptr_t>(&calls_completed),
                         reinterpret_cast<std::uintptr_t>(mark_helper_thread));
    });
    module.def("shield_ompio", shield_ompio);
    module.def("map_file", map_file);
    module.def("bytes_read_directly", [] { return bytes_read_directly.load(); });
    module.def("bytes_written_directly", [] { return bytes_written_directly.load(); });
    module.def("use_huge_pages", [](bool use) { use_huge_pages = use; });

    // It is never freed: a forked child must not touch it, and its thread may outlast Python.
    module.def(
        "runtime",
        [](bool threaded, nb::object adapt, nb::object name_op, nb::object decode) {
            return new Runtime(threaded, std::move(adapt), std::move(name_op), std::move(decode));
        },
        nb::rv_policy::reference);
    nb::class_<Runtime>(module, "Runtime")
        .def("stop", [](Runtime& self) { WithoutGil{}, self.engine.stop(); })
        .def("drain",
             [](Runtime& self, Endpoint& endpoint) {
                 const Lock held(self);
                 while (endpoint.poll()) {
                 }
                 endpoint.flush();
                 return !endpoint.sending();
             })
        .def("expect_group",
             [](Runtime& self, Endpoint& endpoint) -> BoardPair {
                 const Lock held(self);
                 const BoardName name = endpoint.boards ? endpoint.boards->offer() : BoardName{};
                 endpoint.expect_group(true);
                 return {name.block, name.departed};
             })
        .def("stop_expecting",
             [](Runtime& self, Endpoint& endpoint, Block unused) {
                 const Lock held(self);
                 if (unused) endpoint.boards->keep({unused, 0});
                 endpoint.expect_group(false);
             })
        .def(
            "declare_heap",
            [](Runtime& self, Endpoint& endpoint, int fd, std::uintptr_t start, std::size_t bytes) {
                const Lock held(self);
                endpoint.heap.declare(fd, start, bytes);
            })
        .def("enter_cell",
             [](Runtime& self, const std::vector<Endpoint*>& endpoints, std::uint64_t running,
                const std::vector<std::uint64_t>& failed) {
                 const Lock held(self);
                 self.cell = {running, failed.empty() ? 0 : failed.back()};
                 self.cell_thread = pthread_self();
                 for (Endpoint* endpoint : endpoints) endpoint->enter_cell(running, failed);
             })
        .def("packets",
             [](Runtime& self, Endpoint& endpoint, int rank) {
                 const Lock held(self);
                 return std::pair(endpoint.link(rank).sent, endpoint.link(rank).received);
             })
        .def("unreceived", [](Runtime& self, Endpoint& endpoint) {
            const Lock held(self);
            std::vector<std::tuple<std::uint64_t, int, Tag>> first;
            for (const auto& [group, source, tag] : std::exchange(endpoint.unreceived, {}))
                first.emplace_back(group, source, tag);
            return std::pair(std::exchange(endpoint.unreceived_count, 0), first);
        });
}

void make_context(Context* place, Runtime& runtime, std::shared_ptr<Endpoint> endpoint,
                  std::shared_ptr<Topology> topology, std::uint64_t id, PlanCache& plans,
                  std::uint64_t site, Trace* trace) {
    new (place)
        Context{runtime, {std::move(endpoint), std::move(topology), id}, plans, site, trace};
}

// Reads something of a communicator under the lock.
template <class Read>
auto locked(Context& context, Read read) {
    const Lock held(context.runtime);
    return read(context.group);
}

// The call that cannot give up, if any: its name, number, timeout and peers, and its progress.
nb::object committed(Context& context) {
    PyObject* name = nullptr;
    std::tuple<std::int64_t, double, std::vector<int>, std::uint64_t> found;
    locked(context, [&](Group& group) {
        const Request* inner = group.collectives.front();
        const Request* outer = group.collectives.find([](const Request& r) { return !r.nested; });
        if (!outer || !inner->committed()) return;
        const Call& call = *static_cast<Call*>(outer->owner);
        name = call.method->name,
        found = {outer->number, call.timeout, inner->awaited(), group.moves};
    });
    if (!name) return nb::none();
    return nb::make_tuple(nb::handle(name), found);
}

void bind_context(nb::module_& module) {
    nb::class_<Context>(module, "Context")
        .def("__init__", make_context, "runtime"_a, "endpoint"_a, "topology"_a, "id"_a, "plans"_a,
             "site"_a, "trace"_a.none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 6>(),
             nb::keep_alive<1, 8>())
        .def_rw("timeout", &Context::timeout)
        .def_rw("closed", &Context::closed)
        .def_rw("same_line", &Context::same_line)
        .def_rw("busy", &Context::busy)
        .def_rw("thread", &Context::thread)
        .def_ro("promised", &Context::promised)
        .def_rw("offer", &Context::offer, nb::for_setter(nb::arg().none()))
        .def("open",
             [](Context& self, BoardPair board) {
                 const Lock held(self.runtime);
                 self.runtime.engine.open(self.group, {board.first, board.second});
                 self.while_open = nb::find(self);
             })
        .def("close",
             [](Context& self) {
                 locked(self, [&](Group& group) { self.runtime.engine.close(group); });
                 self.runtime.collect();
                 self.while_open.reset();
             })
        .def(
            "connect",
            [](Context& self, std::optional<MpiCollectives> mpi) {
                locked(self, [&](Group& group) { group.connected = true, group.mpi = mpi; });
            },
            "mpi"_a.none())
        .def("allow_greetings",
             [](Context& self) { locked(self, [](Group& g) { g.may_greet = true; }); })
        .def("committed", committed)
        .def("counts",
             [](Context& self) {
                 return locked(self, [](Group& g) { return std::pair(g.issued, g.settled); });
             })
        .def("agreements",
             [](Context& self) {
                 return locked(self, [](Group& g) { return g.agreement.value().number(); });
             })
        .def("unmatched",
             [](Context& self) {
                 std::vector<std::pair<int, Tag>> found;
                 locked(self, [&](Group& group) {
                     group.matcher.for_each_unexpected([&](Arrival& arrival) {
                         const Envelope& envelope = arrival.envelope();
                         if (envelope.tag >= 0) found.emplace_back(envelope.source, envelope.tag);
                     });
                 });
                 return found;
             })
        .def("note_progress", [](Context& self) { locked(self, [](Group& g) { ++g.moves; }); })
        .def("started", [](Context& self) {
            // Python objects are made only after the lock is free: a finaliser might want it.
            std::vector<std::pair<nb::object, Place>> found;
            locked(self, [&](Group& group) {
                group.requests.for_each([&](Request& request) {
                    const Call& call = *static_cast<Call*>(request.owner);
                    if (request.started && !request.nested && !request.unmatched())
                        found.emplace_back(nb::borrow(call.handle), call.place);
                });
            });
            nb::list pending;
            for (const auto& [handle, place] : found)
                pending.append(nb::make_tuple(handle, name_of_handle(handle), place.describe()));
            return pending;
        });
}

// What a call is waiting for: the name and number of the call that holds it up, which may be
// itself, the ranks that this needs, whether any one of them will do, and a count of its progress.
nb::tuple holdup(const CallView& view) {
    Call& call = view.get();
    PyObject* name = call.method->name;
    std::int64_t number = -1;
    std::vector<int> peers;
    bool either = false;
    std::uint64_t moves = 0;
    locked(call.context(), [&](Group& group) {
        const Request* inner = &call.request;
        moves = inner->moves;
        if (inner->collective() || inner->nested) {
            const auto is_outer = [](const Request& each) { return !each.nested; };
            const Request* outer = group.collectives.find(is_outer);
            if (!outer) return;
            name = static_cast<Call*>(outer->owner)->method->name;
            number = outer->number, moves = group.moves;
            if (inner->collective()) inner = group.collectives.front();
        }
        if (inner->state() == Request::State::running) peers = inner->awaited();
        either = inner->source == any_source && inner->unmatched();
    });
    return nb::make_tuple(nb::handle(name), number, peers, either, moves);
}

// What a call cannot finish without, where that is certain: whether all ranks have to come to the
// collective that holds it up, the source from which no message has matched, the rank that has yet
// to take its message, the tag, and the neighbours from which nothing has come.
std::tuple<bool, int, int, Tag, std::vector<int>> needs(const CallView& view) {
    const Request& request = view.get().request;
    return locked(view.get().context(), [&](Group& group) {
        std::tuple found(false, Request::nobody, Request::nobody, request.tag, std::vector<int>());
        auto& [everyone, source, dest, tag, neighbors] = found;
        if (request.nested || request.state() != Request::State::running) return found;
        if (!request.collective()) neighbors = request.silent_neighbors();
        if (request.collective()) {
            const Request* first = group.collectives.front();
            if (!first || first->nested) return found;
            everyone = first->agreeing();
            if (first->program->greets && first->state() == Request::State::running)
                neighbors = first->silent_neighbors();
        } else if (request.source != Request::nobody && request.match.outcome == Match::none) {
            source = request.source;
        } else if (request.dest != request.source &&
                   (request.source == Request::nobody || request.match.source != request.dest)) {
            const std::vector<int> awaited = request.awaited();
            if (std::count(awaited.begin(), awaited.end(), request.dest)) dest = request.dest;
        }
        return found;
    });
}

nb::object place_of(const Call& call) {
    return (call.place.code ? call.place : Place::of_caller()).describe();
}

// Ends a call that is no collective with an error, and leaves its communicator open.
void give_up(const CallView& view, nb::object error) {
    Call& call = view.get();
    const Lock held(call.context().runtime);
    if (call.context().runtime.engine.cancel(call.request, true)) call.error = std::move(error);
}

// The plan goes on once the callback returns. Its neighbours differ unless they give the same word.
void proceed(const CallView& view, std::uint64_t word, bool refused) {
    Call& call = view.get();
    call.request.sign(word), call.request.pass_call(), call.proceeds = true;
    if (refused) call.request.set(Header::refused);
}

nb::object or_none(const nb::object& object) { return object ? object : nb::none(); }

void bind_view(nb::module_& module) {
    const auto request = [](const CallView& view) -> Request& { return view.get().request; };
    nb::class_<CallView>(module, "Call")
        .def_prop_ro("method", [](CallView& v) { return nb::borrow((PyObject*)v.get().method); })
        .def_prop_ro("arguments",
                     [](CallView& view) {
                         const Call& call = view.get();
                         nb::dict named;
                         for (int i = 0; i < call.method->count; ++i)
                             named[nb::handle(call.method->names[i])] =
                                 nb::handle(call.arguments[i]);
                         return named;
                     })
        .def_prop_ro("source", [](CallView& view) { return view.get().plan->source; })
        .def_prop_ro("kept",
                     [](CallView& view) {
                         Call& call = view.get();
                         if (call.offered && !call.kept) call.run_hooks(false, true);
                         return or_none(call.kept);
                     })
        .def_prop_ro("placement", [](CallView& view) { return view.get().placement; })
        .def_prop_ro("offered", [](CallView& view) { return or_none(view.get().offered); })
        .def_prop_ro("device_arrays", [](CallView& view) { return view.get().device_arrays; })
        .def_prop_ro("summary",
                     [](CallView& view) {
                         const Call& call = view.get();
                         const Request& found = call.request;
                         return nb::make_tuple(found.callback, found.flags, found.number,
                                               place_of(call), call.timeout);
                     })
        .def_prop_ro("refusal", [](CallView& view) { return or_none(view.get().refusal); })
        .def_prop_ro("timeout", [](CallView& view) { return view.get().timeout; })
        .def_prop_rw(
            "watcher", [](CallView& view) { return or_none(view.get().watcher); },
            [](CallView& view, nb::object watcher) { view.get().watcher = std::move(watcher); })
        .def_prop_ro("place", [](CallView& view) { return place_of(view.get()); })
        .def_prop_ro("started", [=](CallView& view) { return request(view).started; })
        .def_prop_ro("nested", [=](CallView& view) { return request(view).nested; })
        .def_prop_ro("cell", [=](CallView& view) { return request(view).stamp.running; })
        .def_prop_ro("number", [=](CallView& view) { return request(view).number; })
        .def_prop_ro("flags", [=](CallView& view) { return request(view).flags; })
        .def_prop_ro("differing", [=](CallView& view) { return request(view).differing; })
        .def_prop_ro("greetings", [=](CallView& view) { return request(view).group->greetings; })
        .def_prop_ro("callback", [=](CallView& view) { return request(view).callback; })
        .def_prop_ro(
            "match",
            [=](CallView& v) { return std::pair(request(v).match.source, request(v).match.tag); })
        .def_prop_ro("unprovided",
                     [=](CallView& view) {
                         const Request& found = request(view);
                         return found.provided == Operands::Provided::yes ? -1 : found.shaped;
                     })
        .def_prop_ro("form",
                     [=](CallView& view) -> nb::object {
                         const Description* adopted = request(view).operands.adopted;
                         if (!adopted) return nb::none();
                         return nb::bytes(adopted->form().data, adopted->form().bytes);
                     })
        .def("take_fault",
             [=](CallView& view) -> nb::tuple {
                 const auto [kind, detail] = request(view).fault;
                 if (kind != Fault::ufunc) return nb::make_tuple(kind, detail);
                 request(view).fault = {Fault::closed};
                 return nb::make_tuple(kind, nb::steal(reinterpret_cast<PyObject*>(detail)));
             })
        .def("shapes",
             [=](CallView& view, std::size_t operand) {
                 if (operand >= request(view).program->operands.size()) throw nb::index_error();
                 std::vector<std::vector<Index>> shapes;
                 for (const Array& array : request(view).operands[operand])
                     shapes.emplace_back(array.shape, array.shape + array.ndim);
                 return shapes;
             })
        .def("lengths",
             [=](CallView& view, int index) {
                 const CutTable& cut = request(view).operands.cut(index);
                 std::vector<std::vector<Index>> rows(cut.count);
                 for (int i = 0; i < cut.count; ++i)
                     for (int rank = 0; rank < request(view).group->size; ++rank)
                         rows[i].push_back(cut.length(rank, i));
                 return std::pair(cut.axis, rows);
             })
        .def("retry", [](CallView& view) { view.get().retries = true; })
        .def("proceed", proceed)
        .def("give_up", give_up)
        .def("holdup", holdup)
        .def("needs", needs);
    module.def("blocked", [] { return std::pair(blocked.serial, blocked.calls); });
}

}  // namespace

void bind_runtime(nb::module_& module) {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    bind_endpoint(module);
    bind_context(module);
    bind_view(module);
}

}  // namespace mpicoll

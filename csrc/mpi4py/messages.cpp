// The messages and requests of wrapped communicators, which stay MPI's own.
//
// A blocking call first polls until it could not block, where Python can watch over it, and then
// makes the real call. So a receive that is still polling has provably not been matched.
#include <sched.h>

#include <algorithm>
#include <unordered_map>

#include "mpi4py/entry.h"

namespace mpicoll::mpi4py {
namespace {

using namespace std::chrono_literals;
using PendingRef = std::shared_ptr<Pending>;

constexpr Clock::duration slice = 20ms, polite_after = 100us;
constexpr Index eager = 256;  // Bytes that every MPI sends without waiting for the receiver.
constexpr Index pickle_room = 32 << 10;  // In an irecv without a buffer.
constexpr std::size_t least_swept = 64;

// They are never destroyed, since Python has gone by then.
auto& requests = *new std::unordered_map<PyObject*, PendingRef>;
auto& forgotten = *new std::vector<PendingRef>;  // Over, but for their agreements.
std::size_t sweep_at = least_swept;
std::uint64_t sends = 0;

struct alignas(16) Status {
    char fields[128];
};

MpiHandle handle_of(PyObject* request) { return library.handle(request); }
bool is_null(PyObject* request) { return handle_of(request) == handle_of(library.null_request); }

// After an error too, which mpi4py's own call then reports.
bool is_complete(PyObject* request) {
    Status status;
    int complete = 0;
    return library.request_get_status(handle_of(request), &complete, &status) || complete;
}

// A receive's arguments, as MPI spells them.
struct Wanted {
    explicit Wanted(const Pending& receive)
        : source(receive.source == anyone ? library.any_source : receive.source),
          tag(receive.tag == anyone ? library.any_tag : receive.tag),
          comm(receive.link->handle) {}

    bool has_arrived() const {
        Status status;
        int found = 0;
        return library.iprobe(source, tag, comm, &found, &status) || found;
    }
    int receive(const Buffer& into) const {
        Status status;
        return library.recv(into.data, into.count, into.type.handle, source, tag, comm, &status);
    }

    int source, tag;
    MpiHandle comm;
};

// Polls without the GIL, for one slice at most.
template <class Ready>
bool spin(const Link& link, Ready ready) {
    PyThreadState* thread = PyEval_SaveThread();
    bool over = ready();
    Clock::time_point began;
    for (unsigned polls = 1; !over; ++polls, over = ready()) {
        if (polls % 16) continue;
        const Clock::time_point now = Clock::now();
        if (polls == 16) began = now;
        if (now - began > slice) break;
        if (link.oversubscribed || now - began > polite_after) sched_yield();
    }
    PyEval_RestoreThread(thread);
    return over;
}

// As `Transfer` in mpicoll/_mpi4py/waits.py.
Ref describe(const Pending& pending) {
    Link& link = *pending.link;
    const bool latest =
        pending.dest >= 0 && link.latest_send(pending.dest, pending.tag) == pending.number;
    const bool collective = pending.collective() && pending.tag != collective_tag;
    return Ref(Py_BuildValue("OOiiiniK", (PyObject*)link.owner, pending.entry->name, pending.dest,
                             pending.source, pending.tag, pending.bytes, latest,
                             collective ? (unsigned long long)pending.number : 0));
}

template <class Ready>
void await(const Pending& pending, Ready ready) {
    for (Watch watch(*pending.link, *pending.entry); !spin(*pending.link, ready);)
        watch.look(pending);
}

int read_peer(const Link& link, PyObject* given, bool wildcard) {
    const Index peer = read_index(given);
    if (peer == library.proc_null) return nobody;
    if (wildcard && peer == library.any_source) return anyone;
    if (peer < 0 || peer >= link.size) throw Unreadable{};
    return peer;
}

int read_tag(PyObject* given, bool wildcard) {
    const Index tag = read_index(given);
    if (wildcard && tag == library.any_tag) return anyone;
    if (tag < 0 || tag > INT32_MAX) throw Unreadable{};
    return tag;
}

Pending read_send(const Invocation& call) {
    Pending made{{}, call.link, &call.entry};
    made.dest = read_peer(*call.link, call[dest], false),
    made.tag = read_tag(call[send_tag], false);
    return made;
}

// What mpi4py would refuse is not waited for.
Pending read_receive(const Invocation& call, Buffer& buffer) {
    Pending made{{}, call.link, &call.entry};
    made.source = read_peer(*call.link, call[source], true);
    made.tag = read_tag(call[receive_tag], true);
    PyObject* room = call[received];
    if (made.source == nobody || !call.has(received)) return made.bytes = 0, made;
    if (call.entry.pickles && (room == Py_None || PyLong_Check(room)))
        return made.bytes = room == Py_None ? pickle_room : read_index(room), made;
    buffer.read(room, Buffer::regular, 1);
    if (!buffer.writable) throw Unreadable{};
    return made.bytes = buffer.bytes, made;
}

void note(Pending& pending) {
    Link& link = *pending.link;
    library.note_call(pending.entry->name, link.id, pending.dest, pending.source, pending.tag);
    if (pending.dest >= 0) link.latest_send(pending.dest, pending.tag) = pending.number = ++sends;
}

Index bytes_in(PyObject* array) {
    return PyArray_Check(array) ? PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(array)) : -1;
}

// Waits for a message, and takes it by `in_mpi4py`. One that is just to fill a plain buffer is
// taken as soon as it is seen, since mpi4py would first read the arguments all over again.
template <class Take>
Ref take_message(const Invocation& call, Pending receive, const Buffer& buffer, Timing& timing,
                 Take in_mpi4py) {
    const bool direct =
        buffer.data && buffer.count <= INT32_MAX && !call.entry.pickles && call[status] == Py_None;
    const Wanted wanted(receive);
    int error = 0;
    receive.bytes = 0;  // None can be under way to it.
    if (receive.source == nobody) return in_mpi4py();
    await(receive, [&] {
        if (!wanted.has_arrived()) return false;
        timing.meet(receive.source);
        if (direct) error = wanted.receive(buffer);
        return true;
    });
    if (!error) return direct ? borrow(Py_None) : in_mpi4py();
    PyErr_SetObject(library.exception, integer(error));
    throw Raised{};
}

// Starts the send by the first helper, does what comes `between`, and waits by the second.
template <class Between>
void send_watched(const Invocation& call, Pending send, Timing& timing, Between between) {
    PyObject* const* helpers = call.entry.helpers;
    send.request = mpi4py::call(helpers[0], call.self(), call[sent], call[dest], call[send_tag]);
    try {
        between();
        int looks = 0;
        await(send, [&] { return ++looks, is_complete(send.request); });
        if (looks > 1 && !call.has(source)) timing.meet(send.dest);
    } catch (const Raised&) {
        // MPI may go on reading the buffer, which the request keeps alive.
        if (!is_complete(send.request)) Py_INCREF(send.request);
        remember(std::move(send));
        throw;
    }
    mpi4py::call(helpers[1], send.request);
}

void forget(const PendingRef& pending) {
    if (requests.erase(pending->request) && pending->agreement) forgotten.push_back(pending);
}

// The known requests of a call. `all` tells whether those are all that are active.
std::vector<PendingRef> find_requests(const Invocation& call, bool& all) {
    PyObject* given = call.has(counts) ? call[counts] : call.self();
    const bool listed = call.has(counts) && (PyList_Check(given) || PyTuple_Check(given));
    PyObject* const* items = listed ? PySequence_Fast_ITEMS(given) : &given;
    std::vector<PendingRef> found;
    found.reserve(listed ? PySequence_Fast_GET_SIZE(given) : 1);
    all = true;
    for (Py_ssize_t i = 0; i < (listed ? PySequence_Fast_GET_SIZE(given) : 1); ++i) {
        const bool is_request = PyObject_TypeCheck(items[i], Py_TYPE(library.null_request));
        if (is_request && is_null(items[i])) continue;
        if (const auto known = requests.find(items[i]); known != requests.end())
            found.push_back(known->second);
        else all = false;
    }
    return found;
}

// Gives the peer that was waited for last.
int await_requests(const Entry& entry, std::vector<PendingRef> awaited, bool either) {
    const LinkRef link = awaited[0]->link;
    const auto over = [](const PendingRef& each) { return is_complete(each->request); };
    std::size_t first = 0, last = 0;
    const auto ready = [&] {
        if (either) {
            last = std::find_if(awaited.begin(), awaited.end(), over) - awaited.begin();
            return last < awaited.size();
        }
        while (first < awaited.size() && over(awaited[first])) ++first;
        if (first < awaited.size()) last = first;
        return first == awaited.size();
    };
    for (Watch watch(*link, entry); !spin(*link, ready);) {
        const Ref listed(PyList_New(0));
        for (const PendingRef& each : awaited) {
            verify(*each, false);
            if (either || !over(each)) append(listed, describe(*each));
        }
        watch.look(listed, either);
    }
    return awaited[last]->link == link ? std::max(awaited[last]->dest, awaited[last]->source)
                                       : nobody;
}

}  // namespace

Watch::~Watch() {
    static PyObject* pause = PyUnicode_InternFromString("pause");
    if (watcher_) clean_up(watcher_, pause);
}

void Watch::look(PyObject* awaited, bool either) {
    if (PyErr_CheckSignals()) throw Raised{};
    if (!watcher_)
        watcher_ =
            Ref(PyObject_CallMethod(link_.owner, "watch", "OL", entry_.name, (long long)repeat_));
    Ref(PyObject_CallMethod(watcher_, "look", "Oi", awaited, either));
}

void Watch::look(const Pending& awaited) {
    look(Ref(Py_BuildValue("[N]", describe(awaited).release())), false);
}

Ref run_message(Invocation& call) {
    Timing timing(*call.link);
    const Kind kind = call.entry.kind;
    Buffer room;
    Pending first = call.has(dest) ? read_send(call) : read_receive(call, room);
    Index bytes = call.entry.pickles ? -1 : bytes_in(call[sent]);
    Ref result;
    if (kind == Kind::exchange) {
        Pending receive = read_receive(call, room);
        note(first);
        send_watched(call, std::move(first), timing, [&] {
            result = take_message(call, std::move(receive), room, timing, [&] {
                return mpi4py::call(call.entry.helpers[2], call.self(), call[received],
                                    call[source], call[receive_tag], call[status]);
            });
        });
    } else if (note(first); kind == Kind::receive) {
        bytes = call.entry.pickles ? 0 : first.bytes;
        result =
            take_message(call, std::move(first), room, timing, [&] { return call.original(); });
    } else if (kind == Kind::send && (call.entry.helpers[2] || bytes < 0 || bytes > eager ||
                                      first.dest == call.link->rank)) {
        send_watched(call, std::move(first), timing, [] {});
        result = borrow(Py_None);
    } else {
        result = call.original();
        if (kind == Kind::started_send || kind == Kind::started_receive)
            first.request = result, remember(std::move(first));
    }
    return timing.record(call.entry, -1, std::max<Index>(bytes, 0)), result;
}

Ref run_wait(Invocation& call) {
    if (requests.empty()) return call.original();
    call.bind();
    bool all;
    const std::vector<PendingRef> known = find_requests(call, all);
    if (known.empty()) return call.original();
    const LinkRef link = known[0]->link;
    Timing timing(*link);
    const Kind kind = call.entry.kind;
    if (kind != Kind::test) library.note_call(call.entry.name, link->id, nobody, nobody, 0);
    bool only_collectives = true;  // Once all ranks have started those, they are sure to finish.
    for (const PendingRef& each : known) {
        verify(*each, kind == Kind::wait_all);
        only_collectives &= each->collective();
    }
    const bool waits = kind == Kind::wait_all ? !only_collectives : kind == Kind::wait_any && all;
    timing.meet(waits ? await_requests(call.entry, known, kind == Kind::wait_any) : nobody);
    Ref result = call.original();
    for (const PendingRef& each : known)
        if (is_null(each->request)) forget(each);
    if (kind != Kind::test) timing.record(call.entry, -1, 0);
    return result;
}

// A request that was finished or dropped in some other way is found by a sweep.
void remember(Pending pending) {
    if (requests.size() >= sweep_at) {
        std::vector<PendingRef> over;
        for (const auto& [request, each] : requests)
            if (Py_REFCNT(request) == 1 || is_null(request)) over.push_back(each);
        for (const PendingRef& each : over) forget(each);
        sweep_at = std::max(least_swept, 2 * requests.size());
    }
    PyObject* request = pending.request;
    requests[request] = std::make_shared<Pending>(std::move(pending));
}

void verify_forgotten() {
    while (!forgotten.empty()) {
        PendingRef each = std::move(forgotten.back());
        forgotten.pop_back();
        if (!verify(*each, false)) return forgotten.push_back(std::move(each));
    }
}

Ref unfinished_sends() {
    std::vector<PendingRef> found;
    for (const auto& [request, each] : requests)
        if (each->dest >= 0 && !is_null(request)) found.push_back(each);
    Ref listed(PyList_New(0));
    for (const PendingRef& each : found)
        if (!is_complete(each->request)) append(listed, describe(*each));
    return listed;
}

void forget_all() { std::exchange(requests, {}), std::exchange(forgotten, {}); }

}  // namespace mpicoll::mpi4py

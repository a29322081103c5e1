// engine.Request, the handle of a started call.
#include <cmath>
#include <deque>

#include "bindings/engine/call.h"
#include "bindings/engine/gil.h"
#include "bindings/engine/module.h"

#include <structmember.h>

namespace mpicoll {
namespace {

using namespace std::chrono_literals;

// A call that moves this much wakes the engine's thread at once, instead of at its next tick.
constexpr std::size_t long_call = 256 << 10;
constexpr std::size_t most_watched = 256;  // Of the handles of a `wait_any`, in one look.

struct Handle {
    PyObject_HEAD
    Call* call;  // Null once it has been concluded.
    PyObject *name, *result, *error, *weak_references;
    int users;  // Threads that are looking at `call`, which the last of them releases.
    bool concluding;
};

PyTypeObject* handle_type;

Handle& handle_of(nb::handle object) { return *reinterpret_cast<Handle*>(object.ptr()); }

nb::object new_handle(Method& method) {
    nb::object made = checked(PyType_GenericAlloc(handle_type, 0));
    handle_of(made).name = method.name;
    return made;
}

bool concluded(const Handle& handle) { return handle.result || handle.error; }

class Use {
  public:
    explicit Use(Handle& handle) : handle_(handle) { ++handle.users; }
    Use(const Use&) = delete;
    ~Use() {
        if (!--handle_.users && concluded(handle_) && handle_.call)
            std::exchange(handle_.call, nullptr)->release();
    }

  private:
    Handle& handle_;
};

// Another thread may be at it, having given up the GIL in Python's part.
void conclude(Handle& handle) {
    const Use use(handle);
    if (std::exchange(handle.concluding, true)) {
        while (!concluded(handle)) WithoutGil{}, std::this_thread::yield();
        return;
    }
    Call& call = *handle.call;
    call.conclude();
    handle.error = call.error.release().ptr();
    if (!handle.error) handle.result = call.result.release().ptr();
}

[[noreturn]] void refuse_in_child(Handle& handle) {
    nb::handle(handle.call->caller->state).attr("refuse")(nb::handle(handle.name));
    throw std::logic_error("a forked process has an open communicator");
}

// Makes the passes that need not give up the GIL, and tells whether the call is over.
bool poll(Handle& handle, bool patient) {
    if (concluded(handle)) return true;
    if (forked) refuse_in_child(handle);
    const Use use(handle);
    Call& call = *handle.call;
    Runtime& runtime = call.context().runtime;
    if (!call.finished()) {
        if (patient) call.note_awaited();
        const Runtime::Lock held(runtime);
        if (patient) call.spin();
        else runtime.engine.pass(runtime.with_mpi());
    }
    if (!call.finished()) return false;
    conclude(handle);
    runtime.collect();
    return true;
}

bool await(Handle& handle, double limit) {
    if (poll(handle, limit > 0)) return true;
    const Use use(handle);
    try {
        handle.call->await(limit);
    } catch (const nb::python_error&) {
        handle.call->stop_watching();
        throw;
    }
    handle.call->stop_watching();
    return poll(handle, false);
}

nb::object outcome(Handle& handle) {
    if (handle.error) raise(handle.error);
    return nb::borrow(handle.result);
}

PyObject* wait(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* names) {
    return guarded([&] {
        const bool named = names && PyTuple_GET_SIZE(names);
        if (count + (named ? PyTuple_GET_SIZE(names) : 0) > 1 ||
            (named && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "timeout")))
            raise(nb::handle(PyExc_TypeError)("wait() takes one argument, timeout"));
        Handle& handle = handle_of(self);
        double limit = INFINITY;
        if ((count || named) && given[0] != Py_None) {
            const auto settings = nb::module_::import_("mpicoll._launch.settings");
            limit = nb::cast<double>(settings.attr("seconds")(nb::handle(given[0]), "wait"));
        }
        if (!await(handle, limit)) {
            const nb::str text(
                "{} has not finished in {:g} s. It is still running, and can be "
                "waited for again.");
            raise(nb::handle(PyExc_TimeoutError)(text.format(nb::handle(handle.name), limit)));
        }
        return outcome(handle);
    });
}

// A program may look for a message now and then for as long as it runs. That is no wait.
PyObject* done(PyObject* self, PyObject*) {
    return guarded([&]() -> nb::object {
        Handle& handle = handle_of(self);
        if (poll(handle, false)) return nb::bool_(true);
        const Use use(handle);
        Call& call = *handle.call;
        if (call.caller->quiet) return nb::bool_(false);
        const Clock::time_point now = Clock::now();
        if (call.next_watch == Clock::time_point()) call.next_watch = now;
        if (now - call.next_watch < 10ms) return nb::bool_(false);
        call.next_watch = now;
        call.watch(call.request.collective() || call.request.dest != Request::nobody);
        call.stop_watching();
        return nb::bool_(poll(handle, false));
    });
}

PyObject* represent(PyObject* self) {
    const Handle& handle = handle_of(self);
    const bool over = concluded(handle) || handle.call->finished();
    return PyUnicode_FromFormat("<mpicoll.Handle of %U, %s>", handle.name,
                                over ? "done" : "running");
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(handle_of(self).result);
    Py_VISIT(handle_of(self).error);
    return 0;
}

void free_handle(PyObject* self) {
    Handle& handle = handle_of(self);
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    if (handle.weak_references) PyObject_ClearWeakRefs(self);
    Py_XDECREF(handle.result), Py_XDECREF(handle.error);
    type->tp_free(self);
    Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"wait", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wait)),
     METH_FASTCALL | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\nThe call's result, or its error."},
    {"done", done, METH_NOARGS, "done($self, /)\n--\n\nWhether the call has finished or failed."},
    {},
};

PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Handle, weak_references), READONLY, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_repr, reinterpret_cast<void*>(represent)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_dealloc, reinterpret_cast<void*>(free_handle)},
    {},
};

PyType_Spec spec = {"mpicoll._core.engine.Request", sizeof(Handle), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE |
                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

// A tuple of the items, or null unless they are a list or a tuple of requests.
nb::object requests_in(nb::handle items) {
    if (!PyList_CheckExact(items.ptr()) && !PyTuple_CheckExact(items.ptr())) return {};
    const nb::object all = checked(PySequence_Tuple(items.ptr()));
    for (nb::handle item : nb::borrow<nb::tuple>(all))
        if (!item.type().is(nb::handle(handle_type))) return {};
    return all;
}

nb::object wait_all(nb::handle items) {
    const nb::object all = requests_in(items);
    if (!all) return nb::none();
    for (nb::handle item : nb::borrow<nb::tuple>(all)) await(handle_of(item), INFINITY);
    nb::list results;
    for (nb::handle item : nb::borrow<nb::tuple>(all)) results.append(outcome(handle_of(item)));
    return results;
}

// The index of a request that is done, or -1 after `limit` seconds. With `priority`, the calling
// thread gives that up while it waits.
int wait_any(nb::handle items, double limit, bool priority) {
    const nb::object all = requests_in(items);
    if (!all || !nb::len(all)) throw nb::type_error("expected requests");
    std::vector<Handle*> handles;
    for (nb::handle item : nb::borrow<nb::tuple>(all)) handles.push_back(&handle_of(item));
    const auto first_done = [&]() -> int {
        for (std::size_t i = 0; i < handles.size(); ++i)
            if (concluded(*handles[i]) || handles[i]->call->finished())
                return poll(*handles[i], false), static_cast<int>(i);
        return -1;
    };
    int found = first_done();
    if (found >= 0 ||
        (poll(*handles[0], limit > 0 && handles.size() == 1), found = first_done()) >= 0 || !limit)
        return found;

    std::deque<Use> uses;
    for (Handle* handle : handles) uses.emplace_back(*handle), handle->call->note_awaited();
    Context& context = handles[0]->call->context();
    std::uint64_t seen = ~std::uint64_t{0};
    const auto ready = [&] {
        const std::uint64_t completions = context.runtime.engine.completions;
        const auto finished = [](const Handle* each) { return each->call->finished(); };
        if (std::exchange(seen, completions) == completions ||
            std::none_of(handles.begin(), handles.end(), finished))
            return false;
        return seen = ~std::uint64_t{0}, true;
    };
    std::size_t watched = 0;  // They take turns.
    const auto stop_watching = [&] {
        for (std::size_t i = 0; i < std::min(watched, handles.size()); ++i)
            handles[i]->call->stop_watching();
    };
    const Blocking blocking(limit, handles.size());
    try {
        context.runtime.wait(ready, context.group.endpoint.get(), limit, priority, [&] {
            blocking.look([&] {
                for (std::size_t left = std::min(handles.size(), most_watched); left; --left)
                    handles[watched++ % handles.size()]->call->watch(true);
            });
        });
    } catch (const nb::python_error&) {
        stop_watching();
        throw;
    }
    stop_watching();
    return first_done();
}

// Withdraws a receive that no message has matched, or `by_force` breaks off any message, whose
// other end may then never finish. The result is None.
bool cancel(nb::handle object, bool by_force) {
    if (!object.type().is(nb::handle(handle_type))) throw nb::type_error("expected a request");
    Handle& handle = handle_of(object);
    if (concluded(handle) || forked) return false;
    const Use use(handle);
    Runtime& runtime = handle.call->context().runtime;
    {
        const Runtime::Lock held(runtime);
        if (!runtime.engine.cancel(handle.call->request, by_force)) return false;
    }
    handle.call->result = nb::none();
    runtime.collect();
    return true;
}

}  // namespace

nb::object start(Call& call) {
    nb::object made = new_handle(*call.method);
    Handle& handle = handle_of(made);
    Request& request = call.request;
    Runtime& runtime = call.context().runtime;
    handle.call = &call, call.handle = made.ptr();
    bool known;  // To the engine, which is then one of its users until it has reported the end.
    {
        const Runtime::Lock held(runtime);
        runtime.engine.submit(request, runtime.with_mpi(), 0);
        if ((known = request.enlisted)) {
            handle.users = 1, made.inc_ref(), call.hold_arguments();
            std::size_t bytes = 0;
            for (const Array& array : call.leaves) bytes += array.wire_bytes();
            if (!call.finished()) runtime.engine.leave_to_thread(bytes >= long_call);
        }
    }
    known ? runtime.collect() : conclude(handle);
    return made;
}

nb::handle name_of_handle(nb::handle handle) { return handle_of(handle).name; }

nb::object handle_of_error(Method& method, nb::object error) {
    nb::object made = new_handle(method);
    handle_of(made).error = error.release().ptr();
    return made;
}

void Runtime::collect_finished() {
    std::vector<Request*> requests = std::move(spare_list_);
    {
        const Lock held(*this);
        requests.swap(engine.finished);
        engine.any_finished.store(false, std::memory_order_relaxed);
    }
    for (Request* request : requests) {
        const nb::object owned = nb::steal(static_cast<Call*>(request->owner)->handle);
        Handle& handle = handle_of(owned);
        const Use use(handle);
        if (!handle.concluding) conclude(handle);
        --handle.users;
    }
    requests.clear();
    spare_list_ = std::move(requests);
}

void bind_handles(nb::module_& module) {
    handle_type = add_type(module, spec);
    module.def("wait_all", wait_all, nb::arg().none());
    module.def("wait_any", wait_any);
    module.def("cancel", cancel);
}

}  // namespace mpicoll

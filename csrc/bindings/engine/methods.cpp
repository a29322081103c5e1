// engine.Method, the one entry of every call, and engine.Caller, the objects that it is called on.
//
//     arguments -> key -> plan, from the cache or else from Python -> bind -> submit
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "bindings/engine/call.h"
#include "bindings/engine/module.h"

#include <structmember.h>

namespace mpicoll {
namespace {

constexpr std::size_t most_spare_calls = 32, most_spare_leaves = 1024;

PyTypeObject *method_type, *caller_type;
std::vector<Call*> spare_calls;

// False if Python would refuse the call.
bool bind_parameters(const Method& method, PyObject* const* given, Py_ssize_t count,
                     PyObject* names, PyObject** bound) {
    if (count > method.positional) return false;
    std::memcpy(bound, method.defaults, sizeof method.defaults);
    for (int i = 0; i < most_parameters && i < count; ++i) bound[i] = given[i];
    unsigned present = (1u << count) - 1;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
        PyObject* name = PyTuple_GET_ITEM(names, i);
        Py_ssize_t at = count;
        while (at < method.count && method.names[at] != name) ++at;
        if (at == method.count)  // Only names that were written in source code are interned.
            for (at = count; at < method.count && PyUnicode_Compare(method.names[at], name);) ++at;
        if (at == method.count) return false;
        bound[at] = given[count + i], present |= 1u << at;
    }
    return !(method.required & ~present);
}

bool is_caller(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    while (type && type != caller_type) type = type->tp_base;
    return type && reinterpret_cast<Caller*>(object)->context;
}

void use_plan(Call& call, nb::object plan) {
    call.plan = nb::inst_ptr<Plan>(plan);
    call.plan_object = std::move(plan);
}

[[gnu::noinline]] void make_plan(Call& call, Key key, PyObject* cached) {
    PlanCache& plans = *call.caller->plans;
    call.context().plans.misses += !cached;
    nb::object plan = call.hook("plan", cached ? nb::borrow(cached) : nb::none());
    nb::cast<const Plan&>(plan);
    if (key) plans.add(key, plan);
    use_plan(call, std::move(plan));
}

void find_plan(Call& call) {
    const Key key = call.read();
    PyObject* cached = key ? call.caller->plans->find(key) : nullptr;
    cached && !call.context().plans.replans ? use_plan(call, nb::borrow(cached))
                                            : make_plan(call, key, cached);
}

// Gives what is wrong with this rank's own arguments, or null.
nb::object prepare(Call& call) {
    try {
        try {
            if (call.request.started) call.take_snapshot();
            find_plan(call);
            call.bind();
            return {};
        } catch (const Misfit&) {
            call.hook("plan");
            PyErr_Format(PyExc_ValueError, "%U: the arguments changed during the call",
                         call.method->name);
        } catch (const Fault& fault) {
            const nb::str text("{}: cannot allocate {:,} bytes for the result");
            PyErr_SetObject(PyExc_MemoryError,
                            text.format(nb::handle(call.method->name), fault.detail).ptr());
        }
        nb::raise_python_error();
    } catch (nb::python_error& raised) {
        if (!raised.matches(PyExc_Exception)) throw;
        return exception_of(raised);
    }
}

nb::object run(Call& call) {
    Runtime& runtime = call.context().runtime;
    {
        const Runtime::Lock held(runtime);
        runtime.engine.submit(call.request, runtime.with_mpi(), call.patience());
    }
    if (!call.finished()) {
        try {
            call.await(INFINITY);
        } catch (nb::python_error& raised) {
            call.break_off(exception_of(raised));
        }
    }
    call.conclude();
    if (call.error) raise(call.error);
    return std::move(call.result);
}

nb::object dispatch(Call& call) {
    Caller& caller = *call.caller;
    Method& method = *call.method;
    Context& context = *caller.context;
    const bool exclusive = !caller.nested && !caller.quiet;

    struct Turn {
        ~Turn() noexcept(false) {
            if (busy) *busy = false;
            // Only a thread that is unwound at shutdown leaves its call unfinished.
            if (call && (!submitted || call->finished())) call->release();
        }
        Call* call;
        bool* busy = nullptr;
        bool submitted = false;
    } turn{&call};
    context.runtime.collect();
    if (context.closed || (exclusive && context.busy))
        nb::handle(caller.state).attr("refuse")(nb::handle(method.name));
    if (exclusive) *(turn.busy = &context.busy) = true, context.thread = pthread_self();

    Request& request = call.request;
    request.started = caller.starts, request.nested = caller.nested;
    request.may_block = !caller.starts && !(caller.nested && in_worker());
    request.timed = context.trace && exclusive;
    const Runtime& runtime = context.runtime;
    const bool in_cell = runtime.cell.running && exclusive && context.thread == runtime.cell_thread;
    request.stamp = in_cell ? runtime.cell : Stamp{};
    if (request.timed) {
        request.entered = Clock::now();
        call.awaited = request.started ? Clock::time_point() : request.entered;
    }
    if (request.timed || (request.started && !caller.quiet)) call.place = Place::of_caller();

    if (nb::object refusal = prepare(call)) {
        if (!method.collective) {
            if (!request.started) raise(refusal);
            return handle_of_error(method, std::move(refusal));
        }
        call.refusal = std::move(refusal);
        request.operands.clear();
        call.device_arrays.clear(), call.offered.reset(), call.end_promise();
        use_plan(call, nb::handle(caller.state).attr("refusal"));
        call.bind();
    }
    if (exclusive) {
        note_call(method.name, context.group.id, request.dest, request.source, request.tag);
        if (context.same_line) request.sign(Place::of_caller().digest());
    }
    turn.submitted = true;
    if (!request.started) return run(call);
    turn.call = nullptr;
    return start(call);
}

PyObject* call_method(PyObject* self, PyObject* const* given, std::size_t flagged,
                      PyObject* names) {
    auto& method = *reinterpret_cast<Method*>(self);
    const Py_ssize_t count = PyVectorcall_NARGS(flagged);
    if (!count || !is_caller(given[0]))
        return PyErr_Format(PyExc_TypeError, "%U needs a communicator from mpicoll.init",
                            method.name);
    return guarded([&] {
        Call& call = Call::make(*reinterpret_cast<Caller*>(given[0]), method);
        if (bind_parameters(method, given + 1, count - 1, names, call.arguments))
            return dispatch(call);
        call.release();
        return checked(
            PyObject_Vectorcall(method.function, given, flagged, names));  // It says why.
    });
}

// Methods last as long as their classes, and so are never freed.
nb::object make_method(nb::object function, nb::str name, int positional, nb::list names,
                       nb::dict defaults, const std::vector<Method::Role>& roles, bool collective,
                       bool exact_shapes) {
    if (names.size() > most_parameters) throw nb::value_error("too many parameters");
    nb::object made = checked(PyType_GenericAlloc(method_type, 0));
    auto& method = *reinterpret_cast<Method*>(made.inc_ref().ptr());
    method.call = call_method;
    method.function = function.release().ptr(), method.name = name.release().ptr();
    method.positional = positional, method.collective = collective,
    method.exact_shapes = exact_shapes;
    for (nb::handle each : names) {
        const int i = method.count++;
        method.names[i] = each.inc_ref().ptr();
        method.defaults[i] = Py_XNewRef(PyDict_GetItem(defaults.ptr(), each.ptr()));
        method.required |= !method.defaults[i] << i;
        method.roles[i] = roles.at(i);
    }
    return made;
}

PyObject* bind_method(PyObject* self, PyObject* object, PyObject*) {
    return object && object != Py_None ? PyMethod_New(self, object) : Py_NewRef(self);
}

PyMemberDef method_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Method, dict), READONLY, nullptr},
    {},
};

PyGetSetDef method_attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
    {},
};

PyType_Slot method_slots[] = {
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(bind_method)},
    {Py_tp_members, method_members},
    {Py_tp_getset, method_attributes},
    {},
};

PyType_Spec method_spec = {"mpicoll._core.engine.Method", sizeof(Method), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                               Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                               Py_TPFLAGS_DISALLOW_INSTANTIATION,
                           method_slots};

int init_caller(PyObject* self, PyObject* arguments, PyObject* keywords) {
    static const char* names[] = {"state", "context", "starts",  "nested",
                                  "quiet", "plans",   "channel", nullptr};
    auto& caller = *reinterpret_cast<Caller*>(self);
    PyObject *state, *context, *plans = nullptr;
    long long channel = -1;
    int starts = 0, nested = 0, quiet = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|pppOL", const_cast<char**>(names),
                                     &state, &context, &starts, &nested, &quiet, &plans, &channel))
        return -1;
    if (caller.context || !nb::isinstance<Context>(context))
        return PyErr_SetString(PyExc_TypeError, "a caller needs one context"), -1;
    if (plans && !nb::isinstance<PlanCache>(plans))
        return PyErr_SetString(PyExc_TypeError, "expected a PlanCache"), -1;
    caller.state = Py_NewRef(state), caller.context_object = Py_NewRef(context);
    caller.context = nb::inst_ptr<Context>(context);
    caller.plans_object = Py_XNewRef(plans);
    caller.plans = plans ? nb::inst_ptr<PlanCache>(plans) : &caller.context->plans;
    caller.tag = nested ? tags::nested : channel < 0 ? 0 : tags::first_of_plans + channel;
    caller.starts = starts, caller.nested = nested, caller.quiet = quiet;
    return 0;
}

int traverse_caller(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(reinterpret_cast<Caller*>(self)->state);
    return 0;
}

void free_caller(PyObject* self) {
    auto& caller = *reinterpret_cast<Caller*>(self);
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(caller.state), Py_XDECREF(caller.context_object), Py_XDECREF(caller.plans_object);
    type->tp_free(self);
    Py_DECREF(type);
}

PyMemberDef caller_members[] = {
    {"_hooks", T_OBJECT_EX, offsetof(Caller, state), READONLY, nullptr},
    {},
};

PyType_Slot caller_slots[] = {
    {Py_tp_members, caller_members},
    {Py_tp_init, reinterpret_cast<void*>(init_caller)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse_caller)},
    {Py_tp_dealloc, reinterpret_cast<void*>(free_caller)},
    {},
};

PyType_Spec caller_spec = {"mpicoll._core.engine.Caller", sizeof(Caller), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                           caller_slots};

}  // namespace

Call& Call::make(Caller& caller, Method& method) {
    Call* call = spare_calls.empty() ? new Call : spare_calls.back();
    if (!spare_calls.empty()) spare_calls.pop_back();
    call->request.owner = call, call->method = &method, call->next_watch = {};
    call->request.lent = call->retries = call->proceeds = false, call->plan = nullptr;
    call->caller = reinterpret_cast<Caller*>(Py_NewRef(&caller));
    return *call;
}

void Call::hold_arguments() {
    for (int i = 0; i < method->count; ++i)
        if (arguments[i] != method->defaults[i]) held.push_back(nb::borrow(arguments[i]));
}

void Call::release() {
    end_promise();
    result.reset(), error.reset(), refusal.reset(), watcher.reset();
    Py_DECREF(caller);
    if (request.lent) return hold_arguments();  // All that MPI may still touch stays alive.
    request.operands.clear();
    leaves.clear(), held.clear(), originals.clear(), device_arrays.clear();
    plan_object.reset(), kept.reset(), offered.reset(), supplied.reset(), place.code.reset();
    if (spare_calls.size() < most_spare_calls && leaves.capacity() <= most_spare_leaves)
        spare_calls.push_back(this);
    else delete this;
}

void bind_methods(nb::module_& module) {
    method_type = add_type(module, method_spec);
    caller_type = add_type(module, caller_spec);
    nb::enum_<Method::Role>(module, "Role")
        .value("ARRAY", Method::array)
        .value("OPTION", Method::option)
        .value("OP", Method::op)
        .value("SIZES", Method::sizes)
        .value("DEST", Method::dest)
        .value("SOURCE", Method::source)
        .value("TAG", Method::tag)
        .value("TIMEOUT", Method::timeout)
        .value("OPAQUE", Method::opaque);
    module.def("method", make_method);
}

}  // namespace mpicoll

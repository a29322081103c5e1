// engine.Shortcut stands in for a method of a communicator: it tries the lane, then the method.
#include <cstring>

#include "engine/python/across.h"
#include "engine/python/stand_ins.h"

#include <structmember.h>

namespace mpicoll {
namespace {

constexpr int most_parameters = 6;

struct Signature {
    const char* name;
    Owned (*serve)(Lane&, Arguments);
    int positional;
    const char* parameters[most_parameters];
};

constexpr Signature signatures[] = {
    {"barrier", lane_barrier, 0, {}},
    {"allreduce", lane_allreduce, 2, {"x", "op", "out"}},
    {"reduce", lane_reduce, 2, {"x", "op", "out", "root"}},
    {"scan", lane_scan, 2, {"x", "op", "out", "exclusive"}},
    {"reduce_scatter", lane_reduce_scatter, 2, {"x", "op", "out", "axis", "sizes"}},
    {"broadcast", lane_broadcast, 1, {"x", "root", "out"}},
    {"scatter", lane_scatter, 1, {"x", "root", "out", "axis", "sizes"}},
    {"allgather", lane_allgather, 1, {"x", "axis", "out", "return_sizes"}},
    {"gather", lane_gather, 1, {"x", "axis", "out", "return_sizes", "root"}},
    {"alltoall",
     lane_alltoall,
     1,
     {"x", "out", "split_axis", "concat_axis", "sizes", "return_sizes"}},
    {"argmax", lane_argmax, 1, {"x"}},
    {"argmin", lane_argmin, 1, {"x"}},
    {"send", lane_send, 2, {"x", "dest", "tag"}},
    {"recv", lane_recv, 1, {"source", "tag", "out"}},
    {"sendrecv", lane_sendrecv, 3, {"x", "dest", "source", "tag", "out"}},
    {"exact_sum", lane_exact<exact_sum_call>, 1, {}},
    {"exact_dot", lane_exact<exact_dot_call>, 1, {}},
    {"exact_vdot", lane_exact<exact_vdot_call>, 1, {}},
    {"redistribute", lane_follow, 3, {}},
    {"exchange_halo", lane_follow, 3, {}},
};

int position_of(const char* name, const Signature& signature) {
    const auto matches = [&](const char* each) { return each && !std::strcmp(each, name); };
    return std::find_if(signature.parameters, std::end(signature.parameters), matches) -
           signature.parameters;
}

struct Shortcut {
    PyObject_HEAD
    vectorcallfunc call;
    const Signature* signature;
    PyObject* keywords[most_parameters];
    int x_at, out_at;  // Among the parameters, or most_parameters if there is none.
    LaneObject* owner;
    PyObject *method, *dict;
};

// Keywords are compared by identity, which holds for those written in source code.
bool bind(const Shortcut& self, Arguments given, Py_ssize_t count, PyObject* names,
          PyObject** bound) {
    if (count > self.signature->positional) return false;
    for (Py_ssize_t i = 0; i < count; ++i) bound[i] = given[i];
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
        Py_ssize_t at = count;
        while (at < most_parameters && self.keywords[at] != PyTuple_GET_ITEM(names, i)) ++at;
        if (at == most_parameters) return false;
        bound[at] = given[count + i];
    }
    return true;
}

// Tells the gate that this rank dropped out of a call that its peers may have begun.
void report_failure(const LaneObject& owner) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(guarded([&] {
        if (owner.lane->network) owner.lane->break_off();
        return PyObject_CallOneArg(owner.fail, error);
    }));
    PyErr_Restore(type, error, traceback);
}

// Leaves to the method the half of a sendrecv that the lane has not done. It is given the lane's
// `x` and `out`, so that what it receives cannot overwrite what is still to be sent.
Owned other_half(const Shortcut& self, Arguments bound, Owned received) {
    PyObject* positional[] = {bound[0], received ? bound[1] : Py_None,
                              received ? Py_None : bound[2]};
    const Owned keywords = owned(PyDict_New());
    for (int i = 3; i < most_parameters; ++i)
        if (bound[i] && PyDict_SetItem(keywords.get(), self.keywords[i], bound[i])) throw Raised{};
    Owned result = owned(PyObject_VectorcallDict(self.method, positional, 3, keywords.get()));
    return received ? std::move(received) : std::move(result);
}

// Across nodes, the lane's send travels while the method receives. It has to finish even if that
// has raised, and the first error is the one that counts.
PyObject* finish_sending(const Shortcut& self, PyObject* x, Owned result) {
    Lane& lane = *self.owner->lane;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    lane.serving = self.signature->name;
    const Owned finished(guarded([&] {
        const Loan loan(x, nullptr);
        lane.network->flush();
        return none().release();
    }));
    lane.serving = nullptr;
    if (!finished) report_failure(*self.owner);
    if (type) PyErr_Restore(type, error, traceback);
    return finished ? result.release() : nullptr;
}

PyObject* call(PyObject* object, Arguments given, std::size_t flagged_count, PyObject* names) {
    const auto& self = *reinterpret_cast<Shortcut*>(object);
    Lane& lane = *self.owner->lane;
    PyObject* bound[most_parameters] = {};
    if (!lane.holds && !lane.serving &&
        bind(self, given, PyVectorcall_NARGS(flagged_count), names, bound)) {
        PyObject* plain[most_parameters + 1] = {};
        std::copy_n(bound, most_parameters, plain);
        Double x, out;
        lane.serving = self.signature->name;
        lane.opened = lane.sent = false;
        PyObject* result = guarded([&] {
            plain[self.x_at] = x.of_input(plain[self.x_at]);
            plain[self.out_at] = out.of_output(plain[self.out_at]);
            return out.resolve(self.signature->serve(lane, plain)).release();
        });
        lane.serving = nullptr;
        if (result) return result;
        if (PyErr_Occurred() && lane.opened) return report_failure(*self.owner), nullptr;
        PyErr_Clear();
        if (lane.sent || lane.received) {
            result = guarded(
                [&] { return other_half(self, plain, std::move(lane.received)).release(); });
            if (lane.network) result = finish_sending(self, plain[0], Owned(result));
            return guarded([&] { return out.resolve(Owned(result)).release(); });
        }
    }
    if (self.method == Py_None) Py_RETURN_NONE;
    return PyObject_Vectorcall(self.method, given, flagged_count, names);
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    return guarded([&] {
        PyObject *owner, *method;
        const char* name;
        parse(args, "O!sO", lane_type, &owner, &name, &method);
        Owned object = owned(type->tp_alloc(type, 0));
        auto& self = *reinterpret_cast<Shortcut*>(object.get());
        for (const Signature& signature : signatures)
            if (!std::strcmp(signature.name, name)) self.signature = &signature;
        if (!self.signature) raise(PyExc_ValueError, "the lane has no such call");
        for (int i = 0; i < most_parameters && self.signature->parameters[i]; ++i)
            self.keywords[i] =
                owned(PyUnicode_InternFromString(self.signature->parameters[i])).release();
        self.x_at = position_of("x", *self.signature);
        self.out_at = position_of("out", *self.signature);
        self.call = call;
        self.owner = reinterpret_cast<LaneObject*>(Py_NewRef(owner));
        self.method = Py_NewRef(method);
        return object.release();
    });
}

int traverse(PyObject* object, visitproc visit, void* arg) {
    const auto& self = *reinterpret_cast<Shortcut*>(object);
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self.owner);
    Py_VISIT(self.method);
    Py_VISIT(self.dict);
    return 0;
}

void destroy(PyObject* object) {
    const auto& self = *reinterpret_cast<Shortcut*>(object);
    PyObject_GC_UnTrack(object);
    for (PyObject* keyword : self.keywords) Py_XDECREF(keyword);
    Py_XDECREF(self.owner);
    Py_XDECREF(self.method);
    Py_XDECREF(self.dict);
    PyTypeObject* type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

PyObject* represent(PyObject* object) {
    return PyObject_Repr(reinterpret_cast<Shortcut*>(object)->method);
}

// With this, `inspect` and `help` take a shortcut for a routine.
PyObject* get(PyObject* object, PyObject*, PyObject*) { return Py_NewRef(object); }

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, dict), READONLY, nullptr},
    {},
};

PyGetSetDef attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_repr, reinterpret_cast<void*>(represent)},
    {Py_tp_descr_get, reinterpret_cast<void*>(get)},
    {Py_tp_members, members},
    {Py_tp_getset, attributes},
    {},
};

}  // namespace

PyType_Spec shortcut_spec = {"mpicoll._core.engine.Shortcut", sizeof(Shortcut), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                             slots};

}  // namespace mpicoll

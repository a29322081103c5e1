// mpicoll._core.entries: the entries, and how Python makes and installs them.
#define MPICOLL_IMPORTS_NUMPY
#include "mpi4py/entry.h"

#include <structmember.h>

namespace mpicoll::mpi4py {

Library library;
PyTypeObject* entry_type;

void Invocation::bind() {
    const Py_ssize_t all = PyTuple_GET_SIZE(entry.names), positional = count - 1;
    const Py_ssize_t required = all - PyTuple_GET_SIZE(entry.defaults);
    if (positional > all) throw Unreadable{};
    for (Py_ssize_t i = 0; i < positional; ++i) bound[i] = given[i + 1];
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
        PyObject* name = PyTuple_GET_ITEM(keywords, i);
        Py_ssize_t at = positional;
        while (at < all && PyTuple_GET_ITEM(entry.names, at) != name) ++at;
        if (at == all)  // Only names that were written in source code are interned.
            for (at = positional;
                 at < all && PyUnicode_Compare(PyTuple_GET_ITEM(entry.names, at), name);)
                ++at;
        if (at == all) throw Unreadable{};
        bound[at] = given[count + i];
    }
    for (Py_ssize_t i = positional; i < all; ++i) {
        if (!bound[i] && i < required) throw Unreadable{};
        if (!bound[i]) bound[i] = PyTuple_GET_ITEM(entry.defaults, i - required);
    }
}

namespace {

// mpicoll's own modules use mpi4py too, for set-up and for reports, and are never checked.
bool is_called_by_mpicoll() {
    static PyObject *key = PyUnicode_InternFromString("__name__"),
                    *prefix = PyUnicode_InternFromString("mpicoll."), *programs = nullptr;
    PyObject* globals = PyEval_GetGlobals();
    PyObject* name = globals ? PyDict_GetItem(globals, key) : nullptr;
    if (!name || name == programs || !PyUnicode_Check(name)) return false;
    if (PyUnicode_Tailmatch(name, prefix, 0, PY_SSIZE_T_MAX, -1) == 1) return true;
    Py_XSETREF(programs, Py_NewRef(name));
    return false;
}

// The handler gets the entry, the `Wrapped` unless it is `outer`, and the call's own arguments.
Ref run_in_python(const Invocation& call) {
    std::vector<PyObject*> given{(PyObject*)&call.entry};
    if (call.link) given.push_back(call.link->owner);
    const Py_ssize_t named = call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0;
    given.insert(given.end(), call.given, call.given + call.count + named);
    return Ref(PyObject_Vectorcall(call.entry.helpers[2], given.data(), given.size() - named,
                                   call.keywords));
}

Ref dispatch(Entry& entry, PyObject* const* given, Py_ssize_t count, PyObject* names) {
    Invocation call{entry, given, count, names};
    const Kind kind = entry.kind;
    try {
        if (kind == Kind::outer) return run_in_python(call);
        if (kind >= Kind::wait_all) return run_wait(call);
        const LinkRef* link = find_link(given[0]);
        if (!link) return call.original();
        call.link = *link;
        if (kind == Kind::python) return run_in_python(call);
        call.bind();
        if (kind == Kind::started_collective && !call.link->starter) return call.original();
        if (!call.link->caller && kind < Kind::python)
            Ref(PyObject_CallMethod(call.link->owner, "open", nullptr));
        if (!call.link->caller) return call.original();
        return kind < Kind::python ? run_collective(call) : run_message(call);
    } catch (const Unreadable&) {
        return call.original();
    }
}

PyObject* call_entry(PyObject* self, PyObject* const* given, std::size_t flagged, PyObject* names) {
    auto& entry = *reinterpret_cast<Entry*>(self);
    const Py_ssize_t count = PyVectorcall_NARGS(flagged);
    if (!count || is_called_by_mpicoll())
        return PyObject_Vectorcall(entry.original, given, flagged, names);
    return guarded([&] { return dispatch(entry, given, count, names); });
}

PyObject* call_checked(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* names) {
    if (!count) return PyErr_Format(PyExc_TypeError, "checked needs the method's object");
    return guarded([&] { return dispatch(*reinterpret_cast<Entry*>(self), given, count, names); });
}

// To `inspect`, `pickle` and `repr`, an entry is the method that it stands for.
PyObject* original_of(PyObject* self) { return reinterpret_cast<Entry*>(self)->original; }
PyObject* represent(PyObject* self) { return PyObject_Repr(original_of(self)); }
PyObject* reduce(PyObject* self, PyObject*) { return PyObject_GetAttrString(self, "__qualname__"); }

PyObject* get_attribute(PyObject* self, PyObject* name) {
    PyObject* found = PyObject_GenericGetAttr(self, name);
    if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return found;
    PyErr_Clear();
    return PyObject_GetAttr(original_of(self), name);
}

PyObject* bind_entry(PyObject* self, PyObject* object, PyObject*) {
    return object && object != Py_None ? PyMethod_New(self, object) : Py_NewRef(self);
}

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Entry, dict), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Entry, weak_references), READONLY, nullptr},
    {"original", T_OBJECT, offsetof(Entry, original), READONLY, nullptr},
    {"name", T_OBJECT, offsetof(Entry, name), READONLY, nullptr},
    {"names", T_OBJECT, offsetof(Entry, names), READONLY, nullptr},
    {},
};

PyGetSetDef attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
    {},
};

PyMethodDef methods[] = {
    {"checked", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_checked)),
     METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"__reduce__", reduce, METH_NOARGS, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_repr, reinterpret_cast<void*>(represent)},
    {Py_tp_getattro, reinterpret_cast<void*>(get_attribute)},
    {Py_tp_methods, methods},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(bind_entry)},
    {Py_tp_members, members},
    {Py_tp_getset, attributes},
    {},
};

PyType_Spec spec = {"mpicoll._core.entries.Entry", sizeof(Entry), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                        Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

// The functions are described in mpicoll/_core/entries.pyi.

PyObject* configure(PyObject*, PyObject* arguments) {
    Library& to = library;
    unsigned long long iprobe, recv, get_status;
    PyObject *note_call, *packets;
    if (!PyArg_ParseTuple(arguments, "(KKK)(nnn)(iii)O!O!OOOO!O!O(OOOOO)(OOO)(OO)", &iprobe, &recv,
                          &get_status, &to.handle_bytes, &to.handle_offset, &to.buffers_offset,
                          &to.any_source, &to.any_tag, &to.proc_null, &PyType_Type, &to.datatype,
                          &PyType_Type, &to.comm, &to.null_request, &to.in_place, &to.exception,
                          &PyTuple_Type, &to.ops, &PyTuple_Type, &to.op_names, &to.in_mpi,
                          &to.describe_type, &to.compare_types, &to.examine, &to.repack,
                          &to.reducer, &to.dumps, &to.loads, &to.buffer, &note_call, &packets))
        return nullptr;
    Py_INCREF(arguments);
    to.iprobe = reinterpret_cast<decltype(to.iprobe)>(iprobe);
    to.recv = reinterpret_cast<decltype(to.recv)>(recv);
    to.request_get_status = reinterpret_cast<decltype(to.request_get_status)>(get_status);
    to.note_call = reinterpret_cast<NoteCall*>(PyCapsule_GetPointer(note_call, "note_call"));
    to.packets = static_cast<PacketCalls*>(PyCapsule_GetPointer(packets, "packet_calls"));
    return to.note_call && to.packets ? Py_NewRef(Py_None) : nullptr;
}

PyObject* make_entry(PyObject*, PyObject* arguments) {
    return guarded([&] {
        Ref made(PyType_GenericAlloc(entry_type, 0));
        auto& to = *reinterpret_cast<Entry*>(static_cast<PyObject*>(made));
        PyObject* places;
        int kind, pattern, form;
        if (!PyArg_ParseTuple(arguments, "OUO!O!(OOO)iiipOK", &to.original, &to.name, &PyTuple_Type,
                              &to.names, &PyTuple_Type, &to.defaults, to.helpers, to.helpers + 1,
                              to.helpers + 2, &kind, &pattern, &form, &to.pickles, &places,
                              &to.function))
            throw Raised{};
        if (kind != int(Kind::python) && kind != int(Kind::outer) &&
            PyTuple_GET_SIZE(to.names) > most_parameters)
            return Ref(PyErr_Format(PyExc_ValueError, "%U has too many parameters", to.name));
        for (int role = 0; role < roles; ++role)
            to.places[role] = PyLong_AsLong(Ref(PySequence_GetItem(places, role)));
        for (PyObject*& helper : to.helpers) helper = helper == Py_None ? nullptr : helper;
        static int made_so_far = 0;
        to.index = ++made_so_far;
        to.call = call_entry, to.kind = Kind(kind);
        to.pattern = Pattern(pattern), to.form = Buffer::Form(form);
        Py_INCREF(arguments), Py_INCREF(made);
        return made;
    });
}

PyObject* install(PyObject*, PyObject* arguments) {
    PyTypeObject* type;
    PyObject *name, *method;
    if (!PyArg_ParseTuple(arguments, "O!UO", &PyType_Type, &type, &name, &method) ||
        PyDict_SetItem(type->tp_dict, name, method))
        return nullptr;
    PyType_Modified(type);
    Py_RETURN_NONE;
}

PyObject* describe(PyObject*, PyObject* const* given, Py_ssize_t count) {
    if (count < 2 || !Py_IS_TYPE(given[0], entry_type))
        return PyErr_Format(PyExc_TypeError, "describe needs an entry and a communicator");
    return guarded([&] {
        const LinkRef* found = find_link(given[1], false);
        if (!found) return borrow(Py_None);
        Invocation call{*reinterpret_cast<Entry*>(given[0]), given + 1, count - 1, nullptr, *found};
        try {
            return call.bind(), describe_collective(call);
        } catch (const Unreadable&) {
            return borrow(Py_None);
        }
    });
}

PyObject* read_buffer(PyObject*, PyObject* specification) {
    return guarded([&] {
        Buffer buffer;
        try {
            buffer.read(specification, Buffer::regular, 1);
        } catch (const Unreadable&) {
            return borrow(Py_None);
        }
        const Ref data =
            buffer.data ? view(buffer.data, buffer.bytes, dtype_of(NPY_UINT8)) : borrow(Py_None);
        return Ref(Py_BuildValue("OnKOn", buffer.memory, buffer.bytes,
                                 (unsigned long long)buffer.block(0).element, (PyObject*)data,
                                 buffer.excess));
    });
}

PyObject* list_unfinished_sends(PyObject*, PyObject*) { return guarded(unfinished_sends); }

PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, nullptr},
    {"entry", make_entry, METH_VARARGS, nullptr},
    {"install", install, METH_VARARGS, nullptr},
    {"describe", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(describe)), METH_FASTCALL,
     nullptr},
    {"read_buffer", read_buffer, METH_O, nullptr},
    {"unfinished_sends", list_unfinished_sends, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "entries", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace mpicoll::mpi4py

PyMODINIT_FUNC PyInit_entries() {
    using namespace mpicoll::mpi4py;
    if (PyArray_ImportNumPyAPI() < 0) return nullptr;
    return guarded([] {
        Ref module(PyModule_Create(&definition));
        entry_type = reinterpret_cast<PyTypeObject*>(Ref(PyType_FromSpec(&spec)).release());
        if (PyModule_AddType(module, entry_type) || PyModule_AddFunctions(module, link_functions))
            throw Raised{};
        return module;
    });
}

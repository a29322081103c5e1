// Which communicators are wrapped, and Python's functions on them.
#include <unordered_map>

#include "mpi4py/collective.h"

namespace mpicoll::mpi4py {
namespace {

// The links by MPI's handle, and by the address of an object where only that one is wrapped. A null
// one is for a handle that is known to pass through. They outlast Python.
auto& by_handle = *new std::unordered_map<MpiHandle, LinkRef>;
auto& by_object = *new std::unordered_map<std::uintptr_t, LinkRef>;
PyObject* adopt = nullptr;  // If it is set, it is shown each handle that is not known.
struct {
    PyObject* object;
    MpiHandle handle;
    const LinkRef* link;
} latest{};

// The functions are described in mpicoll/_core/entries.pyi.

// Python knows a link by a capsule. That does not keep it alive, since the link owns the `Wrapped`.
using WeakLink = std::weak_ptr<Link>;

PyObject* link(PyObject*, PyObject* arguments) {
    return guarded([&] {
        PyObject *comm, *owner;
        int only_this;
        if (!PyArg_ParseTuple(arguments, "O!Op", library.comm, &comm, &owner, &only_this))
            throw Raised{};
        const MpiHandle handle = library.handle(comm);
        const LinkRef made = owner == Py_None ? nullptr : std::make_shared<Link>();
        if (made) made->handle = handle, made->owner = borrow(owner);
        const LinkRef replaced =
            std::exchange(only_this ? by_object[std::uintptr_t(comm)] : by_handle[handle], made);
        latest = {};
        return Ref(PyCapsule_New(new WeakLink(made), nullptr, [](PyObject* capsule) {
            delete static_cast<WeakLink*>(PyCapsule_GetPointer(capsule, nullptr));
        }));
    });
}

LinkRef linked(PyObject* capsule) {
    const auto* weak = static_cast<WeakLink*>(PyCapsule_GetPointer(capsule, nullptr));
    if (LinkRef found = weak ? weak->lock() : nullptr) return found;
    if (weak) PyErr_SetString(PyExc_ValueError, "the communicator has been freed");
    throw Raised{};
}

PyObject* open(PyObject*, PyObject* arguments) {
    return guarded([&] {
        PyObject *link, *caller, *starter, *quiet, *context, *sources, *destinations;
        unsigned long long id, name;
        long long issued;
        int rank, size, traced, oversubscribed, runs_ahead;
        Py_ssize_t most[3];
        if (!PyArg_ParseTuple(arguments, "OKLO!O!(OOOOKiippp(nnn))", &link, &name, &issued,
                              &PyList_Type, &sources, &PyList_Type, &destinations, &caller,
                              &starter, &quiet, &context, &id, &rank, &size, &traced,
                              &oversubscribed, &runs_ahead, most, most + 1, most + 2))
            throw Raised{};
        Link& to = *linked(link);
        const npy_intp words = first_length + 2 * size;
        to.words = Ref(PyArray_ZEROS(1, &words, NPY_INT64, 0));
        to.sources = read_indices(sources, PyList_GET_SIZE(sources));
        to.destinations = read_indices(destinations, PyList_GET_SIZE(destinations));
        to.most_spread = most[0], to.most_collected = most[1], to.most_single = most[2];
        to.id = id, to.name = name, to.issued = issued, to.rank = rank, to.size = size;
        to.traced = traced, to.oversubscribed = oversubscribed, to.runs_ahead = runs_ahead;
        to.caller = borrow(caller), to.quiet = borrow(quiet), to.context = borrow(context);
        if (starter != Py_None) to.starter = borrow(starter);
        return borrow(Py_None);
    });
}

PyObject* meet(PyObject*, PyObject* arguments) {
    return guarded([&] {
        PyObject *capsule, *description, *request;
        Entry* entry;
        unsigned long long digest;
        if (!PyArg_ParseTuple(arguments, "OO!KOO", &capsule, entry_type, &entry, &digest,
                              &description, &request))
            throw Raised{};
        const LinkRef link = linked(capsule);
        const bool starts = request != Py_None;
        if (starts && !link->starter) return integer(-1);
        PyFrameObject* frame = PyFrame_GetBack(PyEval_GetFrame());  // The handler's caller.
        link->note({++link->number, std::uint64_t(entry->index), 0, 0, -1}, *entry, -1, frame);
        Py_XDECREF(frame);
        Ref outcome = agree(*link, entry->helpers[check], starts ? link->starter : link->caller,
                            digest, description);
        if (starts) {
            Pending pending{borrow(request), link, entry};
            pending.number = link->issued, pending.agreement = std::move(outcome);
            remember(std::move(pending));
        }
        return integer(link->number);
    });
}

PyObject* is_ahead(PyObject*, PyObject* capsule) {
    return guarded([&] { return Ref(PyBool_FromLong(linked(capsule)->unagreed != 0)); });
}

PyObject* log(PyObject*, PyObject* arguments) {
    unsigned long long name;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(arguments, "Kn", &name, &most)) return nullptr;
    return guarded([&] { return list_collectives(name, most); });
}

PyObject* latest_used(PyObject*, PyObject*) { return guarded(list_used); }

PyObject* owner(PyObject*, PyObject* comm) {
    return guarded([&] {
        const LinkRef* found = library.comm ? find_link(comm) : nullptr;
        return found ? (*found)->owner : borrow(Py_None);
    });
}

PyObject* adopt_by(PyObject*, PyObject* function) {
    Py_XSETREF(adopt, Py_NewRef(function));
    latest = {};
    Py_RETURN_NONE;
}

PyObject* unlink(PyObject*, PyObject* arguments) {
    unsigned long long key;
    int only_this;
    if (!PyArg_ParseTuple(arguments, "Kp", &key, &only_this)) return nullptr;
    if (!only_this && library.handle_bytes == sizeof(int)) key = unsigned(key);  // It has a sign.
    const auto removed = (only_this ? by_object : by_handle).extract(key);
    latest = {};
    Py_RETURN_NONE;
}

PyObject* unlink_all(PyObject*, PyObject*) {
    const auto removed = std::pair(std::exchange(by_handle, {}), std::exchange(by_object, {}));
    latest = {};
    Py_CLEAR(adopt);
    forget_all();
    Py_RETURN_NONE;
}

}  // namespace

const LinkRef* find_link(PyObject* comm, bool adopts) {
    if (!PyObject_TypeCheck(comm, library.comm)) return nullptr;
    const MpiHandle handle = library.handle(comm);
    if (comm == latest.object && handle == latest.handle) return latest.link;
    const LinkRef* link = nullptr;
    if (const auto own = by_object.find(std::uintptr_t(comm)); own != by_object.end()) {
        link = own->second->handle == handle ? &own->second : nullptr;
    } else if (const auto found = by_handle.find(handle); found != by_handle.end()) {
        link = found->second ? &found->second : nullptr;
    } else if (adopt) {
        return adopts ? (call(adopt, comm), find_link(comm, false)) : nullptr;
    }
    return (latest = {comm, handle, link}).link;
}

PyMethodDef link_functions[] = {
    {"link", link, METH_VARARGS, nullptr},
    {"open", open, METH_VARARGS, nullptr},
    {"meet", meet, METH_VARARGS, nullptr},
    {"is_ahead", is_ahead, METH_O, nullptr},
    {"log", log, METH_VARARGS, nullptr},
    {"latest_used", latest_used, METH_NOARGS, nullptr},
    {"adopt_by", adopt_by, METH_O, nullptr},
    {"owner", owner, METH_O, nullptr},
    {"unlink", unlink, METH_VARARGS, nullptr},
    {"unlink_all", unlink_all, METH_NOARGS, nullptr},
    {},
};

}  // namespace mpicoll::mpi4py

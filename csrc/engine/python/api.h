// What the files that face Python share.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mpicoll_engine_numpy
#ifndef MPICOLL_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <memory>
#include <new>
#include <utility>

#include "engine/job.h"
#include "engine/network.h"
#include "engine/node.h"
#include "engine/reductions.h"

namespace mpicoll {

struct Release {
    void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

class WithoutGil {
  public:
    explicit WithoutGil(bool release = true) : state_(release ? PyEval_SaveThread() : nullptr) {}
    WithoutGil(const WithoutGil&) = delete;
    // A daemon thread that wakes during shutdown is unwound from in here.
    ~WithoutGil() noexcept(false) {
        if (state_) PyEval_RestoreThread(state_);
    }

  private:
    PyThreadState* state_;
};

// Thrown where a Python exception has been set, and caught by `guarded`.
struct Raised {};

[[noreturn]] inline void raise(PyObject* type, const char* message) {
    PyErr_SetString(type, message);
    throw Raised{};
}

inline Owned owned(PyObject* object) {
    if (!object) throw Raised{};
    return Owned(object);
}

template <class Body>
PyObject* guarded(Body body) {
    try {
        return body();
    } catch (const Raised&) {
        return nullptr;
    } catch (const MpiError& error) {
        return PyErr_Format(PyExc_ConnectionError, "MPI failed with error code %d", error.code);
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

// Adapts `PyObject* function(PyObject* self, PyObject* args)`, which may throw, to METH_VARARGS.
template <auto function>
PyObject* entry(PyObject* self, PyObject* args) {
    return guarded([&] { return function(self, args); });
}

template <class... Targets>
void parse(PyObject* args, const char* format, Targets... targets) {
    if (!PyArg_ParseTuple(args, format, targets...)) throw Raised{};
}

template <class Visit>
void for_each(PyObject* sequence, Visit visit) {
    const Owned items = owned(PySequence_Fast(sequence, "expected a sequence"));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.get()); ++i)
        visit(PySequence_Fast_GET_ITEM(items.get(), i));
}

inline PyObject* list_of(const std::vector<int>& ranks) {
    Owned list = owned(PyList_New(0));
    for (int rank : ranks)
        if (PyList_Append(list.get(), owned(PyLong_FromLong(rank)).get())) throw Raised{};
    return list.release();
}

// Conversions of arguments, defined in module.cpp. They throw if the argument is not what it says.
PyArrayObject* array_of(PyObject* object);
Views views_of(PyObject* arrays);
Span span_of(PyObject* contiguous_array);
char* output_of(PyObject* contiguous_array, std::size_t bytes);
Reducer reducer_of(long kernel);
// Gives the index in Op, op_count for "mean", or -1.
int op_of(PyObject* name);

// Who sends what to whom in one exchange, by address. It keeps no array alive.
struct Route {
    struct Leg {
        int peer;
        Views views;
        bool swapping = false;
    };
    std::vector<Leg> sends, receives;
    std::vector<LocalCopy> copies;
    // Sends go out once, on the cast, and receives come from the peers' casts.
    bool cast = false;
    std::size_t written = 0;

    Route() = default;
    Route(PyObject* sends, PyObject* receives, bool cast, int rank, int size);
    void plan(Node& node, Job& job, std::ptrdiff_t read_shift, std::ptrdiff_t write_shift) const;
};

// Node.post, Node.collect and engine.read_letter.
PyObject* post_bytes(Node& node, PyObject* args);
PyObject* collect_mail(Node& node);
PyObject* read_letter(PyObject*, PyObject* bytes);

struct NodeObject {
    PyObject_HEAD
    Py_buffer memory;
    struct State {
        Node node;
        Job job;
        Route route;
    }* state;
};

extern PyType_Spec node_spec, lane_spec, shortcut_spec, route_spec;
extern PyTypeObject *node_type, *lane_type, *route_type;

}  // namespace mpicoll

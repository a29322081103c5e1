// Python's API as this extension uses it: owned references, and errors as exceptions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mpicoll_mpi4py_numpy
#ifndef MPICOLL_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <cstdint>
#include <new>
#include <utility>

namespace mpicoll::mpi4py {

struct Raised {};  // Python has the error.

class Ref {
  public:
    Ref() = default;
    // Takes the new reference that a call of Python's API gave, or throws its error.
    explicit Ref(PyObject* owned) : object_(owned) {
        if (!owned) throw Raised{};
    }
    Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
    Ref(Ref&& other) noexcept : object_(other.release()) {}
    Ref& operator=(Ref other) noexcept { return std::swap(object_, other.object_), *this; }
    ~Ref() { Py_XDECREF(object_); }

    operator PyObject*() const { return object_; }
    PyObject* release() { return std::exchange(object_, nullptr); }

  private:
    PyObject* object_ = nullptr;
};

inline Ref borrow(PyObject* object) { return Ref(Py_NewRef(object)); }
inline Ref integer(long long value) { return Ref(PyLong_FromLongLong(value)); }

template <class... Arguments>
Ref call(PyObject* function, const Arguments&... arguments) {
    PyObject* const given[] = {arguments...};
    return Ref(PyObject_Vectorcall(function, given, sizeof...(arguments), nullptr));
}

inline void append(PyObject* list, const Ref& item) {
    if (PyList_Append(list, item)) throw Raised{};
}

// Calls a method that cannot fail, perhaps while an error is being raised.
inline void clean_up(PyObject* object, PyObject* method) {
    PyObject *kind, *error, *frames;
    PyErr_Fetch(&kind, &error, &frames);
    Py_XDECREF(PyObject_CallMethodNoArgs(object, method));
    PyErr_Restore(kind, error, frames);
}

// Passes the error that is being raised to a method, and goes on raising it.
inline void tell_of_error(PyObject* object, PyObject* method) {
    PyObject *kind, *error, *frames;
    PyErr_Fetch(&kind, &error, &frames);
    PyErr_NormalizeException(&kind, &error, &frames);
    Py_XDECREF(PyObject_CallMethodOneArg(object, method, error));
    PyErr_Restore(kind, error, frames);
}

inline PyObject* dtype_of(int number) {
    static PyObject* known[NPY_NTYPES_LEGACY];
    if (!known[number]) known[number] = Ref((PyObject*)PyArray_DescrFromType(number)).release();
    return known[number];
}

// A flat array on the caller's memory, or on its own if `data` is null.
inline Ref view(char* data, npy_intp length, PyObject* dtype) {
    return Ref(PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr*)Py_NewRef(dtype), 1, &length,
                                    nullptr, data, NPY_ARRAY_WRITEABLE, nullptr));
}

inline Ref words(npy_intp length) { return view(nullptr, length, dtype_of(NPY_INT64)); }
inline std::uint64_t* words_in(PyObject* array) {
    return static_cast<std::uint64_t*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array)));
}

// Runs the body of a function of Python's API.
template <class Body>
PyObject* guarded(Body body) {
    try {
        return body().release();
    } catch (const Raised&) {
        return nullptr;
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

}  // namespace mpicoll::mpi4py

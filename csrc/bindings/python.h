// What the files that face Python share.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mpicoll_numpy
#ifndef MPICOLL_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "bindings/without_gil.h"

namespace mpicoll {

namespace nb = nanobind;

// The new reference that a call of Python's API gave, or its error.
template <class Object>
nb::object checked(Object* object) {
    if (!object) nb::raise_python_error();
    return nb::steal(reinterpret_cast<PyObject*>(object));
}

inline PyArrayObject* as_array(nb::handle object) {
    if (!PyArray_Check(object.ptr())) throw nb::type_error("expected a NumPy array");
    return reinterpret_cast<PyArrayObject*>(object.ptr());
}

inline PyArray_Descr* as_dtype(nb::handle object) {
    if (!PyArray_DescrCheck(object.ptr())) throw nb::type_error("expected a dtype");
    return reinterpret_cast<PyArray_Descr*>(object.ptr());
}

// A cache shares nothing that a caller can change, and anyone can rename the fields of a dtype.
inline nb::object unshared(nb::handle dtype) {
    if (!PyDataType_HASFIELDS(as_dtype(dtype))) return nb::borrow(dtype);
    return checked(PyArray_DescrNewByteorder(as_dtype(dtype), NPY_IGNORE));
}

static inline void import_numpy() {
#ifdef MPICOLL_IMPORTS_NUMPY
    if (PyArray_ImportNumPyAPI() < 0) nb::raise_python_error();
    nb::set_leak_warnings(false);  // Open communicators and cached plans last until the end.
#endif
}

}  // namespace mpicoll

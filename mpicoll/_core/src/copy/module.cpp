// mpicoll._core._copy: the planner for Python.
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include "copy/plan.h"

namespace mpicoll::copy {
namespace {

// A sequence of integers, one for each axis.
struct PerAxis {
    Index values[NPY_MAXDIMS];
    int count;

    static int convert(PyObject* sequence, void* address) {
        auto& self = *static_cast<PerAxis*>(address);
        self.count = PyArray_IntpFromSequence(sequence, self.values, NPY_MAXDIMS);
        if (self.count > NPY_MAXDIMS) PyErr_SetString(PyExc_ValueError, "too many axes");
        return !PyErr_Occurred();
    }
};

PyObject* plan(PyObject*, PyObject* args) {
    PerAxis shape, dst, src;
    Py_ssize_t itemsize;
    if (!PyArg_ParseTuple(args, "O&nO&O&", PerAxis::convert, &shape, &itemsize, PerAxis::convert,
                          &dst, PerAxis::convert, &src)) {
        return nullptr;
    }
    if (dst.count != shape.count || src.count != shape.count || itemsize < 0) {
        PyErr_SetString(PyExc_ValueError, "plan needs an item size, and two strides for each axis");
        return nullptr;
    }
    Plan plan;
    plan_copy({nullptr, nullptr, dst.values, src.values, shape.values, shape.count,
               static_cast<std::size_t>(itemsize)},
              plan);
    PyObject* axes = PyTuple_New(plan.ndim);
    if (!axes) return nullptr;
    for (int i = 0; i < plan.ndim; ++i) {
        const Axis& axis = plan.axes[i];
        PyObject* entry = Py_BuildValue("nnn", axis.length, axis.dst, axis.src);
        if (!entry) {
            Py_DECREF(axes);
            return nullptr;
        }
        PyTuple_SET_ITEM(axes, i, entry);
    }
    const char* const methods[] = {"runs", "transpose", "interleave"};
    return Py_BuildValue("snnnN", methods[static_cast<int>(plan.method)], plan.item,
                         plan.dst_offset, plan.src_offset, axes);
}

PyMethodDef functions[] = {
    {"plan", plan, METH_VARARGS, "plan(shape, itemsize, dst_strides, src_strides)"},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "mpicoll._core._copy", "Strided copies.", -1,
                          functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace mpicoll::copy

PyMODINIT_FUNC PyInit__copy() {
    import_array();
    return PyModule_Create(&mpicoll::copy::definition);
}

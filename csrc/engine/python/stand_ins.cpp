#include "engine/python/stand_ins.h"

namespace mpicoll {
namespace {

constexpr npy_intp longest_double = 256 << 10;

void copy_array(PyArrayObject* dst, PyArrayObject* src) {
    copy_box(
        {PyArray_BYTES(dst), PyArray_BYTES(src), PyArray_STRIDES(dst), PyArray_STRIDES(src),
         PyArray_DIMS(dst), PyArray_NDIM(dst), static_cast<std::size_t>(PyArray_ITEMSIZE(dst))},
        Stores::cached);
}

bool has_own_elements(PyArrayObject* array) {
    for (int axis = 0; axis < PyArray_NDIM(array); ++axis)
        if (!PyArray_STRIDE(array, axis) && PyArray_DIM(array, axis) > 1) return false;
    return true;
}

}  // namespace

PyObject* Double::make(PyObject* original, bool output) {
    original_ = array_of(original);
    if (!has_plain_dtype(original_) || PyArray_NBYTES(original_) > longest_double) return original;
    if (output && !(PyArray_ISWRITEABLE(original_) && has_own_elements(original_))) return original;
    array_ = owned(PyArray_NewLikeArray(original_, NPY_CORDER, nullptr, 0));
    if (!output) copy_array(array_of(array_.get()), original_);
    return array_.get();
}

Owned Double::replace_in(Owned result) const {
    const bool pair = PyTuple_CheckExact(result.get());
    if ((pair ? PyTuple_GET_ITEM(result.get(), 0) : result.get()) != array_.get()) return result;
    copy_array(original_, array_of(array_.get()));
    Owned original(Py_NewRef(reinterpret_cast<PyObject*>(original_)));
    if (!pair) return original;
    PyTuple_SetItem(result.get(), 0, original.release());
    return result;
}

bool Input::box(PyObject* scalar) {
    const bool integer = PyLong_CheckExact(scalar);
    if (integer || PyFloat_CheckExact(scalar) || PyBool_Check(scalar)) kind = Kind::python_scalar;
    else if (PyArray_IsScalar(scalar, Number) || PyArray_IsScalar(scalar, Bool))
        kind = Kind::numpy_scalar;
    else return false;
    box_ = owned(PyArray_FromAny(scalar, nullptr, 0, 0, 0, nullptr));
    return Plain::read(box_.get()) && (!integer || dtype->kind == 'i');
}

void Input::make_row() {
    static constexpr npy_intp one = 1;
    if (!ndim) ndim = 1, shape = &one;
}

Owned as_kind(Owned array, Kind kind) {
    if (kind == Kind::array) return array;
    PyArrayObject* box = array_of(array.get());
    return owned(kind == Kind::python_scalar ? PyArray_GETITEM(box, PyArray_BYTES(box))
                                             : PyArray_ToScalar(PyArray_BYTES(box), box));
}

}  // namespace mpicoll

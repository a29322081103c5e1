// mpicoll._core._copy: the planner and the CPU executor for Python. Python's checks take
// longer than a short copy, so `copy_if_short`, `concatenate` and `assemble` make the calls whose
// arguments are plainly right. They decline all others, for Python to convert or to explain.
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <memory>
#include <new>
#include <utility>

#include "bindings/without_gil.h"
#include "kernels/copy/join.h"
#include "kernels/copy/kernels.h"
#include "kernels/copy/tiling.h"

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

// Copies this small are over before another thread could make use of the GIL.
constexpr Index kReleaseGilFrom = 128 << 10;

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

// An array's geometry, kept apart from it because another thread may reshape it during the copy.
const Index* keep(const Index* values, int ndim, std::vector<Index>& kept) {
    return &*kept.insert(kept.end(), values, values + ndim);
}

bool holds_no_objects(PyObject* object) {
    return PyArray_Check(object) && !PyDataType_REFCHK(PyArray_DESCR(as_array(object)));
}

// False unless the parts fill a writable destination exactly.
bool describe(PyObject* target, PyObject* parts, int axis, Join& join, std::vector<Index>& kept) {
    PyArrayObject* dst = as_array(target);
    if (!holds_no_objects(target) || !PyArray_ISWRITEABLE(dst)) return false;
    const int ndim = PyArray_NDIM(dst);
    if (axis < 0 || axis >= ndim) return false;
    kept.reserve((PyTuple_GET_SIZE(parts) + 1) * ndim);
    join = {PyArray_BYTES(dst),
            keep(PyArray_STRIDES(dst), ndim, kept),
            {PyArray_DIMS(dst), PyArray_DIMS(dst) + ndim},
            axis,
            PyArray_ITEMSIZE(dst),
            {}};
    join.parts.reserve(PyTuple_GET_SIZE(parts));
    Index left = join.shape[axis];
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(parts); ++i) {
        if (!holds_no_objects(PyTuple_GET_ITEM(parts, i))) return false;
        PyArrayObject* part = as_array(PyTuple_GET_ITEM(parts, i));
        if (PyArray_NDIM(part) != ndim || PyArray_ITEMSIZE(part) != join.itemsize) return false;
        const Index* shape = PyArray_DIMS(part);
        for (int other = 0; other < ndim; ++other) {
            if (other != axis && shape[other] != join.shape[other]) return false;
        }
        if (shape[axis] > left) return false;
        left -= shape[axis];
        join.parts.push_back(
            {PyArray_BYTES(part), keep(PyArray_STRIDES(part), ndim, kept), shape[axis]});
    }
    return !left && !join.parts.empty();
}

PyObject* join(PyObject*, PyObject* args) try {
    PyObject *dst, *parts;
    int axis, streaming, threads;
    if (!PyArg_ParseTuple(args, "OO!ipi", &dst, &PyTuple_Type, &parts, &axis, &streaming,
                          &threads)) {
        return nullptr;
    }
    Join join;
    std::vector<Index> strides;
    if (!describe(dst, parts, axis, join, strides)) {
        PyErr_SetString(PyExc_ValueError,
                        "join needs plain arrays that fill a writable one exactly");
        return nullptr;
    }
    {
        const WithoutGil scope(PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(dst)) >=
                               kReleaseGilFrom);
        copy_join(join, streaming ? Stores::streaming : Stores::cached, threads);
    }
    Py_RETURN_NONE;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

// The lowest and the highest address of a non-empty array.
std::pair<const char*, const char*> bounds(PyArrayObject* array) {
    const char *low = PyArray_BYTES(array), *high = low + PyArray_ITEMSIZE(array) - 1;
    for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
        const Index span = PyArray_STRIDE(array, axis) * (PyArray_DIM(array, axis) - 1);
        (span < 0 ? low : high) += span;
    }
    return {low, high};
}

// An exact ndarray of the model's dtype and number of axes. Records may have holes, and so are not.
bool is_plain(PyObject* object, PyObject* model) {
    if (!PyArray_CheckExact(object)) return false;
    PyArray_Descr *own = PyArray_DESCR(as_array(object)), *like = PyArray_DESCR(as_array(model));
    return holds_no_objects(object) && !PyDataType_HASFIELDS(own) && PyDataType_ELSIZE(own) &&
           PyArray_NDIM(as_array(object)) == PyArray_NDIM(as_array(model)) &&
           (own == like || PyArray_EquivTypes(own, like));
}

// Whether the plain sources can be written to `out`, which is to have this shape, in any order.
bool can_write(PyObject* out, const Index* shape, PyObject* const* sources, std::size_t count) {
    PyArrayObject* dst = as_array(out);
    if (!is_plain(out, *sources) || !PyArray_ISWRITEABLE(dst) || !PyArray_SIZE(dst)) return false;
    const int ndim = PyArray_NDIM(dst);
    const auto written = bounds(dst);
    const auto overlaps = [&](PyObject* source) {
        const auto read = bounds(as_array(source));
        return written.first <= read.second && read.first <= written.second;
    };
    return std::equal(shape, shape + ndim, PyArray_DIMS(dst)) &&
           !std::count(PyArray_STRIDES(dst), PyArray_STRIDES(dst) + ndim, 0) &&
           std::none_of(sources, sources + count, overlaps);
}

PyObject* copy_if_short(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != 2 || !is_plain(args[1], args[1])) Py_RETURN_FALSE;
    PyArrayObject *dst = as_array(args[0]), *src = as_array(args[1]);
    if (PyArray_NBYTES(src) > kReleaseGilFrom ||
        !can_write(args[0], PyArray_DIMS(src), args + 1, 1))
        Py_RETURN_FALSE;
    copy_box(
        {PyArray_BYTES(dst), PyArray_BYTES(src), PyArray_STRIDES(dst), PyArray_STRIDES(src),
         PyArray_DIMS(dst), PyArray_NDIM(dst), static_cast<std::size_t>(PyArray_ITEMSIZE(dst))},
        Stores::cached);
    Py_RETURN_TRUE;
}

using Owned = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;
Owned owned(PyObject* object) { return {object, Py_DecRef}; }

// A tuple of a list's or a tuple's items, which no other thread can change. Otherwise an empty one.
Owned items_of(PyObject* given) {
    const bool listed = PyList_CheckExact(given) || PyTuple_CheckExact(given);
    return owned(listed ? PySequence_Tuple(given) : PyTuple_New(0));
}

// `out` if it can be written, or else a new array, in Fortran order if the sources are.
Owned room_for(PyObject* out, const Index* shape, PyObject* const* sources, std::size_t count) {
    if (out != Py_None)
        return owned(can_write(out, shape, sources, count) ? Py_NewRef(out) : nullptr);
    const auto by_column = [](PyObject* x) { return PyArray_IS_F_CONTIGUOUS(as_array(x)); };
    const auto by_row = [](PyObject* x) { return PyArray_IS_C_CONTIGUOUS(as_array(x)); };
    const bool fortran = std::all_of(sources, sources + count, by_column) &&
                         !std::all_of(sources, sources + count, by_row);
    PyArray_Descr* dtype = PyArray_DESCR(as_array(*sources));
    Py_INCREF(dtype);
    Owned made = owned(PyArray_Empty(PyArray_NDIM(as_array(*sources)), shape, dtype, fortran));
    PyErr_Clear();
    return made;
}

// Runs `copy(stores, threads)` for `whole`, and gives that. `threads_for` is asked if it is large.
template <class Copy>
PyObject* fill(Owned whole, PyObject* threads_for, Copy copy) {
    const Index bytes = PyArray_NBYTES(as_array(whole.get()));
    long threads = 1;
    if (bytes >= 2 * kBytesPerThread) {
        const Owned answer = owned(PyObject_CallFunction(threads_for, "n", bytes));
        if (!answer) return nullptr;
        threads = PyLong_AsLong(answer.get());
    }
    const WithoutGil scope(bytes >= kReleaseGilFrom);
    copy(bytes >= kStreamFrom ? Stores::streaming : Stores::cached, static_cast<int>(threads));
    return whole.release();
}

// False unless it is an int or one of NumPy's, from `least` to 2^62.
bool read_integer(PyObject* object, Index least, Index& value) {
    if (!PyLong_CheckExact(object) && !PyArray_IsScalar(object, Integer)) return false;
    value = PyNumber_AsSsize_t(object, nullptr);
    if (value == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
    return least <= value && value <= Index{1} << 62;
}

bool read_lengths(PyObject* given, int ndim, Index* into) {
    if ((!PyTuple_CheckExact(given) && !PyList_CheckExact(given)) || Py_SIZE(given) != ndim)
        return false;
    for (int i = 0; i < ndim; ++i)
        if (!read_integer(PySequence_Fast_GET_ITEM(given, i), 0, into[i])) return false;
    return true;
}

PyObject* concatenate(PyObject*, PyObject* const* args, Py_ssize_t count) try {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "concatenate takes 4 arguments");
    const Owned parts = items_of(args[0]);
    if (!parts) return nullptr;
    PyObject *const *first = PySequence_Fast_ITEMS(parts.get()), *const *last =
                                                                     first + Py_SIZE(parts.get());
    if (first == last ||
        !std::all_of(first, last, [&](PyObject* x) { return is_plain(x, *first); }))
        Py_RETURN_NONE;
    const int ndim = PyArray_NDIM(as_array(*first));
    Index axis, shape[NPY_MAXDIMS];
    if (!read_integer(args[1], -ndim, axis) || axis >= ndim) Py_RETURN_NONE;
    axis += axis < 0 ? ndim : 0;
    std::copy_n(PyArray_DIMS(as_array(*first)), ndim, shape);
    for (PyObject* const* part = first + 1; part < last; ++part)
        if (__builtin_add_overflow(shape[axis], PyArray_DIM(as_array(*part), axis), shape + axis))
            Py_RETURN_NONE;
    Owned whole = room_for(args[2], shape, first, last - first);
    Join join;
    std::vector<Index> kept;
    if (!whole || !describe(whole.get(), parts.get(), axis, join, kept)) Py_RETURN_NONE;
    return fill(std::move(whole), args[3],
                [&](Stores stores, int threads) { copy_join(join, stores, threads); });
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyObject* assemble(PyObject*, PyObject* const* args, Py_ssize_t count) try {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "assemble takes 4 arguments");
    const Owned pieces = items_of(args[0]);
    if (!pieces) return nullptr;
    std::vector<PyObject*> arrays;
    std::vector<Tile> tiles;
    std::vector<Index> kept;
    Index shape[NPY_MAXDIMS], offset[NPY_MAXDIMS];
    int ndim = 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(pieces.get()); ++i) {
        PyObject* piece = PyTuple_GET_ITEM(pieces.get(), i);
        if (!PyTuple_CheckExact(piece) || Py_SIZE(piece) != 2) Py_RETURN_NONE;
        PyArrayObject* x = as_array(arrays.emplace_back(PyTuple_GET_ITEM(piece, 1)));
        if (!is_plain(arrays.back(), arrays[0])) Py_RETURN_NONE;
        if (!i) kept.reserve((3 * Py_SIZE(pieces.get()) + 1) * (ndim = PyArray_NDIM(x)));
        if (!read_lengths(PyTuple_GET_ITEM(piece, 0), ndim, offset) || !ndim) Py_RETURN_NONE;
        tiles.push_back({PyArray_BYTES(x), keep(offset, ndim, kept),
                         keep(PyArray_DIMS(x), ndim, kept), keep(PyArray_STRIDES(x), ndim, kept)});
    }
    if (!ndim || !read_lengths(args[1], ndim, shape) || !is_tiling(tiles, shape, ndim))
        Py_RETURN_NONE;
    Owned whole = room_for(args[2], shape, arrays.data(), arrays.size());
    if (!whole) Py_RETURN_NONE;
    PyArrayObject* dst = as_array(whole.get());
    const Join target{PyArray_BYTES(dst),    keep(PyArray_STRIDES(dst), ndim, kept),
                      {shape, shape + ndim}, 0,
                      PyArray_ITEMSIZE(dst), {}};
    return fill(std::move(whole), args[3],
                [&](Stores stores, int threads) { place_tiles(target, tiles, stores, threads); });
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyObject* simd_levels(PyObject*, PyObject*) {
    int count = 0;
    while (supported_kernels(count)) ++count;
    PyObject* names = PyTuple_New(count);
    for (int i = 0; names && i < count; ++i) {
        PyObject* name = PyUnicode_FromString(supported_kernels(i)->name);
        if (name) {
            PyTuple_SET_ITEM(names, i, name);
        } else {
            Py_CLEAR(names);
        }
    }
    return names;
}

PyObject* use_simd(PyObject*, PyObject* name) {
    for (int i = 0; PyUnicode_Check(name) && supported_kernels(i); ++i) {
        if (PyUnicode_CompareWithASCIIString(name, supported_kernels(i)->name)) continue;
        use_kernels(*supported_kernels(i));
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_ValueError, "%R is not one of simd_levels()", name);
}

template <auto function>
PyMethodDef fast(const char* name) {
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
            nullptr};
}

PyMethodDef functions[] = {
    {"join", join, METH_VARARGS, "join(dst, parts, axis, streaming, threads)"},
    fast<copy_if_short>("copy_if_short"),
    fast<concatenate>("concatenate"),
    fast<assemble>("assemble"),
    {"simd_levels", simd_levels, METH_NOARGS, "The kernels that run here, the best last."},
    {"use_simd", use_simd, METH_O, "Changes kernels, for tests. No copy may be running."},
    {"plan", plan, METH_VARARGS, "plan(shape, itemsize, dst_strides, src_strides)"},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "mpicoll._core._copy",
                          "Strided copies.",
                          -1,
                          functions,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace mpicoll::copy

PyMODINIT_FUNC PyInit__copy() {
    using namespace mpicoll::copy;
    import_array();
    PyObject* module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "STREAM_FROM", kStreamFrom) ||
                   PyModule_AddIntConstant(module, "BYTES_PER_THREAD", kBytesPerThread) ||
                   PyModule_AddIntConstant(module, "MOST_THREADS", kMostThreads))) {
        Py_CLEAR(module);
    }
    return module;
}

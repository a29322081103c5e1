// mpicoll._core.rows: the row kernels for NumPy arrays. rows.pyi describes the functions.
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <new>

#include "bindings/without_gil.h"
#include "kernels/rows/directory.h"
#include "kernels/rows/rows.h"

namespace {

using mpicoll::Rows;

// Getting the GIL back can take milliseconds, so it is kept during short work.
constexpr std::size_t least_bytes_without_gil = 64 << 10;

mpicoll::WithoutGil released_for(std::size_t bytes) {
    return mpicoll::WithoutGil(bytes >= least_bytes_without_gil);
}

bool fail(PyObject* type, const char* message) {
    PyErr_SetString(type, message);
    return false;
}

struct Ids {
    const std::int64_t* data = nullptr;
    npy_intp count = 0;
};

bool read_ids(PyObject* object, Ids& ids) {
    auto* array = reinterpret_cast<PyArrayObject*>(object);
    if (!PyArray_Check(object) || PyArray_NDIM(array) != 1 || !PyArray_ISCARRAY_RO(array) ||
        !PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64)) {
        return fail(PyExc_TypeError, "ids must be a contiguous 1-d array of int64");
    }
    ids = {static_cast<const std::int64_t*>(PyArray_DATA(array)), PyArray_DIM(array, 0)};
    return true;
}

bool read_rows(PyArrayObject* table, PyObject* index, Rows& rows, npy_intp& count) {
    if (PyArray_NDIM(table) != 2 || PyDataType_REFCHK(PyArray_DESCR(table)) ||
        (PyArray_SIZE(table) && PyArray_DIM(table, 1) > 1 &&
         PyArray_STRIDE(table, 1) != PyArray_ITEMSIZE(table))) {
        return fail(PyExc_TypeError, "a table must be a 2-d array of numbers with contiguous rows");
    }
    const npy_intp length = PyArray_DIM(table, 0);
    Ids ids;
    if (index != Py_None && !read_ids(index, ids)) return false;
    if (std::any_of(ids.data, ids.data + ids.count,
                    [length](std::int64_t id) { return id < 0 || id >= length; })) {
        return fail(PyExc_IndexError, "an id lies outside its table");
    }
    rows = {PyArray_BYTES(table), PyArray_STRIDE(table, 0), ids.data};
    count = index == Py_None ? length : ids.count;
    return true;
}

struct Move {
    PyArrayObject* table;  // the destination
    Rows dst, src;
    npy_intp count;

    bool read(PyObject* args) {
        PyArrayObject* from;
        PyObject *dst_index, *src_index;
        npy_intp src_count;
        if (!PyArg_ParseTuple(args, "O!OO!O", &PyArray_Type, &table, &dst_index, &PyArray_Type,
                              &from, &src_index) ||
            !read_rows(table, dst_index, dst, count) ||
            !read_rows(from, src_index, src, src_count) ||
            PyArray_FailUnlessWriteable(table, "dst") < 0) {
            return false;
        }
        if (count != src_count || PyArray_DIM(table, 1) != PyArray_DIM(from, 1) ||
            !PyArray_EquivTypes(PyArray_DESCR(table), PyArray_DESCR(from))) {
            return fail(PyExc_ValueError, "dst and src differ in dtype, row count or row length");
        }
        return true;
    }

    void run(mpicoll::RowKernel kernel) const {
        const std::size_t row_bytes = PyArray_DIM(table, 1) * PyArray_ITEMSIZE(table);
        const auto released = released_for(count * row_bytes);
        if (row_bytes) kernel(dst, src, count, row_bytes);
    }
};

PyObject* copy(PyObject*, PyObject* args) {
    Move move;
    if (!move.read(args)) return nullptr;
    move.run(mpicoll::copy_rows);
    Py_RETURN_NONE;
}

PyObject* try_add(PyObject*, PyObject* args) {
    Move move;
    if (!move.read(args)) return nullptr;
    const auto kernel =
        mpicoll::row_adder(PyArray_DESCR(move.table)->kind, PyArray_ITEMSIZE(move.table));
    if (!kernel || !PyArray_ISNOTSWAPPED(move.table)) Py_RETURN_FALSE;
    move.run(kernel);
    Py_RETURN_TRUE;
}

PyObject* to_array(const std::vector<std::int64_t>& values) {
    npy_intp count = static_cast<npy_intp>(values.size());
    PyObject* array = PyArray_SimpleNew(1, &count, NPY_INT64);
    if (array) {
        void* data = PyArray_DATA(reinterpret_cast<PyArrayObject*>(array));
        std::copy(values.begin(), values.end(), static_cast<std::int64_t*>(data));
    }
    return array;
}

PyObject* route(PyObject*, PyObject* args) {
    PyObject *id_array, *edge_array;
    Ids ids, edges;
    if (!PyArg_ParseTuple(args, "OO", &id_array, &edge_array) || !read_ids(id_array, ids) ||
        !read_ids(edge_array, edges)) {
        return nullptr;
    }
    if (edges.count < 2 || edges.data[0] || !std::is_sorted(edges.data, edges.data + edges.count)) {
        return PyErr_Format(PyExc_ValueError, "edges must rise from 0, and bound a block");
    }
    if (static_cast<std::size_t>(ids.count) > mpicoll::most_ids) {
        return PyErr_Format(PyExc_ValueError, "%zd row ids are too many for one call", ids.count);
    }
    mpicoll::Route found;
    std::ptrdiff_t fault;
    try {
        const auto released = released_for(ids.count * sizeof(std::int64_t));
        fault = mpicoll::route(ids.data, ids.count, {edges.data, edges.data + edges.count}, found);
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    if (fault >= 0) return PyLong_FromSsize_t(fault);
    return Py_BuildValue("NNNNN", to_array(found.ids), to_array(found.firsts),
                         to_array(found.bounds), to_array(found.repeats),
                         to_array(found.repeat_slots));
}

const std::uint64_t* as_unsigned(const Ids& ids) {
    return reinterpret_cast<const std::uint64_t*>(ids.data);
}

template <class T>
T* data_of(PyObject* array) {
    return static_cast<T*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array)));
}

PyObject* homes(PyObject*, PyObject* args) {
    PyObject* id_array;
    unsigned int ranks;
    Ids ids;
    if (!PyArg_ParseTuple(args, "OI", &id_array, &ranks) || !read_ids(id_array, ids))
        return nullptr;
    PyObject* found = PyArray_SimpleNew(1, &ids.count, NPY_UINT32);
    if (!found) return nullptr;
    const auto released = released_for(ids.count * sizeof(std::int64_t));
    mpicoll::find_homes(as_unsigned(ids), ids.count, ranks, data_of<std::uint32_t>(found));
    return found;
}

PyObject* owners(PyObject*, PyObject* args) {
    PyArrayObject* cells;
    PyObject* axis_array;
    Ids axes;
    if (!PyArg_ParseTuple(args, "O!O", &PyArray_Type, &cells, &axis_array) ||
        !read_ids(axis_array, axes)) {
        return nullptr;
    }
    const int outer = PyArray_NDIM(cells) - 1;
    if (outer < 0 || 3 * PyArray_DIM(cells, outer) != axes.count || !PyArray_ISCARRAY_RO(cells) ||
        !PyArray_EquivTypenums(PyArray_TYPE(cells), NPY_INT64)) {
        Py_RETURN_NONE;
    }
    PyObject* found = PyArray_SimpleNew(outer, PyArray_DIMS(cells), NPY_INT64);
    if (!found) return nullptr;
    const npy_intp count = PyArray_MultiplyList(PyArray_DIMS(cells), outer);
    if (const auto released = released_for(PyArray_NBYTES(cells));
        mpicoll::find_owners(static_cast<std::int64_t*>(PyArray_DATA(cells)), count,
                             reinterpret_cast<const mpicoll::GridAxis*>(axes.data), axes.count / 3,
                             data_of<std::int64_t>(found))) {
        return found;
    }
    Py_DECREF(found);
    Py_RETURN_NONE;
}

PyObject* look_up(PyObject*, PyObject* args) {
    PyObject *known_array, *asked_array;
    Ids known, asked;
    if (!PyArg_ParseTuple(args, "OO", &known_array, &asked_array) ||
        !read_ids(known_array, known) || !read_ids(asked_array, asked)) {
        return nullptr;
    }
    if (static_cast<std::size_t>(known.count) > mpicoll::most_ids) {
        return PyErr_Format(PyExc_ValueError, "%zd ids are too many for one rank", known.count);
    }
    PyObject* found = PyArray_SimpleNew(1, &asked.count, NPY_INT64);
    if (!found) return nullptr;
    std::ptrdiff_t repeat;
    try {
        const auto released = released_for((known.count + asked.count) * sizeof(std::int64_t));
        repeat = mpicoll::look_up(as_unsigned(known), known.count, as_unsigned(asked), asked.count,
                                  data_of<std::int64_t>(found));
    } catch (const std::bad_alloc&) {
        Py_DECREF(found);
        return PyErr_NoMemory();
    }
    if (repeat < 0) return found;
    Py_DECREF(found);
    return PyLong_FromSsize_t(repeat);
}

PyMethodDef methods[] = {
    {"homes", homes, METH_VARARGS, nullptr}, {"look_up", look_up, METH_VARARGS, nullptr},
    {"copy", copy, METH_VARARGS, nullptr},   {"try_add", try_add, METH_VARARGS, nullptr},
    {"route", route, METH_VARARGS, nullptr}, {"owners", owners, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "rows", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace

PyMODINIT_FUNC PyInit_rows() {
    import_array();
    return PyModule_Create(&module);
}

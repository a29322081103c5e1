// mpicoll._core.exact: the Python face of exact sums. exact.pyi describes it.
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include <cfenv>
#include <new>

#include "bindings/without_gil.h"
#include "kernels/exact/bounds.h"

namespace mpicoll::exact {
namespace {

// Elements that NumPy gathers or converts at a time, where an array cannot be read in place.
constexpr npy_intp kBuffer = 2 * kBlock;
// Below this many elements, getting the GIL back can take longer than the work.
constexpr npy_intp kLeastWithoutGil = 1 << 12;

struct Exchanged {
    Limbs real, imaginary;
    std::int64_t complex;  // counts the partial sums that had a complex operand
};
constexpr npy_intp kWords = sizeof(Exchanged) / sizeof(std::int64_t);

// Any library built with -ffast-math may have set the thread to flush subnormals to zero.
class DefaultEnvironment {
  public:
    DefaultEnvironment() {
        std::fegetenv(&saved_);
        std::fesetenv(FE_DFL_ENV);
    }
    ~DefaultEnvironment() { std::fesetenv(&saved_); }

  private:
    std::fenv_t saved_;
};

struct Reading {
    Element element;
    int type;
};

Reading reading_of(PyArrayObject* array) {
    if (PyArray_ISCOMPLEX(array)) return {Element::kComplex, NPY_CDOUBLE};
    if (!PyArray_ISINTEGER(array) || PyArray_ITEMSIZE(array) < 8)
        return {Element::kReal, NPY_DOUBLE};
    if (PyArray_ISUNSIGNED(array)) return {Element::kUnsigned, NPY_UINT64};
    return {Element::kSigned, NPY_INT64};
}

// Gives contiguous runs: in place if it can, and if not through a buffer.
NpyIter* iterate(int count, PyArrayObject** arrays, NPY_ORDER order) {
    PyArray_Descr* types[2] = {};
    npy_uint32 flags[2];
    for (int i = 0; i < count; ++i) {
        types[i] = PyArray_DescrFromType(reading_of(arrays[i]).type);
        flags[i] = NPY_ITER_READONLY | NPY_ITER_ALIGNED | NPY_ITER_CONTIG | NPY_ITER_NO_BROADCAST;
    }
    NpyIter* iterator = NpyIter_AdvancedNew(
        count, arrays, NPY_ITER_EXTERNAL_LOOP | NPY_ITER_BUFFERED | NPY_ITER_GROWINNER, order,
        NPY_SAFE_CASTING, flags, types, -1, nullptr, nullptr, kBuffer);
    for (PyArray_Descr* type : types) Py_XDECREF(type);
    return iterator;
}

// The operands of a sum, or of a sum of products.
struct Terms {
    // These two give false with an exception set.
    bool read(PyObject* y, unsigned int choice) {
        if (y != Py_None && !PyArray_Check(y))
            return PyErr_Format(PyExc_TypeError, "y must be an array or None");
        if (choice >= supported_kernels().size())
            return PyErr_Format(PyExc_IndexError, "this processor has no kernels number %u",
                                choice);
        arrays[1] = y == Py_None ? nullptr : reinterpret_cast<PyArrayObject*>(y);
        kernels = &supported_kernels()[choice];
        return true;
    }

    // Calls `add(x, y, count)` for each run, where `y` is null for a plain sum.
    template <class Add>
    bool for_each_run(NPY_ORDER order, Add add) {
        if (PyArray_SIZE(arrays[0]) == 0) return true;
        const DefaultEnvironment environment;
        NpyIter* iterator = iterate(arrays[1] ? 2 : 1, arrays, order);
        if (!iterator) return false;
        if (NpyIter_IterNextFunc* next = NpyIter_GetIterNext(iterator, nullptr)) {
            char** data = NpyIter_GetDataPtrArray(iterator);
            const npy_intp* count = NpyIter_GetInnerLoopSizePtr(iterator);
            const auto run = [&](int i) { return Run{reading_of(arrays[i]).element, data[i]}; };
            const bool keep_gil = NpyIter_GetIterSize(iterator) < kLeastWithoutGil ||
                                  NpyIter_IterationNeedsAPI(iterator);
            const WithoutGil released(!keep_gil);
            do {
                const Run y = run(arrays[1] ? 1 : 0);
                add(run(0), arrays[1] ? &y : nullptr, *count);
            } while (next(iterator));
        }
        return NpyIter_Deallocate(iterator) == NPY_SUCCEED && !PyErr_Occurred();
    }

    bool is_complex() const {
        return PyArray_ISCOMPLEX(arrays[0]) || (arrays[1] && PyArray_ISCOMPLEX(arrays[1]));
    }

    PyArrayObject* arrays[2];
    int conjugate = 0;
    const Kernels* kernels;
};

PyObject* accumulate(PyObject*, PyObject* args) {
    Terms terms;
    PyObject* y = Py_None;
    unsigned int choice = 0;
    Sum sum;
    const auto add = [&](Run x, const Run* y, npy_intp count) {
        y ? add_products(sum, *terms.kernels, x, *y, count, terms.conjugate)
          : add_terms(sum, *terms.kernels, x, count);
    };
    if (!PyArg_ParseTuple(args, "O!|OpI", &PyArray_Type, terms.arrays, &y, &terms.conjugate,
                          &choice) ||
        !terms.read(y, choice) || !terms.for_each_run(NPY_KEEPORDER, add)) {
        return nullptr;
    }
    PyObject* result = PyArray_ZEROS(1, &kWords, NPY_INT64, 0);
    if (!result) return nullptr;
    auto& out = *static_cast<Exchanged*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(result)));
    out.complex = terms.is_complex();
    sum.real.write(out.real);
    if (out.complex) {
        sum.imaginary.write(out.imaginary);
    } else {
        // Should another rank's terms be complex, these have an imaginary part of +0.
        out.imaginary.not_minus_zero = PyArray_SIZE(terms.arrays[0]) != 0;
    }
    return result;
}

PyObject* rounded(PyObject*, PyObject* limbs) {
    auto* array = reinterpret_cast<PyArrayObject*>(limbs);
    if (!PyArray_Check(limbs) || !PyArray_ISCARRAY_RO(array) || PyArray_SIZE(array) != kWords ||
        !PyArray_ISSIGNED(array) || PyArray_ITEMSIZE(array) != sizeof(std::int64_t)) {
        return PyErr_Format(PyExc_ValueError, "expected a contiguous array of %zd int64", kWords);
    }
    const auto& sum = *static_cast<const Exchanged*>(PyArray_DATA(array));
    return sum.complex ? PyComplex_FromDoubles(sum.real.rounded(), sum.imaginary.rounded())
                       : PyFloat_FromDouble(sum.real.rounded());
}

PyObject* bound(PyObject*, PyObject* args) try {
    Terms terms;
    PyObject* y;
    PyArrayObject* out;
    int axis;
    unsigned int choice = 0;
    if (!PyArg_ParseTuple(args, "O!OpiO!|I", &PyArray_Type, terms.arrays, &y, &terms.conjugate,
                          &axis, &PyArray_Type, &out, &choice) ||
        !terms.read(y, choice)) {
        return nullptr;
    }
    const int ndim = PyArray_NDIM(terms.arrays[0]);
    const npy_intp *shape = PyArray_DIMS(terms.arrays[0]), size = PyArray_SIZE(terms.arrays[0]);
    if (!size) Py_RETURN_NONE;
    if (axis < 0 || axis >= ndim || !PyArray_ISCARRAY(out) || PyArray_TYPE(out) != NPY_CDOUBLE ||
        PyArray_NDIM(out) != 3 || PyArray_DIM(out, 0) != 2 ||
        PyArray_DIM(out, 1) != size / shape[axis] || PyArray_DIM(out, 2) <= terms.is_complex()) {
        return PyErr_Format(PyExc_ValueError, "out has no room for the sums along this axis");
    }
    auto* lower = static_cast<Expansion*>(PyArray_DATA(out));
    ColumnSums sums(*terms.kernels, shape[axis],
                    PyArray_MultiplyList(shape + axis + 1, ndim - axis - 1), PyArray_DIM(out, 2),
                    lower, lower + PyArray_SIZE(out) / 2);
    const auto add = [&](Run x, const Run* y, npy_intp count) {
        sums.add(x, y, count, terms.conjugate);
    };
    return terms.for_each_run(NPY_CORDER, add) ? Py_NewRef(Py_None) : nullptr;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

template <class Item>
Item* item(char** data, const npy_intp* steps, int operand, npy_intp index) {
    return reinterpret_cast<Item*>(data[operand] + index * steps[operand]);
}

void add_loop(char** data, const npy_intp* count, const npy_intp* steps, void*) {
    const DefaultEnvironment environment;
    const npy_intp run =
        std::count(steps, steps + 3, npy_intp{sizeof(Expansion)}) == 3 ? *count : 1;
    for (npy_intp i = 0; i < *count; i += run) {
        const auto at = [&](int operand) { return item<Expansion>(data, steps, operand, i); };
        supported_kernels()[0].add_below(at(0), at(1), at(2), run);
    }
}

void round_loop(char** data, const npy_intp* count, const npy_intp* steps, void*) {
    const DefaultEnvironment environment;
    for (npy_intp i = 0; i < *count; ++i) {
        const auto at = [&](int operand) { return *item<Expansion>(data, steps, operand, i); };
        *item<double>(data, steps, 2, i) = round_between(at(0), at(1));
    }
}

// A ufunc of two expansions, which NumPy holds as complex numbers.
template <auto loop, char result>
int add_ufunc(PyObject* module, const char* name) {
    static PyUFuncGenericFunction loops[] = {loop};
    static void* no_data[] = {nullptr};
    static char types[] = {NPY_CDOUBLE, NPY_CDOUBLE, result};
    PyObject* ufunc = PyUFunc_FromFuncAndData(loops, no_data, types, 1, 2, 1,
                                              PyUFunc_ReorderableNone, name, nullptr, 0);
    const int outcome = PyModule_AddObjectRef(module, name, ufunc);
    Py_XDECREF(ufunc);
    return outcome;
}

PyObject* kernel_names(PyObject*, PyObject*) {
    const std::vector<Kernels>& kernels = supported_kernels();
    PyObject* names = PyTuple_New(kernels.size());
    for (std::size_t i = 0; names && i < kernels.size(); ++i) {
        PyObject* name = PyUnicode_FromString(kernels[i].name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

int fill_module(PyObject* module) {
    const bool failed = PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0 ||
                        add_ufunc<add_loop, NPY_CDOUBLE>(module, "add_below") < 0 ||
                        add_ufunc<round_loop, NPY_DOUBLE>(module, "round_between") < 0;
    return -failed;
}

PyMethodDef functions[] = {
    {"accumulate", accumulate, METH_VARARGS, nullptr},
    {"bound", bound, METH_VARARGS, nullptr},
    {"rounded", rounded, METH_O, nullptr},
    {"kernel_names", kernel_names, METH_NOARGS, nullptr},
    {},
};
PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(fill_module)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "mpicoll._core.exact",
                          "Sums without rounding.",
                          0,
                          functions,
                          slots,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace mpicoll::exact

PyMODINIT_FUNC PyInit_exact() { return PyModuleDef_Init(&mpicoll::exact::definition); }

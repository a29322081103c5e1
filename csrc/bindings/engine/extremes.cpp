// The two local halves of argmax and argmin. NumPy's own routine picks among a rank's elements, and
// then among the ranks' candidates.
#include <cstring>
#include <vector>

#include "base/cpu.h"
#include "bindings/engine/module.h"

namespace mpicoll {
namespace {

constexpr std::size_t release_gil_from = 64 << 10;

PyArray_ArgFunc* picker(PyArray_Descr* dtype, bool largest) {
    const PyArray_ArrFuncs& functions = *PyDataType_GetArrFuncs(dtype);
    PyArray_ArgFunc* pick = largest ? functions.argmax : functions.argmin;
    if (!pick) throw nb::type_error("this dtype has no order");
    return pick;
}

// The flat index of the best element, or -1 if there is none, and then that in native byte order.
nb::bytes candidate(bool largest, nb::handle x) {
    nb::object held = nb::borrow(x);
    if (!PyArray_ISCARRAY_RO(as_array(x)))
        held = checked(PyArray_CheckFromAny(x.ptr(), nullptr, 0, 0,
                                            NPY_ARRAY_CARRAY_RO | NPY_ARRAY_NOTSWAPPED, nullptr));
    PyArrayObject* array = as_array(held);
    const std::size_t itemsize = PyArray_ITEMSIZE(array);
    char found[sizeof(Index) + sizeof(npy_clongdouble)] = {};
    if (itemsize > sizeof(npy_clongdouble)) throw nb::type_error("this dtype has no order");
    Index index = -1;
    if (const Index count = PyArray_SIZE(array)) {
        PyArray_ArgFunc* pick = picker(PyArray_DESCR(array), largest);
        const WithoutGil released(count * itemsize >= release_gil_from);
        pick(PyArray_DATA(array), count, &index, array);
        std::memcpy(found + sizeof index, PyArray_BYTES(array) + index * itemsize, itemsize);
    }
    std::memcpy(found, &index, sizeof index);
    return nb::bytes(found, sizeof index + itemsize);
}

// (value, rank, index) from the ranks' candidates end to end, or else what `none()` gives.
nb::object winner(bool largest, nb::handle dtype, bool python, nb::handle none, nb::handle all) {
    if (!PyMemoryView_Check(all.ptr())) throw nb::type_error("expected a memoryview");
    const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(all.ptr());
    const std::size_t itemsize = PyDataType_ELSIZE(as_dtype(dtype)),
                      step = sizeof(Index) + itemsize;
    const auto index_of = [&](std::size_t rank) {
        Index index;
        std::memcpy(&index, static_cast<const char*>(buffer.buf) + rank * step, sizeof index);
        return index;
    };
    std::vector<npy_clongdouble> aligned(buffer.len / step);
    char* values = reinterpret_cast<char*>(aligned.data());
    Index count = 0, best = 0;
    for (std::size_t rank = 0; rank < aligned.size(); ++rank)
        if (index_of(rank) >= 0)
            std::memcpy(values + count++ * itemsize,
                        static_cast<const char*>(buffer.buf) + rank * step + sizeof(Index),
                        itemsize);
    if (!count) return none();
    picker(as_dtype(dtype), largest)(values, count, &best, nullptr);
    nb::object value = checked(PyArray_Scalar(values + best * itemsize, as_dtype(dtype), nullptr));
    std::size_t rank = 0;
    while (index_of(rank) < 0 || best--) ++rank;
    return nb::make_tuple(python ? value.attr("item")() : value, rank, index_of(rank));
}

}  // namespace

void bind_extremes(nb::module_& module) {
    module.def("candidate", candidate);
    module.def("winner", winner);
    module.def("address", [](nb::handle array) {
        return reinterpret_cast<std::uintptr_t>(PyArray_DATA(as_array(array)));
    });
}

}  // namespace mpicoll

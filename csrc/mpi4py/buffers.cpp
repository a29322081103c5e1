#include "mpi4py/buffers.h"

#include <unordered_map>

#include "mpi4py/entry.h"

namespace mpicoll::mpi4py {
namespace {

// mpi4py is left to say what is wrong.
Ref or_unreadable(PyObject* made) {
    if (made) return Ref(made);
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw Raised{};
    PyErr_Clear();
    throw Unreadable{};
}

bool is_sequence(PyObject* object) { return PyList_Check(object) || PyTuple_Check(object); }

bool is_datatype(PyObject* object) {
    return PyUnicode_Check(object) || PyObject_TypeCheck(object, library.datatype);
}

Type describe(PyObject* datatype, bool& lasts) {
    const Ref told = or_unreadable(PyObject_CallOneArg(library.describe_type, datatype));
    Type type;
    unsigned long long element, handle;
    int predefined, constant;
    if (!PyArg_ParseTuple(told, "nnKpOIKp", &type.size, &type.extent, &element, &predefined,
                          &type.dtype, &type.ops, &handle, &constant))
        throw Raised{};
    type.element = element, type.handle = handle, type.predefined = predefined, lasts = constant;
    return type;
}

Type type_of(PyObject* datatype) {
    static std::unordered_map<PyObject*, Type> constants;
    if (const auto found = constants.find(datatype); found != constants.end()) return found->second;
    bool lasts;
    const Type type = describe(datatype, lasts);
    if (lasts) constants[Py_NewRef(datatype)] = type;
    return type;
}

// The datatype that mpi4py takes a buffer to have, and its length in bytes.
std::pair<Type, Index> examine(PyObject* memory, PyObject* datatype) {
    PyObject* const given[] = {memory, datatype};
    const Ref told = or_unreadable(PyObject_Vectorcall(library.examine, given, 2, nullptr));
    return {type_of(PyTuple_GET_ITEM(static_cast<PyObject*>(told), 0)),
            read_index(PyTuple_GET_ITEM(static_cast<PyObject*>(told), 1))};
}

// Python looks once at each pair of an array's dtype and that of the datatype which is named for
// it.
void compare_types(int held, PyObject* named, PyObject* datatype) {
    static bool seen[NPY_NTYPES_LEGACY][NPY_OBJECT];
    if (!std::exchange(seen[held][reinterpret_cast<PyArray_Descr*>(named)->type_num], true))
        call(library.compare_types, dtype_of(held), datatype);
}

void split_pair(PyObject* pair, PyObject*& first, PyObject*& second) {
    if (PySequence_Fast_GET_SIZE(pair) != 2) throw Unreadable{};
    first = PySequence_Fast_GET_ITEM(pair, 0), second = PySequence_Fast_GET_ITEM(pair, 1);
}

struct Parts {
    // A list is a pair of a count and a displacement, unless it can be `counts`.
    Parts(PyObject* const* items, Py_ssize_t length, bool counts) : memory(items[0]) {
        if (length == 2 && is_datatype(items[1])) datatype = items[1];
        else if (length > 1) count = items[1];
        if (length > 2) datatype = items[length - 1];
        if (length == 4) displacement = items[2];
        else if (PyTuple_Check(count) || (!counts && PyList_Check(count)))
            split_pair(count, count, displacement);
    }

    PyObject *memory, *count = Py_None, *displacement = Py_None, *datatype = Py_None;
};

Index entries(Index bytes, const Type& type) {
    if (bytes && (type.extent <= 0 || bytes % type.extent)) throw Unreadable{};
    return bytes ? bytes / type.extent : 0;
}

bool is_number(PyObject* object) {
    if (PyArray_Check(object)) return !PyArray_NDIM(reinterpret_cast<PyArrayObject*>(object));
    return PyIndex_Check(object);
}

}  // namespace

Index read_index(PyObject* object) {
    const Index value = PyLong_AsLong(object);
    if (value == -1 && PyErr_Occurred()) or_unreadable(nullptr);
    return value;
}

std::vector<Index> read_indices(PyObject* sequence, int length) {
    if (PyArray_CheckExact(sequence)) {
        auto* array = reinterpret_cast<PyArrayObject*>(sequence);
        const bool flat = PyArray_ISCARRAY_RO(array) && PyArray_SIZE(array) == length;
        if (const auto* at = static_cast<long*>(PyArray_DATA(array));
            flat && PyArray_TYPE(array) == NPY_LONG)
            return {at, at + length};
        if (const auto* at = static_cast<int*>(PyArray_DATA(array));
            flat && PyArray_TYPE(array) == NPY_INT)
            return {at, at + length};
    }
    const Ref items = or_unreadable(PySequence_Tuple(sequence));
    if (PyTuple_Size(items) != length) throw Unreadable{};
    std::vector<Index> values(length);
    for (int i = 0; i < length; ++i) {
        PyObject* item = PyTuple_GetItem(items, i);
        values[i] =
            PyIndex_Check(item) ? read_index(item) : read_index(or_unreadable(PyNumber_Long(item)));
    }
    return values;
}

void Buffer::read(PyObject* specification, Form form, int blocks) {
    if (form == typed) return read_typed(specification, blocks);
    const bool listed = is_sequence(specification);
    PyObject* const* items = listed ? PySequence_Fast_ITEMS(specification) : &specification;
    const Py_ssize_t length = listed ? PySequence_Fast_GET_SIZE(specification) : 1;
    if (listed ? length < 2 || length > 4 : specification == Py_None) throw Unreadable{};
    form == regular ? read_regular(items, length, blocks) : read_vector(items, length, blocks);
}

// Gives the length in bytes.
Index Buffer::read_memory(PyObject* given, PyObject* datatype) {
    memory = given;
    if (!PyArray_Check(memory)) {
        const auto [found, length] = examine(memory, datatype);
        return type = found, writable = true, length;  // If it is not, mpi4py says so.
    }
    auto* found = reinterpret_cast<PyArrayObject*>(memory);
    if (!PyArray_ISONESEGMENT(found)) throw Unreadable{};
    const int number = PyArray_TYPE(found);
    if (datatype != Py_None) {
        type = type_of(datatype);
        if (PyTypeNum_ISNUMBER(number) && type.dtype) compare_types(number, type.dtype, datatype);
    } else if (number < NPY_OBJECT && PyArray_ISNOTSWAPPED(found) && PyArray_ISALIGNED(found)) {
        static Type implied[NPY_OBJECT];
        if (!implied[number].size) implied[number] = examine(memory, Py_None).first;
        type = implied[number];
    } else {
        type = examine(memory, Py_None).first;
    }
    writable = PyArray_ISWRITEABLE(found);
    return PyArray_NBYTES(found);
}

void Buffer::place(Index displacement, Index elements, Index capacity) {
    Index end;
    if (__builtin_mul_overflow(elements, type.size, &bytes)) throw Unreadable{};
    if (!type.predefined || type.size != type.extent || displacement < 0 ||
        __builtin_mul_overflow(displacement + elements, type.size, &end))
        return;
    if (end > capacity) excess = capacity ? end - capacity : 0;  // MPI.BOTTOM has no end.
    else if (PyArray_Check(memory))
        data = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(memory)) + displacement * type.size;
}

void Buffer::read_regular(PyObject* const* items, Py_ssize_t length, int blocks) {
    const Parts parts(items, length, false);
    const Index capacity = read_memory(parts.memory, parts.datatype);
    skipped = parts.displacement == Py_None ? 0 : read_index(parts.displacement);
    if (skipped < 0 || (skipped && (type.extent <= 0 || skipped > capacity / type.extent)))
        throw Unreadable{};
    if (parts.count != Py_None) {
        count = read_index(parts.count);
        if (count < 0 || count > PY_SSIZE_T_MAX / (blocks + 1)) throw Unreadable{};
    } else {
        count = entries(capacity - skipped * type.extent, type);
        if (blocks > 1 && count % blocks) throw Unreadable{};
        if (blocks > 1) count /= blocks;
    }
    place(skipped, count * blocks, capacity);
}

void Buffer::read_vector(PyObject* const* items, Py_ssize_t length, int blocks) {
    const Parts parts(items, length, true);
    const Index capacity = read_memory(parts.memory, parts.datatype);
    if (parts.count == Py_None) {
        const Index all = entries(capacity, type);
        for (int i = 0; i < blocks; ++i) counts.push_back(all / blocks + (i < all % blocks));
    } else if (is_number(parts.count)) {
        counts.assign(blocks, read_index(parts.count));
    } else {
        counts = read_indices(parts.count, blocks);
    }
    std::vector<Index> starts;
    if (parts.displacement != Py_None && is_number(parts.displacement)) {
        const Index stride = read_index(parts.displacement);
        for (int i = 0; i < blocks; ++i) starts.push_back(i * stride);
    } else if (parts.displacement != Py_None) {
        starts = read_indices(parts.displacement, blocks);
    }
    Index first = 0, total = 0;
    bool packed = true;
    for (int i = 0; i < blocks; total += counts[i++]) {
        if (counts[i] < 0 || counts[i] > PY_SSIZE_T_MAX - total) throw Unreadable{};
        if (starts.empty() || !counts[i]) continue;
        if (!total) first = starts[i];
        packed &= starts[i] == first + total;
    }
    place(packed ? first : -1, total, capacity);
}

void Buffer::read_typed(PyObject* specification, int blocks) {
    const Ref items = or_unreadable(PySequence_Tuple(specification));
    const Py_ssize_t length = PyTuple_Size(items);
    if (length < 2 || length > 4) throw Unreadable{};
    Ref given = borrow(length == 2 ? Py_None : PyTuple_GetItem(items, 1));
    if (length == 3) given = or_unreadable(PySequence_GetItem(given, 0));
    counts = given == Py_None ? std::vector<Index>(blocks, 1) : read_indices(given, blocks);
    const Ref datatypes = or_unreadable(PySequence_Tuple(PyTuple_GetItem(items, length - 1)));
    if (PyTuple_Size(datatypes) != blocks) throw Unreadable{};
    for (int i = 0; i < blocks; ++i) {
        // MPI does not look at the datatype of an empty block.
        types.push_back(counts[i] ? type_of(PyTuple_GetItem(datatypes, i)) : Type{});
        bytes += block(i).bytes;
    }
}

}  // namespace mpicoll::mpi4py

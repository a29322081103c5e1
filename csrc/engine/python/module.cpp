// The module mpicoll._core.engine, and its plain functions. engine.pyi describes them.
#define MPICOLL_IMPORTS_NUMPY
#include <sched.h>

#include <cstring>

#include "engine/python/lane.h"

namespace mpicoll {

PyTypeObject *node_type, *lane_type, *route_type;

namespace {

constexpr std::size_t release_gil_from = 64 << 10;
PyObject* op_names[op_count + 1];

PyObject* kernel(PyObject*, PyObject* args) {
    PyObject* name;
    PyArray_Descr* dtype;
    parse(args, "UO!", &name, &PyArrayDescr_Type, &dtype);
    const int op = op_of(name);
    if (op < 0 || op == op_count || dtype->type_num >= NPY_OBJECT) Py_RETURN_NONE;
    const int found = find_kernel(static_cast<Op>(op), dtype->kind, PyDataType_ELSIZE(dtype));
    return found < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(found);
}

void fold_spans(long kernel, char* out, const std::vector<Span>& spans) {
    std::vector<const char*> sources;
    for (const Span& span : spans) {
        if (span.bytes != spans[0].bytes) raise(PyExc_ValueError, "the ranks' sizes differ");
        sources.push_back(span.data);
    }
    const Reducer reducer = reducer_of(kernel);
    WithoutGil released(spans[0].bytes >= release_gil_from);
    reducer(out, sources.data(), static_cast<int>(sources.size()), spans[0].bytes);
}

PyObject* fold(PyObject*, PyObject* args) {
    long kernel;
    PyObject *out, *sources;
    parse(args, "lOO", &kernel, &out, &sources);
    std::vector<Span> spans;
    for_each(sources, [&](PyObject* source) { spans.push_back(span_of(source)); });
    if (spans.empty()) raise(PyExc_ValueError, "nothing to fold");
    fold_spans(kernel, output_of(out, spans[0].bytes), spans);
    Py_RETURN_NONE;
}

PyObject* fold_bytes(PyObject*, PyObject* args) {
    long kernel;
    PyObject* bodies;
    parse(args, "lO", &kernel, &bodies);
    std::vector<Span> spans;
    for_each(bodies, [&](PyObject* body) {
        if (!PyBytes_Check(body)) raise(PyExc_TypeError, "expected bytes");
        spans.push_back({PyBytes_AS_STRING(body), static_cast<std::size_t>(Py_SIZE(body))});
    });
    if (spans.empty()) raise(PyExc_ValueError, "nothing to fold");
    Owned result = owned(PyBytes_FromStringAndSize(nullptr, spans[0].bytes));
    fold_spans(kernel, PyBytes_AS_STRING(result.get()), spans);
    return result.release();
}

template <bool unpacking>
PyObject* repack(PyObject*, PyObject* args) {
    PyObject *parts, *buffer;
    parse(args, "OO", &parts, &buffer);
    const Views views = views_of(parts);
    Stream stream(views);
    char* flat = output_of(buffer, stream.bytes());
    {
        WithoutGil released(stream.bytes() >= release_gil_from);
        if (unpacking) stream.write(flat, stream.bytes(), Stores::cached);
        else stream.read(flat, stream.bytes());
    }
    Py_RETURN_NONE;
}

PyObject* segment_bytes(PyObject*, PyObject* args) {
    Node::Shape shape{};
    parse(args, "in", &shape.size, &shape.ring);
    return PyLong_FromSize_t(shape.segment_bytes());
}

PyObject* set_arena(PyObject*, PyObject* args) {
    int fd;
    unsigned long long base, bytes;
    parse(args, "iKK", &fd, &base, &bytes);
    if (!declare_arena(fd, base, bytes)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

PyObject* address(PyObject*, PyObject* array) {
    return PyLong_FromVoidPtr(PyArray_DATA(array_of(array)));
}

PyObject* are_plain(PyObject*, PyObject* args) {
    PyObject *x_object, *out;
    parse(args, "OO", &x_object, &out);
    Plain x;
    Result result;
    if (!x.read(x_object) || !result.adopt(out, x)) Py_RETURN_FALSE;
    return PyBool_FromLong(
        !given(out) || (result.rows == x.rows && (result.data == x.data || !result.overlaps(x))));
}

PyObject* give_way(PyObject*, PyObject*) {
    {
        WithoutGil released;
        sched_yield();
    }
    Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"kernel", entry<kernel>, METH_VARARGS, nullptr},
    {"fold", entry<fold>, METH_VARARGS, nullptr},
    {"fold_bytes", entry<fold_bytes>, METH_VARARGS, nullptr},
    {"pack", entry<repack<false>>, METH_VARARGS, nullptr},
    {"unpack", entry<repack<true>>, METH_VARARGS, nullptr},
    {"segment_bytes", entry<segment_bytes>, METH_VARARGS, nullptr},
    {"set_arena", entry<set_arena>, METH_VARARGS, nullptr},
    {"address", entry<address>, METH_O, nullptr},
    {"are_plain", entry<are_plain>, METH_VARARGS, nullptr},
    {"read_letter", entry<read_letter>, METH_O, nullptr},
    {"give_way", give_way, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "mpicoll._core.engine", nullptr, -1, functions, {}, {}, {}, {}};

PyTypeObject* add_type(PyObject* module, PyType_Spec& spec) {
    auto* type = reinterpret_cast<PyTypeObject*>(owned(PyType_FromSpec(&spec)).release());
    if (PyModule_AddType(module, type)) throw Raised{};
    return type;
}

PyObject* make_module() {
    const char* names[] = {"sum", "prod", "min", "max", "and", "or", "xor", "mean"};
    for (int i = 0; i <= op_count; ++i)
        op_names[i] = owned(PyUnicode_InternFromString(names[i])).release();
    Owned module = owned(PyModule_Create(&definition));
    node_type = add_type(module.get(), node_spec);
    lane_type = add_type(module.get(), lane_spec);
    route_type = add_type(module.get(), route_spec);
    add_type(module.get(), shortcut_spec);
    return module.release();
}

}  // namespace

PyArrayObject* array_of(PyObject* object) {
    if (!PyArray_Check(object)) raise(PyExc_TypeError, "expected a NumPy array");
    return reinterpret_cast<PyArrayObject*>(object);
}

Views views_of(PyObject* arrays) {
    Views views;
    for_each(arrays, [&](PyObject* item) {
        PyArrayObject* array = array_of(item);
        if (!PyArray_NBYTES(array)) return;
        views.emplace_back(PyArray_BYTES(array), PyArray_NDIM(array), PyArray_DIMS(array),
                           PyArray_STRIDES(array), PyArray_ITEMSIZE(array));
    });
    return views;
}

Span span_of(PyObject* object) {
    PyArrayObject* array = array_of(object);
    if (!PyArray_IS_C_CONTIGUOUS(array)) raise(PyExc_ValueError, "expected a contiguous array");
    return {PyArray_BYTES(array), static_cast<std::size_t>(PyArray_NBYTES(array))};
}

char* output_of(PyObject* object, std::size_t bytes) {
    const Span span = span_of(object);
    if (span.bytes != bytes) raise(PyExc_ValueError, "the output has the wrong size");
    return const_cast<char*>(span.data);
}

Reducer reducer_of(long kernel) {
    if (!is_kernel(kernel)) raise(PyExc_ValueError, "no such kernel");
    return Reducer(static_cast<int>(kernel));
}

int op_of(PyObject* name) {
    for (int i = 0; i <= op_count; ++i)
        if (name == op_names[i]) return i;
    for (int i = 0; i <= op_count && PyUnicode_Check(name); ++i)
        if (PyUnicode_Compare(name, op_names[i]) == 0) return i;
    return -1;
}

}  // namespace mpicoll

PyMODINIT_FUNC PyInit_engine() {
    import_array();
    return mpicoll::guarded(mpicoll::make_module);
}

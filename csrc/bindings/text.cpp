// mpicoll._core.text: the Python face of the text parser. text.pyi describes it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <new>
#include <type_traits>

#include "text/parser.h"

namespace mpicoll::text {
namespace {

using Count = unsigned long long;

struct ParserObject {
    PyObject_HEAD
    Parser parser;
};
static_assert(std::is_trivially_destructible_v<Parser>, "the type has no tp_dealloc");

Parser& parser_of(PyObject* self) { return reinterpret_cast<ParserObject*>(self)->parser; }

PyObject* parser_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
    static const char* names[] = {"dialect", "range", "share", "line", "columns", nullptr};
    int decimal_comma, comma_separates, comma_table, tab_table, doubt, integer;
    double overflow;
    Count most_negative, most_positive, first, take, period, line, columns;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "(ppppp)(pdKK)(KKK)KK", const_cast<char**>(names), &decimal_comma,
            &comma_separates, &comma_table, &tab_table, &doubt, &integer, &overflow, &most_negative,
            &most_positive, &first, &take, &period, &line, &columns)) {
        return nullptr;
    }
    if (take == 0 || take > period || first > period - take) {
        return PyErr_Format(PyExc_ValueError, "the share must lie within its period");
    }
    PyObject* self = type->tp_alloc(type, 0);
    if (!self) return nullptr;
    const Dialect dialect{decimal_comma != 0, comma_separates != 0, comma_table != 0,
                          tab_table != 0, doubt != 0};
    new (&parser_of(self)) Parser(dialect, {integer != 0, overflow, most_negative, most_positive},
                                  {first, take, period}, line, columns);
    return self;
}

PyObject* parse_buffers(Parser& parser, const Py_buffer& text, bool final, Count until,
                        const Py_buffer& out) {
    const Count room = out.len / sizeof(std::uint64_t);
    if (parser.fault().kind || until < parser.count() ||
        parser.owned(until) - parser.owned(parser.count()) > room) {
        return PyErr_Format(PyExc_ValueError,
                            "the parser has failed or passed there, or out is short");
    }
    const std::uint64_t stored_before = parser.owned(parser.count());
    std::size_t used;
    Py_BEGIN_ALLOW_THREADS used =
        parser.parse({static_cast<const char*>(text.buf), static_cast<std::size_t>(text.len)},
                     final, until, static_cast<char*>(out.buf));
    Py_END_ALLOW_THREADS const Count stored = parser.owned(parser.count()) - stored_before;
    const Fault& fault = parser.fault();
    if (!fault.kind) return Py_BuildValue("KKO", Count{used}, stored, Py_None);
    return Py_BuildValue("KK(sKKy#)", Count{used}, stored, fault.kind, Count{fault.line},
                         Count{fault.sound}, fault.text.empty() ? "" : fault.text.data(),
                         static_cast<Py_ssize_t>(fault.text.size()));
}

PyObject* parser_parse(PyObject* self, PyObject* args) {
    Py_buffer text, out;
    int final;
    Count until;
    if (!PyArg_ParseTuple(args, "y*pKw*", &text, &final, &until, &out)) return nullptr;
    PyObject* result = parse_buffers(parser_of(self), text, final, until, out);
    PyBuffer_Release(&text);
    PyBuffer_Release(&out);
    return result;
}

PyObject* parser_count(PyObject* self, void*) {
    return PyLong_FromUnsignedLongLong(parser_of(self).count());
}

PyObject* parser_last_line(PyObject* self, void*) {
    return PyLong_FromUnsignedLongLong(parser_of(self).last_line());
}

bool is_number(std::string_view token) {
    double ignored;
    return read_real(token, false, ignored) != Verdict::kNotANumber;
}

template <bool (*Test)(std::string_view)>
PyObject* test_string(PyObject*, PyObject* string) {
    Py_ssize_t size;
    const char* data = PyUnicode_AsUTF8AndSize(string, &size);
    return data ? PyBool_FromLong(Test({data, static_cast<std::size_t>(size)})) : nullptr;
}

PyMethodDef parser_methods[] = {{"parse", parser_parse, METH_VARARGS, nullptr}, {}};
PyGetSetDef parser_attributes[] = {
    {"count", parser_count, nullptr, nullptr, nullptr},
    {"last_line", parser_last_line, nullptr, nullptr, nullptr},
    {},
};
PyType_Slot parser_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(parser_new)},
    {Py_tp_methods, parser_methods},
    {Py_tp_getset, parser_attributes},
    {},
};
PyType_Spec parser_spec = {"mpicoll._core.text.Parser", sizeof(ParserObject), 0, Py_TPFLAGS_DEFAULT,
                           parser_slots};

int fill_module(PyObject* module) {
    PyObject* type = PyType_FromSpec(&parser_spec);
    const int status = PyModule_AddObjectRef(module, "Parser", type);
    Py_XDECREF(type);
    return status;
}

PyMethodDef functions[] = {
    {"is_number", test_string<is_number>, METH_O, nullptr},
    {"could_be_one_number", test_string<could_be_one_number>, METH_O, nullptr},
    {},
};
PyModuleDef_Slot module_slots[] = {{Py_mod_exec, reinterpret_cast<void*>(fill_module)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "mpicoll._core.text",
                          "Reads numbers from text.",
                          0,
                          functions,
                          module_slots,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace mpicoll::text

PyMODINIT_FUNC PyInit_text() { return PyModuleDef_Init(&mpicoll::text::definition); }

// Python has no hook for an exit status: sys.excepthook skips SystemExit, and atexit handlers are
// told nothing. But the interpreter learns the status by reading the exception's `code`, and it is
// the only reader that has no Python frame. So `code` becomes a descriptor that notices that read.
#include "process/exit_hook.h"

namespace mpicoll {
namespace {

PyObject* exit_hook = nullptr;
PyObject* plain_code = nullptr;  // the descriptor that ours stands in front of

PyObject* get_code(PyObject* exception, void*) {
    if (PyEval_GetFrame() == nullptr) {
        PyObject* result = PyObject_CallOneArg(exit_hook, exception);
        if (result == nullptr) PyErr_WriteUnraisable(exit_hook);
        Py_XDECREF(result);
    }
    return Py_TYPE(plain_code)->tp_descr_get(plain_code, exception, PyExc_SystemExit);
}

int set_code(PyObject* exception, PyObject* value, void*) {
    return Py_TYPE(plain_code)->tp_descr_set(plain_code, exception, value);
}

PyGetSetDef watched_code = {"code", get_code, set_code, "exception code", nullptr};

#if PY_VERSION_HEX < 0x030C0000

// In Python 3.11 sys.exit() makes no exception object unless a handler needs one, which leaves no
// `code` to read. The function is changed in place so that `from sys import exit` is covered too.
PyMethodDef eager_exit;
_PyCFunctionFast lazy_exit = nullptr;

PyObject* exit_eagerly(PyObject* module, PyObject* const* args, Py_ssize_t count) {
    lazy_exit(module, args, count);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return nullptr;
}

void make_exit_eager() {
    PyObject* exit = PySys_GetObject("exit");
    if (!exit || !PyCFunction_Check(exit) || PyCFunction_GET_FLAGS(exit) != METH_FASTCALL) return;
    PyMethodDef*& method = reinterpret_cast<PyCFunctionObject*>(exit)->m_ml;
    using Any = void (*)();
    lazy_exit = reinterpret_cast<_PyCFunctionFast>(reinterpret_cast<Any>(method->ml_meth));
    eager_exit = *method;
    eager_exit.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<Any>(exit_eagerly));
    method = &eager_exit;
}

PyObject* attributes_of(PyTypeObject* type) { return Py_NewRef(type->tp_dict); }

#else

void make_exit_eager() {}

PyObject* attributes_of(PyTypeObject* type) { return PyType_GetDict(type); }

#endif

}  // namespace

bool set_exit_hook(PyObject* hook) {
    Py_XSETREF(exit_hook, Py_NewRef(hook));
    if (plain_code != nullptr) return true;

    plain_code = PyObject_GetAttrString(PyExc_SystemExit, "code");
    if (plain_code == nullptr) return false;
    auto* type = reinterpret_cast<PyTypeObject*>(PyExc_SystemExit);
    PyObject* descriptor = PyDescr_NewGetSet(type, &watched_code);
    if (descriptor == nullptr) return false;
    PyObject* attributes = attributes_of(type);
    bool replaced = PyDict_SetItemString(attributes, "code", descriptor) == 0;
    Py_DECREF(attributes);
    Py_DECREF(descriptor);
    PyType_Modified(type);
    make_exit_eager();
    return replaced;
}

}  // namespace mpicoll

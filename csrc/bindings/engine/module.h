// The parts of the module mpicoll._core.engine, which engine.pyi describes.
#pragma once

#include "bindings/python.h"

namespace mpicoll {

inline PyTypeObject* add_type(nb::module_& module, PyType_Spec& spec) {
    auto* type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
    if (PyModule_AddType(module.ptr(), type)) nb::raise_python_error();
    return type;
}

void bind_dtypes(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_methods(nb::module_& module);
void bind_handles(nb::module_& module);
void bind_extremes(nb::module_& module);

}  // namespace mpicoll

// The parts of the module mpicoll._core.engine, which engine.pyi describes.
#pragma once

#include "bindings/python.h"

namespace mpicoll {

inline PyTypeObject* add_type(nb::module_& module, PyType_Spec& spec) {
    auto* type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
    if (PyModule_AddType(module.ptr(), type)) nb::raise_python_error();
    return type;
}

// A wait of this thread that only the end of one of `calls` calls can end. It lasts while the
// thread lets Python look at them. `calls` is 0 in any other wait, and outside of one.
struct Blocked {
    std::uint64_t serial;
    std::size_t calls;
};
extern thread_local Blocked blocked;

// Gives each wait its `Blocked`.
class Blocking {
  public:
    Blocking(double limit, std::size_t calls) : own_{++serials_, limit > 1e9 ? calls : 0} {}
    template <class Look>
    void look(Look look) const {
        struct Restore {
            ~Restore() { blocked = outer; }
            Blocked outer;
        } const restore{std::exchange(blocked, own_)};
        look();
    }

  private:
    static inline std::uint64_t serials_ = 0;
    const Blocked own_;
};

void bind_enums(nb::module_& module);
void bind_dtypes(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_methods(nb::module_& module);
void bind_handles(nb::module_& module);
void bind_extremes(nb::module_& module);
void bind_packets(nb::module_& module);

}  // namespace mpicoll

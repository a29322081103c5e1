#define MPICOLL_IMPORTS_NUMPY
#include "bindings/engine/module.h"

#include "bindings/engine/call.h"
#include "bindings/engine/gil.h"

NB_MODULE(engine, module) {
    using namespace mpicoll;
    import_numpy();
    nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
        try {
            std::rethrow_exception(thrown);
        } catch (const Fault& fault) {
            set_error(fault);
        }
    });
    bind_enums(module);
    bind_dtypes(module);
    bind_plans(module);
    bind_traces(module);
    bind_runtime(module);
    bind_methods(module);
    bind_handles(module);
    bind_extremes(module);
    bind_packets(module);
    bind_gil(module);
}

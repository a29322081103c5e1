#include "copy/copy.h"

#include "copy/execute.h"
#include "copy/kernels.h"

namespace mpicoll {

void copy_long_bytes(char* dst, const char* src, std::size_t bytes) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) return copy::kernels().run(dst, src, bytes);
#endif
    std::memcpy(dst, src, bytes);
}

void copy_run(char* dst, const char* src, std::size_t bytes, Stores stores) {
    const auto length = static_cast<copy::Index>(bytes);
    if (stores == Stores::streaming && length >= copy::kLongStreamedItem) {
        copy::kernels().stream(dst, src, length, nullptr);
    } else if (bytes) {
        copy_bytes(dst, src, bytes);
    }
    copy::order_stores(stores);
}

void copy_box(const CopyBox& box, Stores stores) {
    copy::execute(box, stores);
    copy::order_stores(stores);
}

Stores stores_for(std::size_t bytes) {
    return bytes >= copy::kStreamFrom ? Stores::streaming : Stores::cached;
}

}  // namespace mpicoll

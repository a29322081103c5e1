#include "copy/copy.h"

#include <cstring>

namespace mpicoll {

void copy_run(char* dst, const char* src, std::size_t bytes, Stores) {
    std::memcpy(dst, src, bytes);
}

void copy_box(const CopyBox& box, Stores stores) {
    if (box.ndim == 0) return copy_run(box.dst, box.src, box.itemsize, stores);
    CopyBox row{box.dst,       box.src,      box.dst_strides + 1, box.src_strides + 1,
                box.shape + 1, box.ndim - 1, box.itemsize};
    for (std::ptrdiff_t i = 0; i < box.shape[0]; ++i) {
        copy_box(row, stores);
        row.dst += box.dst_strides[0];
        row.src += box.src_strides[0];
    }
}

Stores stores_for(std::size_t) { return Stores::cached; }

}  // namespace mpicoll

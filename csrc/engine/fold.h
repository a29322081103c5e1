// Element-wise reductions of contiguous memory.
#pragma once

#include <cstddef>

#include "copy/copy.h"

namespace mpicoll {

enum class Op { sum, prod, min, max, bit_and, bit_or, bit_xor };
inline constexpr int op_count = 7;

// Names the kernel for an op and a NumPy kind ('b', 'i', 'u', 'f', 'c'), or is -1 if none exists.
int find_kernel(Op op, char kind, std::size_t itemsize);
bool is_kernel(long kernel);

class Reducer {
  public:
    Reducer() = default;
    // A divisor other than 1 turns a floating sum into a mean.
    explicit Reducer(int kernel, int divisor = 1);

    // Folds the sources from left to right. `out` may be one of them. Nothing need be aligned.
    // Streaming stores are left for the caller to order.
    void operator()(char* out, const char* const* sources, int count, std::size_t bytes,
                    Stores stores = Stores::cached) const {
        const bool streaming = stores == Stores::streaming && divisor_ == 1;
        if (count == 2) apply_(out, sources[0], sources[1], bytes, streaming);
        else fold_many(out, sources, count, bytes, streaming);
        if (divisor_ != 1) divide_(out, divisor_, bytes);
    }

  private:
    void fold_many(char* out, const char* const* sources, int count, std::size_t bytes,
                   bool streaming) const;

    void (*apply_)(char*, const char*, const char*, std::size_t, bool) = nullptr;
    void (*divide_)(char*, int, std::size_t) = nullptr;
    int divisor_ = 1;
};

}  // namespace mpicoll

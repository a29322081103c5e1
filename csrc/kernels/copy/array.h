// An array of any strides, described in memory that belongs to one call.
#pragma once

#include <cstddef>

#include "base/memory.h"
#include "kernels/copy/format.h"

namespace mpicoll {

inline constexpr int most_axes = 64;

// Separate runs of memory that stand for one array of bytes, which begins `skipped` bytes into
// them.
struct Chain {
    char* const* runs;
    const std::size_t* starts;  // Of each run among the bytes of all, and then their number.
    std::size_t count, skipped;
};

struct Array {
    std::size_t wire_size() const { return format ? format->wire : itemsize; }
    std::size_t wire_bytes() const { return count * wire_size(); }
    // Whether its memory is exactly the bytes that travel.
    bool flat() const { return !strides && !format; }
    // `axis` may count from the end.
    int axis(int axis) const { return axis < 0 ? axis + ndim : axis; }

    // Its strides, also if it is contiguous.
    void get_strides(Index* into) const;
    // The view of positions `start` to `stop` on an axis.
    Array sliced(int axis, Index start, Index stop, Bump& bump) const;

    char* data;
    const Index* shape;
    const Index* strides;  // Null if it is contiguous in C order.
    int ndim;
    std::size_t count, itemsize;
    const Format* format;  // Null if its elements travel as they are stored.
    const Chain* chain =
        nullptr;  // With one, it has strides and no data, and only cursors read it.
};

// Whether each index leads to the same element in both.
bool same_elements(const Array& a, const Array& b);

// The lowest address of an array that is not empty, and the one past its highest.
struct Bounds {
    explicit Bounds(const Array& array);
    const char *low, *high;
};

// Where that is hard to decide, the answer is yes.
bool may_overlap(const Array& a, const Array& b);

}  // namespace mpicoll

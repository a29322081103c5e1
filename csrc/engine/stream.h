// Strided arrays seen as one sequence of bytes, in C order, that can be cut anywhere.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "copy/copy.h"

namespace mpicoll {

inline constexpr int most_axes = 64;

// An array as contiguous runs of bytes, laid out along as few axes as possible.
struct View {
    View(char* data, int ndim, const std::ptrdiff_t* shape, const std::ptrdiff_t* strides,
         std::size_t itemsize);

    char* data;
    std::size_t bytes, run;
    std::vector<std::ptrdiff_t> shape, strides;
};

using Views = std::vector<View>;

// A position in contiguous memory or in a list of views, which must outlive it.
class Stream {
  public:
    Stream(const char* data, std::size_t bytes) : data_(const_cast<char*>(data)), bytes_(bytes) {}
    // `shift` moves every view, so that one list can serve many arrays of the same geometry.
    explicit Stream(const Views& views, std::ptrdiff_t shift = 0);

    std::size_t bytes() const { return bytes_; }
    bool strided() const { return view_ != nullptr; }

    // Gives the next bytes of contiguous memory, and moves on.
    char* take(std::size_t bytes) { return data_ + std::exchange(at_, at_ + bytes); }
    // Goes back to the start of contiguous memory.
    void rewind() { at_ = 0; }
    // Both move on by `bytes`.
    void read(char* into, std::size_t bytes, Stores stores = Stores::cached) {
        transfer(into, bytes, false, stores);
    }
    void write(const char* from, std::size_t bytes, Stores stores) {
        transfer(const_cast<char*>(from), bytes, true, stores);
    }

  private:
    void transfer(char* flat, std::size_t bytes, bool writing, Stores stores);

    char* data_ = nullptr;
    const View* view_ = nullptr;
    std::ptrdiff_t shift_ = 0;
    std::size_t bytes_ = 0, at_ = 0;
};

}  // namespace mpicoll

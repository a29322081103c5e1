// The private memory of calls: small descriptions, scratch buffers, and results.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "base/cpu.h"

namespace mpicoll {

// Hands out memory that stays in place, and takes it back all at once. It runs no destructors.
class Bump {
  public:
    struct Mark {
        char *next, *end;
        std::size_t blocks;
    };

    Bump() = default;
    Bump(const Bump&) = delete;

    template <class T>
    T* take(std::size_t count) {
        const std::size_t bytes = round_up(count * sizeof(T), 16);
        if (static_cast<std::size_t>(end_ - next_) < bytes) grow(bytes);
        return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
    }
    template <class T, class... Arguments>
    T* make(Arguments&&... arguments) {
        return new (take<T>(1)) T(std::forward<Arguments>(arguments)...);
    }

    Mark mark() const { return {next_, end_, blocks_.size()}; }
    void rewind(const Mark& mark) {
        next_ = mark.next, end_ = mark.end;
        if (blocks_.size() > mark.blocks) blocks_.resize(mark.blocks);
    }
    void clear() { rewind({first_, first_ + sizeof first_, 0}); }

  private:
    void grow(std::size_t bytes);

    alignas(16) char first_[1536];
    char *next_ = first_, *end_ = first_ + sizeof first_;
    std::vector<std::unique_ptr<char[]>> blocks_;
};

// Memory for `free`, with huge pages if it is long, as NumPy's is. Null if there is none.
char* allocate_result(std::size_t bytes);
extern bool use_huge_pages;

// A buffer, aligned to a cache line. Some are kept for the next user, who is spared page faults.
class Scratch {
  public:
    Scratch() = default;
    explicit Scratch(std::size_t bytes);
    Scratch(Scratch&& other) noexcept { *this = std::move(other); }
    Scratch& operator=(Scratch&& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(order_, other.order_);
        return *this;
    }
    ~Scratch() {
        if (data_) give_back();
    }

    char* data() const { return data_; }
    // For a buffer that MPI may use for ever.
    void leak() { data_ = nullptr; }

  private:
    void give_back();

    char* data_ = nullptr;
    int order_ = 0;
};

}  // namespace mpicoll

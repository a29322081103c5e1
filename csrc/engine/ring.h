// A ring of bytes in shared memory, with one writer and any number of readers.
//
// Each party publishes how many bytes it has passed, a count that only grows. Messages are padded
// to whole cache lines, so an element is never cut and no line is in use on both sides at once.
//
// Handing a cache line to another core is what costs time, and a ring does that twice for each
// line: to the reader, and back when the writer comes round. Two ranks that send each other equal
// amounts can do with once, by sharing a *swap ring*: they start half a lap apart, and each writes
// over what it has just read, which is in its own cache. A writer's limit is then its own reading.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/stores.h"

namespace mpicoll {

inline constexpr std::size_t line = 64;

constexpr std::size_t round_up(std::size_t n, std::size_t unit) {
    return (n + unit - 1) / unit * unit;
}

// Two lines wide, because processors fetch lines in pairs.
struct alignas(2 * line) Counter {
    std::atomic<std::uint64_t> value;
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

class DirectSwap;

class RingEnd {
  public:
    RingEnd() = default;
    // The capacity is a power of two.
    RingEnd(char* data, std::size_t capacity, Counter* own, std::size_t origin = 0)
        : data_(data), capacity_(capacity), origin_(origin), own_(own) {}

    std::size_t capacity() const { return capacity_; }
    char* cursor() const { return data_ + position(0); }

    void pass(std::size_t bytes) {
        passed_ += round_up(bytes, line);
        own_->value.store(passed_, std::memory_order_release);
    }

    DirectSwap* direct = nullptr;  // The way round a swap ring.

  protected:
    std::size_t position(std::size_t offset) const {
        return (origin_ + passed_ + offset) & (capacity_ - 1);
    }

    // Visits `bytes` from `offset` past the cursor, in two stretches if they wrap.
    template <class Visit>
    void stretches(std::size_t offset, std::size_t bytes, Visit visit) const {
        const std::size_t at = position(offset);
        const std::size_t first = std::min(bytes, capacity_ - at);
        visit(data_ + at, 0, first);
        if (first < bytes) visit(data_, first, bytes - first);
    }
    std::size_t before_wrap(std::size_t bytes) const {
        return std::min<std::size_t>(bytes, capacity_ - position(0));
    }

    char* data_ = nullptr;
    std::size_t capacity_ = 0, origin_ = 0;
    Counter* own_ = nullptr;
    // `limit_` is how far this end may go by what it last saw of the others.
    std::uint64_t passed_ = 0, limit_ = 0;
};

class Writer : public RingEnd {
  public:
    using RingEnd::RingEnd;

    // The writer stays within `lead` bytes of each count that it follows.
    void follow(const Counter* count, std::size_t lead) {
        readers_.push_back(count);
        lead_ = lead;
    }

    // Whether the lines that it writes were last read by this rank itself.
    bool swaps() const { return lead_ < capacity_; }

    // How many of the bytes wanted can be written, at the cursor or in all.
    std::size_t room(std::size_t wanted) { return room_in_all(before_wrap(wanted)); }
    std::size_t room_in_all(std::size_t wanted) {
        if (limit_ - passed_ < wanted) {
            std::uint64_t slowest = passed_;
            for (const Counter* reader : readers_)
                slowest = std::min(slowest, reader->value.load(std::memory_order_acquire));
            limit_ = slowest + lead_;
        }
        return std::min<std::size_t>(wanted, limit_ - passed_);
    }

    void write(std::size_t offset, const char* from, std::size_t bytes) {
        stretches(offset, bytes, [&](char* ring, std::size_t at, std::size_t n) {
            stores.copy(ring, from + at, n);
        });
    }

    StoreChoice stores;

  private:
    std::vector<const Counter*> readers_;
    std::size_t lead_ = 0;
};

class Reader : public RingEnd {
  public:
    Reader() = default;
    Reader(char* data, std::size_t capacity, Counter* own, const Counter* writer,
           std::size_t origin = 0)
        : RingEnd(data, capacity, own, origin), writer_(writer) {}

    // How many of the bytes wanted can be read at the cursor now.
    std::size_t ready(std::size_t wanted) {
        wanted = before_wrap(wanted);
        if (limit_ - passed_ < wanted) limit_ = writer_->value.load(std::memory_order_acquire);
        return std::min<std::size_t>(wanted, limit_ - passed_);
    }

    void read(std::size_t offset, char* into, std::size_t bytes) const {
        stretches(offset, bytes, [&](const char* ring, std::size_t at, std::size_t n) {
            copy_bytes(into + at, ring, n);
        });
    }

  private:
    const Counter* writer_ = nullptr;
};

}  // namespace mpicoll

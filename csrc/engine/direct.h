// A second way for two ranks to swap long arrays: each has the kernel read the other's memory.
//
// That is one copy where the ring makes two. It wins between cores that share no cache, if the
// arrays have huge pages, and loses otherwise. Neither can be looked up, so each swap starts on the
// ring, times a stretch of either way, and sends the rest by the quicker.
//
// After each stretch the ranks report, and wait for each other. A rank that gives up on the call
// may overwrite its array at once, so what has been read from it counts only when it has *vouched*:
// reported once more, after hearing that the reader is done. If a read has failed, the two start
// over on the ring.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "engine/ring.h"
#include "engine/spin.h"

namespace mpicoll {

// What a rank tells its peer, in shared memory.
struct DirectNote {
    Counter reports;
    const char* data;  // Null if it cannot be read directly.
    // Across namespaces a pid can mean another process, so the reader looks for a random token.
    pid_t pid;
    const std::uint64_t* token_address;
    std::uint64_t token;
    bool able, failed;
    float ring_cost, direct_cost;  // Time per byte.
};

class DirectSwap {
  public:
    // Shorter swaps stay on the ring.
    static constexpr std::size_t least_bytes = 8 << 20;

    enum class Change { none, advanced, starts_over, finished };

    // Direct reads are chosen if they are still quicker with their time multiplied by `handicap`.
    void link(DirectNote* own, const DirectNote* peers, float handicap);

    // Each rank sends `bytes`. A null `data` from either keeps the swap on the ring.
    void begin(const char* data, std::size_t bytes);
    // Takes the swap on as far as it can go now that this rank has `received` so many bytes.
    Change advance(std::size_t received);
    bool finished() const { return stage_ == Stage::finished; }

    // How many bytes from this position go by either way, as far as that has been settled.
    std::size_t by_ring(std::size_t at) const {
        return at < direct_start ? direct_start - at : at < direct_end_ ? 0 : settled_ - at;
    }
    std::size_t directly(std::size_t at) const {
        return at >= direct_start && at < direct_end_ ? direct_end_ - at : 0;
    }
    // Reads a step from a position that goes directly, and gives its length.
    std::size_t read(char* into, std::size_t at);

    std::uint64_t bytes_read = 0;

  private:
    enum class Stage { ring_trial, direct_trial, rest, vouching, finished };

    static constexpr std::size_t timed_step = 256 << 10, long_step = 2 << 20;
    // The head of an array has small pages, and so is no fair sample.
    static constexpr std::size_t head = 2 << 20, trial = 3 * timed_step,
                                 direct_start = head + trial;
    static_assert(direct_start + trial < least_bytes);

    void time(std::size_t received);
    bool can_read();
    void report();
    Change settle();

    DirectNote* own_ = nullptr;
    const DirectNote* peers_ = nullptr;
    float handicap_ = 1;
    std::uint64_t token_ = 0, reports_ = 0;
    bool reported_ = false, forbidden_ = false, failed_ = false;
    Stage stage_ = Stage::finished;
    std::size_t bytes_ = 0, direct_end_ = 0, settled_ = 0;
    // The latest reading of the clock, and the best time per byte in this stage.
    Clock::time_point timed_when_;
    std::size_t timed_at_ = 0;
    float cost_ = 0;
};

}  // namespace mpicoll

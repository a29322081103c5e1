// How long transfers should treat memory on this processor.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace mpicoll {

enum class Processor { skylake, other_intel, other };

inline Processor processor() {
#if defined(__x86_64__)
    if (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
        __builtin_cpu_is("cooperlake"))
        return Processor::skylake;
    if (__builtin_cpu_is("intel")) return Processor::other_intel;
#endif
    return Processor::other;
}

// Whether lines that another core holds are written with a plain loop. That beats memcpy's string
// instruction on Skylake, and is up to a sixth slower on Ice Lake.
inline bool loops_over_peers_lines() { return processor() != Processor::other_intel; }

struct Habits {
    explicit Habits([[maybe_unused]] int ranks) {
#if defined(_SC_LEVEL2_CACHE_SIZE)
        const long cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
        if (processor() == Processor::other || cache <= 0) return;
        fetch_ahead_from = 4 * cache;
        refills_in_cache = processor() != Processor::skylake;
        short_blocks = false;
        streams = processor() != Processor::skylake || ranks > 4;
#endif
    }

    // Results from this size have their lines asked for ahead of use. Intel's own prefetchers start
    // anew on every page, and do not ask for the right to write. It gained nothing on AMD's.
    // A swap, whose input and result are equally long, outgrows the cache at half this size.
    std::size_t fetch_ahead_from = SIZE_MAX;
    // Whether shorter swaps refill the ring block by block too. On Skylake it gains more to write
    // whole steps with the string instruction, which does not read their lines first.
    bool refills_in_cache = true;
    // Whether folds and streamed copies take very short blocks, which pays between AMD's chiplets.
    bool short_blocks = true;
    // Whether very long results bypass the cache. On Xeons of the Skylake family that slows a core
    // down, which can pay only where there are enough ranks to saturate the memory.
    bool streams = true;
};

}  // namespace mpicoll

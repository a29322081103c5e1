// What the processor offers for waiting and prefetching, and how long transfers should treat it.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace mpicoll {

using Clock = std::chrono::steady_clock;
using Index = std::ptrdiff_t;

inline constexpr std::size_t line = 64;

constexpr std::size_t round_up(std::size_t n, std::size_t unit) {
    return (n + unit - 1) / unit * unit;
}

// The exponent of the smallest power of two that is at least `n`.
inline int log2_up(std::size_t n) { return n < 2 ? 0 : 64 - __builtin_clzll(n - 1); }

// One step of a hash that is the same on every rank.
constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
    state = (state ^ value) * 0x9e3779b97f4a7c15 + 0x243f6a8885a308d3;
    return state ^ state >> 29;
}

inline void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb" ::: "memory");
#endif
}

inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
    // Older processors ignore it.
    asm volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

inline void prefetch_to_read(const void* address) { __builtin_prefetch(address, 0, 2); }

// Results never depend on these.
struct CpuTuning {
    CpuTuning() {
#if defined(__x86_64__) && defined(_SC_LEVEL2_CACHE_SIZE)
        __builtin_cpu_init();
        const long cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
        if (cache <= 0) return;
        prefetch_from = 4 * cache;
        if (!__builtin_cpu_is("intel")) return;
        const bool skylake = __builtin_cpu_is("skylake-avx512") ||
                             __builtin_cpu_is("cascadelake") || __builtin_cpu_is("cooperlake");
        refills_in_cache = !skylake;
        loops_over_peers_lines = skylake;
        short_blocks = false;
        streams_from_ranks = skylake ? 5 : 1;
#endif
    }

    // Results from this size have their lines asked for ahead of use. The processor's own
    // prefetchers start anew on every page, and do not ask for the right to write.
    std::size_t prefetch_from = SIZE_MAX;
    // Whether shorter swaps refill the ring block by block too. On Skylake it gains more to write
    // whole steps with the string instruction, which does not read their lines first.
    bool refills_in_cache = true;
    // Whether lines that another core holds are written with a plain loop. That beats memcpy's
    // string instruction on Skylake, and is up to a sixth slower on Ice Lake.
    bool loops_over_peers_lines = true;
    // Whether reductions and streamed copies take very short blocks, which pays between AMD's
    // chiplets.
    bool short_blocks = true;
    // From how many ranks on a node very long results bypass the cache. On Skylake that slows a
    // core down, which can pay only where there are enough ranks to saturate the memory.
    int streams_from_ranks = 1;
};

inline const CpuTuning cpu_tuning;

}  // namespace mpicoll

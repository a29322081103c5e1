// How long transfers should treat memory on this processor.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace mpicoll {

struct Habits {
    explicit Habits([[maybe_unused]] int ranks) {
#if defined(__x86_64__) && defined(_SC_LEVEL2_CACHE_SIZE)
        const long cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
        if (!__builtin_cpu_is("intel") || cache <= 0) return;
        fetch_ahead_from = 4 * cache;
        refills_in_cache = false;
        const bool skylake = __builtin_cpu_is("skylake-avx512") ||
                             __builtin_cpu_is("cascadelake") || __builtin_cpu_is("cooperlake");
        streams = !skylake || ranks > 4;
#endif
    }

    // Results from this size have their lines asked for ahead of use. Intel's own prefetchers start
    // anew on every page, and do not ask for the right to write. It gained nothing on AMD's.
    // A swap, whose input and result are equally long, outgrows the cache at half this size.
    std::size_t fetch_ahead_from = SIZE_MAX;
    // Whether shorter swaps refill the ring block by block too. Intel's string instruction writes
    // whole lines without reading them first, which gains more, and needs whole steps.
    bool refills_in_cache = true;
    // Whether very long results bypass the cache. On Xeons of the Skylake family that slows a core
    // down, which can pay only where there are enough ranks to saturate the memory.
    bool streams = true;
};

}  // namespace mpicoll

// Short waits. Anything longer belongs to the wait loop in Python, which can sleep and give up.
#pragma once

#include <sched.h>

#include <chrono>

namespace mpicoll {

using Clock = std::chrono::steady_clock;

inline void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb" ::: "memory");
#endif
}

inline void prefetch_to_write(const char* address) {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(*address));  // Older processors ignore it.
#else
    __builtin_prefetch(address, 1);
#endif
}

inline void prefetch_to_read(const char* address) { __builtin_prefetch(address, 0, 2); }

// Polls until `ready()` is true, or gives up and returns false. On a crowded node the peer may need
// this very core, so every poll is followed by a yield.
template <class Ready>
bool spin(bool crowded, Ready ready) {
    constexpr std::chrono::microseconds polite_after{30}, longest{200};
    constexpr int polls_per_reading = 16;
    const auto began = Clock::now();
    for (;;) {
        for (int i = crowded ? 1 : polls_per_reading; i > 0; --i, relax())
            if (ready()) return true;
        const auto waited = Clock::now() - began;
        if (waited > longest) return false;
        if (crowded || waited > polite_after) sched_yield();
    }
}

}  // namespace mpicoll

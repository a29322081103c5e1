// A lock for short stretches that is nearly always free. Taking it is one atomic instruction and
// releasing it a plain store, because a thread that finds it taken polls instead of being woken.
#pragma once

#include <sched.h>

#include <atomic>
#include <thread>

#include "base/cpu.h"

namespace mpicoll {

class PolledLock {
  public:
    bool try_lock() { return !taken_.exchange(true, std::memory_order_acquire); }
    void unlock() { taken_.store(false, std::memory_order_release); }

    void lock() {
        if (try_lock()) return;
        ++wanted_;
        for (int tries = 0; taken_.load(std::memory_order_relaxed) || !try_lock(); ++tries) {
            if (tries < 32) relax();
            else if (tries < 256) sched_yield();
            else std::this_thread::sleep_for(std::chrono::microseconds(50));
        }
        --wanted_;
    }

    // For a thread that would otherwise take it again at once.
    void give_way() const {
        while (wanted_.load(std::memory_order_relaxed)) sched_yield();
    }

  private:
    std::atomic<bool> taken_{false};
    std::atomic<int> wanted_{0};
};

}  // namespace mpicoll

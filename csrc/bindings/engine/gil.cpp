#include "bindings/engine/gil.h"

#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/cpu.h"
#include "base/thread.h"

namespace mpicoll {
namespace {

using namespace std::chrono_literals;

// The main thread stands aside for this long at most, and then has as long for itself.
constexpr auto turn = 2ms;

struct Priority {
    std::mutex lock;
    std::condition_variable changed;
    int threads = 0;
    bool asked = false, ticking = false;
    Clock::time_point resumed;
};
Priority& priority = *new Priority;  // Its thread outlives the destructors of statics.
thread_local bool has_priority = false;

int stand_aside(void*) {
    const WithoutGil released;
    std::unique_lock held(priority.lock);
    if (!priority.changed.wait_for(held, turn, [] { return !priority.threads; }))
        priority.resumed = Clock::now();
    priority.asked = false;
    return 0;
}

void ask() {
    if (!priority.asked && Clock::now() - priority.resumed >= turn && Py_IsInitialized())
        priority.asked = Py_AddPendingCall(stand_aside, nullptr) == 0;
}

// A thread with priority also waits for the GIL after each library call that has released it.
void keep_asking() {
    std::unique_lock held(priority.lock);
    for (int idle = 0;; idle = priority.threads ? 0 : idle + 1) {
        if (idle > 50) priority.changed.wait(held, [] { return priority.threads; });
        held.unlock();
        std::this_thread::sleep_for(turn);
        held.lock();
        if (priority.threads) ask();
    }
}

}  // namespace

void take_priority() {
    if (std::exchange(has_priority, true)) return;
    const std::lock_guard held(priority.lock);
    ++priority.threads;
    if (!std::exchange(priority.ticking, true)) start_deaf(keep_asking).detach();
    ask();
    priority.changed.notify_all();
}

void drop_priority() {
    if (!std::exchange(has_priority, false)) return;
    const std::lock_guard held(priority.lock);
    if (!--priority.threads) priority.changed.notify_all();
}

void bind_gil(nb::module_& module) {
    module.def("take_priority", take_priority);
    module.def("drop_priority", drop_priority);
    module.def("give_way", [] {
        const WithoutGil released;
        sched_yield();
    });
}

}  // namespace mpicoll

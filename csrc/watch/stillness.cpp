#include "watch/stillness.h"

#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "watch/tasks.h"

namespace mpicoll::watch {
namespace {

// Seconds.
constexpr double longest_between_polls = 3;
constexpr double window_length = 0.7;
constexpr double most_work_per_poll = 5e-3;  // With more, a thread computes and only peeks.

constexpr double least_work = 0.1;  // Of a core, for threads that do not wait.

// Whether it has changed.
bool renew(std::uint64_t& known, std::uint64_t now) { return std::exchange(known, now) != now; }

}  // namespace

void Stillness::look(double elapsed) {
    std::uint64_t progress = python.engine_progress ? *python.engine_progress : 0;
    int waiting = 0;
    bool main_waits = false;
    polls = in_mpi = transfers_file = false, collective = 0, longest_call = 0;
    for (int index = 0; index < threads_used; ++index) {
        const Thread& thread = threads[index];
        Seen& seen = seen_[index];
        const Call call = thread.blocked.load(std::memory_order_acquire);
        const bool moved = renew(seen.progress, thread.progress.get());
        const bool polled = renew(seen.polls, thread.polls.get());
        const bool blocks = call != Call::none || (thread.published && thread.published_blocks);
        seen.polling = blocks || moved ? 0
                       : polled        ? longest_between_polls
                                       : seen.polling - elapsed;
        seen.blocked =
            call == Call::none || call == Call::Finalize || moved ? 0 : seen.blocked + elapsed;
        progress += seen.progress;
        if (!waits(thread)) continue;

        ++waiting, main_waits |= thread.task == getpid();
        polls |= !blocks, in_mpi |= call != Call::none;
        transfers_file |= signature(call).has('f');
        longest_call = std::max(longest_call, seen.blocked);
        if (const Transfer& own = thread.transfers[0]; signature(call).kind == Kind::collective)
            collective = mix(mix(own.comm, own.number), static_cast<int>(call));
    }
    if (waiting > 1) collective = 0;
    const bool moved = renew(progress_, progress);
    if (moved || !waiting || !(main_waits || tasks::sleep_of(getpid()).on_lock) ||
        is_computing(elapsed))
        seconds = window_ = 0, ++epoch;
    else seconds += elapsed;
}

bool Stillness::waits(const Thread& thread) const {
    return thread.blocked != Call::none || (thread.published && thread.published_blocks) ||
           is_polling(thread);
}

// Whether much processor time has gone to anything but waiting and polling.
bool Stillness::is_computing(double elapsed) {
    const bool begins = window_ == 0;
    if (!begins && (window_ += elapsed) < window_length) return false;
    const double cpu = tasks::seconds_on(CLOCK_PROCESS_CPUTIME_ID) - tasks::cpu_seconds_of_mpis();
    double work = cpu - std::exchange(first_cpu_, cpu);
    for (int index = 0; index < threads_used; ++index) {
        const Thread& thread = threads[index];
        Seen& seen = seen_[index];
        const double own = thread.task ? tasks::cpu_seconds(thread.task) : 0;
        const double used = own - std::exchange(seen.first_cpu, own);
        const std::uint64_t count = seen.polls - std::exchange(seen.first_polls, seen.polls);
        if (is_polling(thread)) work -= std::min(used, count * most_work_per_poll);
        else if (waits(thread)) work -= used;
    }
    return work > least_work * std::exchange(window_, 1e-9) && !begins;
}

}  // namespace mpicoll::watch

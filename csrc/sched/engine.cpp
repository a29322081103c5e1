#include "sched/engine.h"

#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>
#include <system_error>

#include "base/thread.h"

namespace mpicoll {
namespace {

using namespace std::chrono_literals;

// A waiter spins, then yields between passes, and then sleeps. Peers on its node wake it. MPI
// cannot, so there one with a core of its own keeps polling. Others, and very long waits, take naps
// of a sixteenth of the wait so far. A nap would slow a transfer under way many times over.
constexpr Clock::duration polite_after = 30us, awake = 120us, awake_if_oversubscribed = 30us;
constexpr Clock::duration awake_if_polled = 1ms, awake_if_streaming = 100ms, awake_on_own_core = 2s;
// Even a waiter that can be woken drives MPI this often, for the program's own transfers.
constexpr Clock::duration longest_nap = 1ms, background_nap = 250us;
// The thread looks in at this pace while calls are being started, so that they need not wake it.
constexpr Clock::duration tick = 1ms, ticking = 50ms, long_rest = 1s;

Clock::duration nap_after(Clock::duration idle) { return std::min(idle / 16, longest_nap); }

bool active(const Endpoint& endpoint, bool with_mpi) {
    return (endpoint.pending || endpoint.sending()) && (with_mpi || !endpoint.networked);
}

// What was sent ahead of an agreement that then failed is of no use.
void discard_early_packets(Group& group) {
    group.matcher.remove_unexpected([&](Arrival& arrival) {
        const bool stale = tags::is_before(arrival.envelope().tag, group.agreement->number() + 1);
        if (stale) group.endpoint->discard(arrival);
        return stale;
    });
}

template <class Body, class Fail>
void guarded(Body body, Fail fail) {
    try {
        body();
    } catch (const Fault& fault) {
        fail(fault);
    } catch (const std::bad_alloc&) {
        fail(Fault{Fault::memory});
    }
}

}  // namespace

void Request::wake() {
    if (in_group_.linked() && !runnable_.linked() && state() == State::running)
        engine_->runnable_.push_back(runnable_);
}

void Engine::open(Group& group, const BoardName& board) {
    if (!std::count(endpoints_.begin(), endpoints_.end(), group.endpoint))
        endpoints_.push_back(group.endpoint);
    group.agreement.emplace(*group.endpoint, group.matcher, *group.topology, group.id, board);
    group.endpoint->attach(group.id, group.matcher);
    groups_.push_back(group.in_engine);
}

void Engine::close(Group& group) {
    if (!group.open()) return;
    Endpoint& endpoint = *group.endpoint;
    guarded([&] { endpoint.poll(); }, [](Fault) {});  // So that unreceived messages are seen.
    fail(group, nullptr, {Fault::closed});
    flush(endpoint);
}

// A request that is in its callback ends when that returns.
void Engine::fail(Group& group, Request* culprit, Fault fault) {
    group.requests.for_each([&](Request& request) {
        request.abandon();
        const bool shared = fault.kind != Fault::ufunc;  // That one owns an exception.
        request.fault = shared || &request == culprit ? fault : Fault{Fault::closed};
    });
    group.agreement.reset();
    group.in_engine.unlink();
    group.endpoint->detach(group.id, group.matcher);
    group.requests.for_each([&](Request& request) {
        if (request.state() == Request::State::running) finish(request);
    });
}

void Engine::fail_all(Endpoint& endpoint, Fault fault) {
    groups_.for_each([&](Group& group) {
        if (group.endpoint.get() == &endpoint && !group.requests.empty())
            fail(group, nullptr, fault);
    });
}

void Engine::submit(Request& request, bool with_mpi, int patience) {
    Group& group = *request.group;
    ++submitted_;
    if (!group.open()) return enlist(request), request.fault = {Fault::closed}, finish(request);
    const bool queues = request.collective() && !request.nested;
    if (queues && !request.program->greets) request.number = ++group.issued;
    if ((queues && !group.collectives.empty()) || (!with_mpi && group.endpoint->networked))
        return enlist(request);
    bool over = false;
    guarded([&] { over = hurry(request, patience); },
            [&](Fault fault) { enlist(request), fail(group, &request, fault); });
    if (over && request.callback == Request::no_callback) return complete(request);
    if (request.fault.kind) return;
    enlist(request);
    if (over) advance(request, over);
}

// True at the request's end or callback. A long transfer is left to passes, between which the lock
// is free.
inline bool Engine::hurry(Request& request, int patience) {
    Endpoint& endpoint = *request.group->endpoint;
    for (bool moved = false; !request.advance(moved);) {
        if (endpoint.flush() && !request.unsent) continue;
        if (request.moves > 1) return false;
        if (!request.on_board() && endpoint.poll() && patience-- >= 0) continue;
        if (patience-- <= 0) return false;
        relax();
    }
    return true;
}

[[gnu::noinline]] void Engine::enlist(Request& request) {
    Group& group = *request.group;
    request.engine_ = this, request.enlisted = true;
    ++group.endpoint->pending;
    group.requests.push_back(request.in_group_);
    if (request.collective()) {
        if (request.started) ++started_collectives;
        // A callback's collectives go before the call that it belongs to.
        if (request.nested) group.collectives.push_front(request.in_order_);
        else group.collectives.push_back(request.in_order_);
        if (group.collectives.front() != &request) return;
    }
    runnable_.push_back(request.runnable_);
}

void Engine::advance(Request& request, bool& moved) {
    Group& group = *request.group;
    const auto step = [&] {
        if (!request.advance(moved)) {
            if (!request.collective() && request.blocked()) request.runnable_.unlink();
        } else if (request.callback == Request::no_callback) {
            finish(request);
        } else {
            request.runnable_.unlink();
            if (request.callback == Request::disagreement) discard_early_packets(group);
            request.state_.store(Request::State::calling, std::memory_order_release);
            group.endpoint->bell().ring();
            if (request.started) call_(request);
        }
    };
    guarded(step, [&](Fault fault) {
        request.state_.store(Request::State::running);  // No callback has begun.
        fail(group, &request, fault);
    });
}

void Engine::resume(Request& request, bool with_mpi) {
    if (!request.group->open()) return finish(request);
    request.resume();
    request.wake();
    bool moved = false;
    if (with_mpi || !request.group->endpoint->networked) advance(request, moved);
}

// To its peers that was a collective, so it counts as one here too.
void Engine::retry(Request& request) {
    Group& group = *request.group;
    if (!group.open()) return finish(request);
    request.insert_collective(), ++group.settled;
    request.rewind();
    request.wake();
}

void Engine::finish(Request& request) {
    Group& group = *request.group;
    --group.endpoint->pending, ++completions;
    request.runnable_.unlink(), request.in_group_.unlink();
    if (request.in_order_.linked()) {
        request.in_order_.unlink();
        if (request.started) --started_collectives;
        if (Request* next = group.collectives.front()) next->wake();
    }
    if (request.started) {
        finished.push_back(&request);
        any_finished.store(true, std::memory_order_relaxed);
        bell_.ring();
    }
    Doorbell& bell = group.endpoint->bell();
    complete(request);
    bell.ring();
}

inline void Engine::complete(Request& request) {
    Group& group = *request.group;
    if (request.collective() && !request.fault.kind)
        group.settled += request.number >= 0, group.agreement->prefetch();
    if (request.timed) request.left = Clock::now();
    request.state_.store(Request::State::finished, std::memory_order_release);
}

bool Engine::cancel(Request& request, bool by_force) {
    if (request.state() != Request::State::running) return false;
    if (by_force ? request.collective() : !request.unmatched()) return false;
    request.abandon();
    finish(request);
    return true;
}

bool Engine::flush(Endpoint& endpoint) {
    bool moved = false;
    guarded([&] { moved = endpoint.flush(); }, [&](Fault fault) { fail_all(endpoint, fault); });
    return moved;
}

bool Engine::pass(bool with_mpi) {
    bool moved = false;
    for (const auto& endpoint : endpoints_)
        if (active(*endpoint, with_mpi))
            guarded([&] { moved |= endpoint->poll(); }, [&](Fault f) { fail_all(*endpoint, f); });
    // A step may wake or end any other request, so each is moved to the back before its turn.
    Node<Request> end;
    runnable_.push_back(end);
    while (Request* request = runnable_.front()) {
        request->runnable_.unlink();
        runnable_.push_back(request->runnable_);
        if (with_mpi || !request->group->endpoint->networked) advance(*request, moved);
    }
    end.unlink();
    for (const auto& endpoint : endpoints_)
        if (with_mpi || !endpoint->networked) moved |= flush(*endpoint);
    return moved;
}

Engine::Outlook Engine::outlook(const Endpoint* home, bool with_mpi) const {
    Outlook found;
    for (const auto& endpoint : endpoints_) {
        if (!active(*endpoint, with_mpi)) continue;
        found.polled |= endpoint->networked || endpoint.get() != home;
        found.streaming |= endpoint->streaming();
    }
    found.streaming |= bool(runnable_.find([](const Request& each) { return each.in_mpi_; }));
    return found;
}

Clock::duration Engine::spin_time(const Endpoint* home, Outlook outlook) const {
    if (outlook.streaming) return awake_if_streaming;
    if (home->networked) return awake_if_polled;
    return home->oversubscribed ? awake_if_oversubscribed : awake;
}

bool Engine::wait(const std::function<bool()>& ready, Endpoint* home, Clock::time_point deadline,
                  Idle& idle, bool with_mpi) {
    struct Counted {
        explicit Counted(std::atomic<int>& count) : count(count) { ++count; }
        ~Counted() { --count; }
        std::atomic<int>& count;
    } const counted(waiters_);
    const bool oversubscribed = home->oversubscribed;
    const bool serves_mpi = home->tuning.serves_mpi && !idle.in_background;
    Doorbell& bell = home->bell();
    std::optional<std::uint32_t> armed;
    Clock::time_point settled;
    bool may_sleep = false;
    for (std::optional<std::uint64_t> submitted;; give_way()) {
        std::unique_lock held(*this);
        const bool calls_made =
            std::exchange(submitted, submitted_).value_or(submitted_) != submitted_;
        if (idle.in_background && calls_made && !ready()) {
            const std::uint32_t seen = bell_.arm();
            held.unlock();
            bell_.wait(seen, background_nap);
            if (Clock::now() >= deadline) return false;
            armed.reset();
            continue;
        }
        bool moved = pass(with_mpi);
        // Open MPI shows a message only to the probe after the one that has taken it in, and a
        // yield between the two would cost a turn of every other rank on the core.
        for (int i = oversubscribed && !home->networked ? 0 : 8; i && !moved && !armed && !ready();
             --i)
            relax(), moved = pass(with_mpi);
        if (ready()) return true;
        const Outlook next = outlook(home, with_mpi);
        if ((armed || serves_mpi) && !moved && with_mpi && home->mpi && !home->networked)
            guarded([&] { home->drive_mpi(); }, [](Fault) {});
        held.unlock();

        const Clock::time_point now = Clock::now();
        if (moved || idle.since == Clock::time_point()) idle.since = now;
        if (now >= deadline) return false;
        const Clock::duration waited = now - idle.since;
        const bool polls = home->networked && !oversubscribed && !idle.in_background;
        if (serves_mpi || waited < (polls ? awake_on_own_core : spin_time(home, next))) {
            armed.reset();
            if (!moved && (oversubscribed || waited > polite_after)) sched_yield();
        } else if (armed && !std::exchange(may_sleep, now >= settled)) {
            relax();  // One more pass has to begin after the bell has settled.
        } else if (armed) {
            const Clock::duration nap = next.polled ? nap_after(waited) : longest_nap;
            bell.wait(*armed, std::min(nap, deadline - now));
            armed = bell.rung_since(*armed) ? std::nullopt : armed;
        } else {
            armed = bell.arm();
            settled = now + Doorbell::settling, may_sleep = false;
        }
    }
}

void Engine::leave_to_thread(bool at_once) {
    if (stopping_) return;
    try {
        if (!thread_.joinable()) thread_ = start_deaf([this] { run_thread(); });
    } catch (const std::system_error&) {
        return;  // The request still advances in every call and wait.
    }
    if (resting_on_ && (at_once || resting_long_)) std::exchange(resting_on_, nullptr)->ring();
}

void Engine::rest(std::unique_lock<Engine>& held, Doorbell& bell, std::uint32_t seen,
                  Clock::duration longest) {
    resting_on_ = &bell, resting_long_ = longest > tick;
    held.unlock();
    bell.wait(seen, longest);
    held.lock();
    resting_on_ = nullptr;
}

// It shares a core with the caller, so it spins only just after it has moved something. And while
// the caller is making calls it does not ask its peers to wake it, which costs them a system call.
void Engine::run_thread() {
    prctl(PR_SET_NAME, "mpicoll");
    Doorbell alarm;
    std::unique_lock held(*this);
    Clock::time_point last_call = Clock::now(), last_move;
    for (std::uint64_t seen = submitted_; !stopping_;) {
        const Clock::time_point now = Clock::now();
        if (std::exchange(seen, submitted_) != submitted_) last_call = now;
        const bool in_use = now - last_call < ticking;
        Endpoint* home = nullptr;
        for (const auto& endpoint : endpoints_)
            if (active(*endpoint, threaded)) home = endpoint.get();
        if (!home || waiters_) {
            rest(held, alarm, alarm.arm(), home || in_use ? tick : long_rest);
            continue;
        }
        if (pass(threaded)) last_move = now;
        const Outlook next = outlook(home, threaded);
        if (now - last_move < spin_time(home, next)) {
            held.unlock();
            give_way();
            if (now - last_move > polite_after) sched_yield();
            held.lock();
        } else if (next.polled || now == last_call) {
            rest(held, alarm, alarm.arm(),
                 next.polled ? nap_after(now - std::max(last_move, last_call - 1ms)) : tick);
        } else {
            const std::uint32_t armed = home->bell().arm();
            while (Clock::now() - now < 2 * Doorbell::settling) relax();
            if (pass(threaded)) last_move = now;
            else rest(held, home->bell(), armed, in_use ? tick : ticking);
        }
    }
}

void Engine::stop() {
    {
        const std::lock_guard held(*this);
        stopping_ = true;
        if (resting_on_) resting_on_->ring();
    }
    if (thread_.joinable()) thread_.join();
}

}  // namespace mpicoll

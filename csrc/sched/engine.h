// Advances the requests of one rank: in whichever of its threads waits, and otherwise in a thread
// of its own, which never needs the GIL.
//
// One lock guards everything. A pass over the requests gives each a short step, and the lock is
// free between passes.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/lock.h"
#include "sched/request.h"

namespace mpicoll {

class Engine : public PolledLock {
  public:
    // How long a thread has waited, which decides whether it spins or sleeps.
    struct Idle {
        Clock::time_point since;
        bool in_background;  // It leaves the work to any other thread that is making calls.
    };

    // With `threaded`, any thread may call MPI. `call` is told, under the lock, of each started
    // request that has come to a callback. It may throw a `Fault`.
    Engine(bool threaded, std::function<void(Request&)> call)
        : threaded(threaded), call_(std::move(call)) {}
    ~Engine() { stop(); }

    // These need the lock. Unless `with_mpi`, the calling thread leaves networked endpoints alone.
    void open(Group& group, const BoardName& board);
    // Breaks off its requests.
    void close(Group& group);
    // It looks up to `patience` times for what the request awaits, since most finish that soon, and
    // then no other thread need ever know of them.
    void submit(Request& request, bool with_mpi, int patience);
    bool pass(bool with_mpi);
    // Ends a request whose callback has returned.
    void finish(Request& request);
    // Or has one that the ranks did not agree on begin again, as the next collective.
    void retry(Request& request);
    // Or lets it go on.
    void resume(Request& request, bool with_mpi);
    // Ends a receive that nothing has matched, or `by_force` any message.
    bool cancel(Request& request, bool by_force);
    // Sees to it that a started request advances while its caller is elsewhere.
    void leave_to_thread(bool at_once);

    // These take the lock. `wait` makes passes until `ready()`, which it calls under the lock, or
    // gives up at the deadline. `home` is the endpoint whose peers can wake it.
    bool wait(const std::function<bool()>& ready, Endpoint* home, Clock::time_point deadline,
              Idle& idle, bool with_mpi);
    // Ends the thread, as before MPI is finalised.
    void stop();

    const bool threaded;
    std::uint64_t completions = 0;
    std::atomic<int> started_collectives{0};  // That have not finished.
    // Started requests that have finished after `submit`, for their owner to collect. The flag
    // needs no lock.
    std::vector<Request*> finished;
    std::atomic<bool> any_finished{false};

  private:
    friend Request;

    struct Outlook {
        bool polled = false;     // Something is awaited that cannot ring the doorbell.
        bool streaming = false;  // MPI is in the middle of a transfer.
    };

    bool hurry(Request& request, int patience);
    void enlist(Request& request);
    void advance(Request& request, bool& moved);
    void complete(Request& request);
    void fail(Group& group, Request* culprit, Fault fault);
    bool flush(Endpoint& endpoint);
    void fail_all(Endpoint& endpoint, Fault fault);
    Outlook outlook(const Endpoint* home, bool with_mpi) const;
    Clock::duration spin_time(const Endpoint* home, Outlook outlook) const;
    void run_thread();
    void rest(std::unique_lock<Engine>& held, Doorbell& bell, std::uint32_t seen,
              Clock::duration longest);

    const std::function<void(Request&)> call_;
    std::vector<std::shared_ptr<Endpoint>> endpoints_;
    List<Group> groups_;
    List<Request> runnable_;
    Doorbell bell_;  // For threads in the background, rung when a started request has finished.

    std::thread thread_;
    std::atomic<int> waiters_{0};
    std::uint64_t submitted_ = 0;
    bool stopping_ = false;
    Doorbell* resting_on_ = nullptr;
    bool resting_long_ = false;
};

}  // namespace mpicoll

// What the program's threads note as they call MPI, and the monitor reads.
//
// A watched call takes no lock and reads no clock. The monitor may so read a note that is half
// written, but trusts only those that stay the same for a second.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "watch/calls.h"
#include "watch/mpi.h"

namespace mpicoll::watch {

inline std::atomic<bool> watching{false};

// Held by the monitor while it works, and by whoever frees what it might be reading.
class Lock {
  public:
    Lock() { pthread_mutex_lock(&mutex_); }
    Lock(const Lock&) = delete;
    ~Lock() { pthread_mutex_unlock(&mutex_); }

  private:
    static inline pthread_mutex_t mutex_ = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
};

constexpr std::uint64_t mix(std::uint64_t digest, std::uint64_t word) {
    digest = (digest * 0xbf58476d1ce4e5b9 + word) * 0x9e3779b97f4a7c15;
    return digest ^ digest >> 29;
}
constexpr unsigned bucket_of(Word handle, int bits) {
    return handle * 0x9e3779b97f4a7c15 >> (64 - bits);
}

// A communicator, or a file or a window, each of which has its own sequence of collectives.
struct Comm {
    enum class Sort { intra, inter, file, window };

    std::uint64_t begin_collective(Call call) {
        return history = history << 8 | static_cast<std::uint8_t>(call), ++issued;
    }

    std::atomic<Word> handle;  // 0 once it has been freed. It then serves again.
    Comm* next;
    std::uint64_t name;     // The same on all its ranks.
    std::uint64_t issued;   // Collectives begun.
    std::uint64_t set_up;   // The first so many were mpicoll's own.
    std::uint64_t history;  // The latest eight, a byte for each.
    Sort sort;
    bool erred;      // One of its collectives has failed, so its ranks may be counting differently.
    bool ignored;    // It carries mpicoll's own messages.
    bool probeable;  // MPI has finished making it, and will tell when it is freed.
    int rank, size;
    int children[2];  // Made by blocking calls, and by MPI_Comm_idup, which mpicoll itself uses.
    char label[96];
};

inline constexpr int comm_bits = 10;
inline std::atomic<Comm*> comms[1 << comm_bits];

inline Comm* find_comm(Word handle) {
    Comm* comm = comms[bucket_of(handle, comm_bits)].load(std::memory_order_acquire);
    while (comm && comm->handle.load(std::memory_order_acquire) != handle) comm = comm->next;
    return handle ? comm : nullptr;
}
void add_world();
// `key` is the parameter with the role `k`, or 0.
void add_comm(Word handle, Comm::Sort sort, Comm* parent, Call call, int key);
void remove_comm(Word handle);

inline constexpr int anyone = -1, nobody = -2;  // As a peer. The first also as a tag.

// A send, a receive, or a collective. Peers and tags are as the program gave them.
struct Transfer {
    std::uint64_t comm;    // Its name, or 0.
    std::uint64_t number;  // Of a collective, from 1.
    std::int64_t count;
    int peer, tag;
    Call call;
    bool sends;
};

// Requests whose handles collide replace each other, so any may be unknown.
struct Request {
    enum class State : std::uint8_t { inactive, active, ignored };

    Word handle;
    Transfer transfer;
    State state;
};

inline constexpr int request_bits = 12;
inline Request requests[1 << request_bits];

inline Request* find_request(Word handle) {
    Request& found = requests[bucket_of(handle, request_bits)];
    return found.handle == handle ? &found : nullptr;
}

// A send whose end the program will not see stays among the requests, until another replaces it.
inline void keep_for_good(const Transfer& send) {
    const Word key = mix(mix(send.comm, send.peer), send.tag);
    requests[bucket_of(key, request_bits)] = {0, send, Request::State::active};
}

// A counter that only one thread changes.
class Counter {
  public:
    void add() { value_.store(get() + 1, std::memory_order_relaxed); }
    std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

  private:
    std::atomic<std::uint64_t> value_;
};

struct alignas(64) Thread {
    void block(Call call) { blocked.store(call, std::memory_order_release); }
    void unblock() { blocked.store(Call::none, std::memory_order_relaxed), progress.add(); }
    Word* make_room(int count) { return count <= room ? awaited : grow(count); }

    std::atomic<Call> blocked;
    Call polled;  // The latest call that found nothing.
    Counter progress, polls;
    // Of the latest call: its own transfers, or the requests that it was given.
    Transfer transfers[2];
    Word* awaited;
    int count, room;

    std::atomic<int> task;  // The kernel's number for it, or 0 while this is free.
    char* published;        // A wait of mpicoll's own, as JSON. It needs the lock.
    bool published_blocks;
    std::uint64_t calls[call_count];  // Those that mpicoll's Python side has not checked.

  private:
    Word* grow(int count);
};

inline constexpr int most_threads = 256;
inline Thread threads[most_threads];
inline std::atomic<int> threads_used{0};
inline __thread Thread* own_thread __attribute__((tls_model("initial-exec"))) = nullptr;

Thread* add_thread();
// Null if there are too many.
inline Thread* this_thread() { return own_thread ? own_thread : add_thread(); }

// What mpicoll's Python side has told.
struct Python {
    Word checked_from, checked_bytes;  // The code of mpi4py.
    const volatile std::uint64_t* engine_progress;
    void (*mark_helper_thread)();
};
inline Python python;

}  // namespace mpicoll::watch

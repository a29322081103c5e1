// The lane's way between nodes: messages, and meetings and allreduce among one rank of each node.
//
// It calls the MPI library that mpi4py has loaded, through addresses, so the engine links none.
// The schedule and the messages of a meeting are those of _transport/mpi.py, which tells them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "engine/fold.h"
#include "engine/spin.h"

namespace mpicoll {

// A handle is an int in some MPIs and a pointer in others. Either fits here, and is passed alike.
using Handle = std::uintptr_t;

struct Mpi {
    int (*isend)(const void*, int, Handle, int, int, Handle, Handle*);
    int (*irecv)(void*, int, Handle, int, int, Handle, Handle*);
    int (*improbe)(int, int, Handle, int*, Handle*, void*);
    int (*get_count)(const void*, Handle, int*);
    int (*imrecv)(void*, int, Handle, Handle*, Handle*);
    int (*test)(Handle*, int*, void*);
    int (*cancel)(Handle*);
    Handle comm, byte;
    int meet_tag, data_tag, envelope_tag;
    // Every other tag from the first is free, for this many.
    int first_spare_tag, spare_tags;
    std::size_t longest;  // The most bytes in one message.

    int spare_tag(std::uint64_t count) const {
        return first_spare_tag + 2 * static_cast<int>((envelope_tag + count) % spare_tags);
    }
};

struct MpiError {
    int code;
};

class Network {
  public:
    struct Partner {
        int rank;
        bool above;
    };
    struct Schedule {
        int host, guest;  // -1 for none.
        std::vector<Partner> partners;
    };
    using Ready = std::function<bool()>;
    // Returns once `ready()` has been true, or throws. After that, MPI may still use the buffers.
    using Await = std::function<void(const Ready& ready, bool moving)>;
    // Throws if one of these ranks has recalled what it sent, and otherwise tells until when there
    // is no need to ask again. See _transport/recalls.py.
    using Vouch = std::function<Clock::time_point(const std::vector<int>& sources)>;
    using Merge = std::function<void(char* out, const char* low, const char* high)>;

    Network(const Mpi& library, Schedule schedule, Await await, Vouch vouch)
        : mpi(library),
          schedule_(std::move(schedule)),
          await_(std::move(await)),
          vouch_(std::move(vouch)) {}

    const Mpi mpi;

    // Merges the ranks' bodies in place, if all are on the lane with this digest.
    bool meet(std::uint64_t digest, char* body, std::size_t bytes, const Merge& merge);
    // `out` may be `x`.
    void allreduce(const Reducer& reducer, const char* x, char* out, std::size_t bytes);

    // These list messages for `flush`, which works through both lists in order, a window at a time.
    // That cannot deadlock if one order of all ranks' messages agrees with each of the lists.
    // Without a tag, a message is part of a collective.
    void send(int peer, const char* data, std::size_t bytes, int tag = -1) {
        add(sends_, peer, const_cast<char*>(data), bytes, tag);
    }
    void receive(int peer, char* room, std::size_t bytes, int tag = -1) {
        add(receives_, peer, room, bytes, tag);
    }
    // Starts the first window, so that it can travel while the caller does something else.
    void post();
    void flush();
    // For a call that has broken off: withdraws the receives that nothing has matched yet.
    void cancel();
    // Claims the peer's next message with this tag, if it has come. `take` must follow.
    bool probe(int peer, int tag);
    const std::vector<char>& take();
    // The ranks with which a message is on its way.
    std::vector<int> correspondents() const;

  private:
    struct alignas(16) Status {
        char fields[128];
    };
    struct Message {
        int peer, tag, bytes;
        char* data;
        Handle request;
    };
    struct Flow {
        bool finished() const { return completed == messages.size(); }

        std::vector<Message> messages;
        std::size_t posted = 0, completed = 0;
    };

    void hear(int peer);
    void halve(const Reducer& reducer, std::size_t round, const char* x, char* out,
               std::size_t bytes);
    void swap(int peer, const char* sent, std::size_t sent_bytes, char* room,
              std::size_t room_bytes);
    void add(Flow& flow, int peer, char* data, std::size_t bytes, int tag) const;
    template <class Start>
    void post(Flow& flow, Start start);
    bool advance(Flow& flow);
    bool done(Handle& request);

    const Schedule schedule_;
    const Await await_;
    const Vouch vouch_;
    Clock::time_point trusted_until_;
    std::vector<char> mine_, theirs_, scratch_;
    Flow sends_, receives_;
    Handle probed_ = 0;
};

}  // namespace mpicoll

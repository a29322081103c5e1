// One rank's view of the memory that a communicator's ranks on one node share.
//
// Each rank is the first to write to its region, so the pages lie on its own NUMA node. A region
// holds two slots for meetings, a ring to each peer, one ring, the cast, that all peers read, and a
// smaller ring to each rank for the mail of point-to-point calls. After the regions come the
// swap rings, one for each pair of ranks.
//
// To meet, a rank fills a slot and stamps it with the meeting's number. It cannot come back to that
// slot before it has seen all peers at the next meeting, and by then they have finished reading it.
// On a large node the ranks form groups: the first of each polls its members and raises a flag, and
// everyone polls those flags.
//
// A short input rides along with the slot, in its rank's *tray*, which is the slot's payload. But
// the two ranks of a pair have trays apart from their slots, and trade them at each meeting, so
// that each writes over the lines that it has just read, as in a swap ring.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/arena.h"
#include "engine/direct.h"
#include "engine/ring.h"

namespace mpicoll {

inline constexpr std::size_t payload_bytes = 4096;

// What a peer needs to make an array like this rank's.
struct Outline {
    std::int16_t type_num, ndim, kind;
    std::ptrdiff_t shape[8];
};

// A short payload arrives in the header's cache line. A longer one starts a line of its own,
// because vector loads that straddle lines in another core's cache are slow.
struct alignas(2 * line) Slot {
    std::atomic<std::uint32_t> meeting;
    std::uint32_t flags;
    std::uint64_t digest;
    std::uint64_t length, expected;
    char brief[32], payload[payload_bytes];
    Outline outline;
};

// Marks the digests of the native lane, which never equal those of the general path.
inline constexpr std::uint64_t lane_bit = std::uint64_t{1} << 63;

class Node {
  public:
    struct Shape {
        int size;
        std::size_t ring;  // The capacity of the cast, and at most of the other rings.
        int group;         // Ranks that one rank polls.

        std::size_t pair_ring() const;
        std::size_t mail_ring() const;
        std::size_t swap_ring() const;
        std::size_t control_bytes() const;
        std::size_t region_bytes() const;
        std::size_t segment_bytes() const;
    };

    // The memory starts out zero, and is `segment_bytes` long.
    Node(char* memory, int rank, Shape shape, bool crowded, float direct_handicap);

    const int rank, size;
    const bool crowded;

    Slot& next_slot() { return *peers_[rank].slots[(meeting_ + 1) & 1]; }
    void arrive() {
        Slot& slot = next_slot();
        slot.meeting.store(++meeting_, std::memory_order_release);
        polled_ = 0;
    }
    bool all_arrived() {
        while (polled_ < watched_.size() && has_arrived(watched_[polled_])) ++polled_;
        return polled_ == watched_.size();
    }
    std::vector<int> absent() const;
    // Takes back this rank's arrival at the current meeting, which must be its last.
    void withdraw();
    // Follows `all_arrived`, which from now on is false if a rank has withdrawn.
    bool all_stayed();
    const Slot& slot(int peer) const { return *peers_[peer].slots[meeting_ & 1]; }
    // A rank must have finished with its peers' trays before it fills the next one. It may not read
    // its own after it has arrived.
    char* next_tray() { return peers_[rank].trays[(meeting_ + 1) & 1]; }
    const char* tray(int peer) const { return peers_[peer].trays[meeting_ & 1]; }

    // `swapping`: both ranks send each other the same number of bytes in this job.
    Writer& to(int peer, bool swapping = false) { return peers_[peer].to[swapping]; }
    Reader& from(int peer, bool swapping = false) { return peers_[peer].from[swapping]; }
    Writer& cast() { return cast_; }
    Reader& cast_of(int peer) { return peers_[peer].cast; }
    Writer& mail_to(int peer) { return peers_[peer].mail_to; }
    Reader& mail_from(int peer) { return peers_[peer].mail_from; }
    // The status of the latest offer of a long message, which both ranks may change.
    Counter& offer_to(int peer) { return *peers_[peer].offer_to; }
    Counter& offer_from(int peer) { return *peers_[peer].offer_from; }

    void accept_arena(int peer, const ArenaOffer& offer);
    char* arena(int peer) const { return peers_[peer].arena.base(); }
    // Whether all peers have mapped this many bytes of this process's arena.
    bool arena_mapped(std::size_t bytes);

  private:
    struct Peer {
        Slot* slots[2];
        char* trays[2];
        Writer to[2], mail_to;
        Reader from[2], cast, mail_from;
        DirectSwap direct;
        PeerArena arena;
        Counter *offer_to, *offer_from, *mapped_by_me;
        const Counter* mapped_by_peer;
    };
    // Something to poll: a peer's slot, or a group's flag, which this rank may have to raise.
    struct Watched {
        int rank;
        Counter* flag;
    };

    bool has_arrived(const Watched& watched) const {
        if (!watched.flag)
            return slot(watched.rank).meeting.load(std::memory_order_acquire) == meeting_;
        if (watched.rank == rank) watched.flag->value.store(meeting_, std::memory_order_release);
        const auto raised = watched.flag->value.load(std::memory_order_acquire);
        return static_cast<std::int32_t>(raised - meeting_) >= 0;
    }

    std::vector<Peer> peers_;
    std::vector<Watched> watched_;
    Writer cast_;
    std::uint32_t meeting_ = 0;
    std::size_t polled_ = 0, arena_mapped_ = 0;
};

}  // namespace mpicoll

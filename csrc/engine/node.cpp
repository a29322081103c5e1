#include "engine/node.h"

#include <cstring>

namespace mpicoll {
namespace {

constexpr std::size_t page = 4096;
constexpr std::size_t most_swap_ring = 128 << 10;
constexpr std::size_t pair_budget = 4 << 20, mail_budget = 1 << 20, least_ring = 8 << 10;

struct Control {
    Slot slots[2];
    Counter group_flag, cast_written;
    char traded_tray[payload_bytes];
};

// What a rank tells one peer. The control block is followed by one for each rank.
struct Link {
    Counter written, read, cast_read, swap_written, swap_read, mail_written, mail_read, offer,
        arena_mapped;
    DirectNote direct;
};

std::size_t within_budget(std::size_t bytes, int count, std::size_t budget) {
    while (bytes > least_ring && bytes * count > budget) bytes /= 2;
    return bytes;
}

}  // namespace

std::size_t Node::Shape::pair_ring() const { return within_budget(ring, size - 1, pair_budget); }

std::size_t Node::Shape::mail_ring() const { return within_budget(ring / 2, size, mail_budget); }

std::size_t Node::Shape::swap_ring() const {
    return within_budget(std::min(ring / 2, most_swap_ring), size - 1, pair_budget);
}

std::size_t Node::Shape::control_bytes() const {
    return round_up(sizeof(Control) + size * sizeof(Link), page);
}

std::size_t Node::Shape::region_bytes() const {
    return control_bytes() + ring + (size - 1) * pair_ring() + size * mail_ring();
}

std::size_t Node::Shape::segment_bytes() const {
    return size * region_bytes() + size * (size - 1) / 2 * swap_ring();
}

Node::Node(char* memory, int rank, Shape shape, bool crowded, float direct_handicap)
    : rank(rank), size(shape.size), crowded(crowded), peers_(shape.size) {
    const std::size_t pair = shape.pair_ring();
    const auto region = [&](int owner) { return memory + owner * shape.region_bytes(); };
    const auto control = [&](int owner) { return reinterpret_cast<Control*>(region(owner)); };
    const auto link = [&](int owner, int peer) {
        return reinterpret_cast<Link*>(control(owner) + 1) + peer;
    };
    const auto cast_ring = [&](int owner) { return region(owner) + shape.control_bytes(); };
    const auto pair_ring = [&](int owner, int peer) {
        return cast_ring(owner) + shape.ring + (peer - (peer > owner)) * pair;
    };
    const std::size_t mail = shape.mail_ring();
    const auto mail_ring = [&](int owner, int peer) {
        return cast_ring(owner) + shape.ring + (size - 1) * pair + peer * mail;
    };

    std::memset(region(rank), 0, shape.control_bytes());  // The first touch places the pages.
    cast_ = Writer(cast_ring(rank), shape.ring, &control(rank)->cast_written);
    for (int p = 0; p < size; ++p) {
        Peer& peer = peers_[p];
        for (int turn : {0, 1}) {
            peer.slots[turn] = &control(p)->slots[turn];
            // Meeting 1 uses a rank's own tray, because its peer may still be clearing the other.
            peer.trays[turn] =
                size == 2 ? control(turn ? p : 1 - p)->traded_tray : peer.slots[turn]->payload;
        }
        Link *mine = link(rank, p), *theirs = link(p, rank);
        peer.mail_to = Writer(mail_ring(rank, p), mail, &mine->mail_written);
        peer.mail_to.follow(&theirs->mail_read, mail);
        peer.mail_from = Reader(mail_ring(p, rank), mail, &mine->mail_read, &theirs->mail_written);
        peer.offer_to = &mine->offer;
        peer.offer_from = &theirs->offer;
        if (p == rank) continue;
        peer.to[0] = Writer(pair_ring(rank, p), pair, &mine->written);
        peer.to[0].follow(&theirs->read, pair);
        peer.from[0] = Reader(pair_ring(p, rank), pair, &mine->read, &theirs->written);
        const int low = std::min(rank, p), high = std::max(rank, p);
        const std::size_t swap = shape.swap_ring(), half = swap / 2;
        char* shared = region(size) + (high * (high - 1) / 2 + low) * swap;
        peer.to[1] = Writer(shared, swap, &mine->swap_written, rank == low ? 0 : half);
        peer.to[1].follow(&mine->swap_read, half);
        peer.from[1] =
            Reader(shared, swap, &mine->swap_read, &theirs->swap_written, p == low ? 0 : half);
        peer.direct.link(&mine->direct, &theirs->direct, direct_handicap);
        peer.to[1].direct = peer.from[1].direct = &peer.direct;
        peer.cast = Reader(cast_ring(p), shape.ring, &mine->cast_read, &control(p)->cast_written);
        cast_.follow(&theirs->cast_read, shape.ring);
        peer.mapped_by_me = &mine->arena_mapped;
        peer.mapped_by_peer = &theirs->arena_mapped;
    }

    const bool grouped = size > shape.group;
    const int first = rank - rank % shape.group;
    if (!grouped || rank == first) {
        for (int p = first; p < std::min(first + shape.group, size); ++p)
            if (p != rank) watched_.push_back({p, nullptr});
    }
    if (grouped) {
        // A rank's own group comes first, so that it raises that flag before it waits for others.
        watched_.push_back({first, &control(first)->group_flag});
        for (int p = 0; p < size; p += shape.group)
            if (p != first) watched_.push_back({p, &control(p)->group_flag});
    }
}

std::vector<int> Node::absent() const {
    std::vector<int> ranks;
    for (const Watched& watched : watched_)
        if (watched.rank != rank && !has_arrived(watched)) ranks.push_back(watched.rank);
    return ranks;
}

void Node::withdraw() {
    peers_[rank].slots[meeting_ & 1]->meeting.store(meeting_ - 2, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
}

bool Node::all_stayed() {
    std::atomic_thread_fence(std::memory_order_acquire);
    for (int p = 0; p < size; ++p)
        if (p != rank && !has_arrived({p, nullptr})) watched_.push_back({p, nullptr});
    return all_arrived();
}

void Node::accept_arena(int peer, const ArenaOffer& offer) {
    PeerArena& arena = peers_[peer].arena;
    arena.accept(offer);
    peers_[peer].mapped_by_me->value.store(arena.bytes(), std::memory_order_release);
}

bool Node::arena_mapped(std::size_t bytes) {
    if (bytes > arena_mapped_) {
        std::uint64_t least = own_arena.offer.bytes;
        for (int p = 0; p < size; ++p) {
            if (p == rank) continue;
            least =
                std::min(least, peers_[p].mapped_by_peer->value.load(std::memory_order_acquire));
        }
        arena_mapped_ = least;
    }
    return bytes <= arena_mapped_;
}

}  // namespace mpicoll

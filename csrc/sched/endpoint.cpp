#include "sched/endpoint.h"

#include <algorithm>
#include <cstring>

namespace mpicoll {
namespace {

// A rank's queues to all its neighbours together stay near the budget, and so do those of a node.
constexpr std::size_t queue_budget = 1 << 20, node_budget = 32 << 20;
constexpr std::size_t least_queue = 2 << 10, most_queue = 128 << 10;
constexpr std::size_t most_eager_near = 16 << 10;
// Packets to a far rank share an MPI message up to this size. Messages in flight, to one rank.
constexpr std::size_t full_batch = 96 << 10, most_in_flight = 8;
constexpr std::size_t length_bytes = 16;  // Before each packet of a batch.
constexpr std::size_t most_spares = 64, most_reported = 8;
constexpr int packets_per_poll = 64;

struct Spill {
    Block descriptor, block;
    std::uint64_t bytes;
};

template <class Item, class Test>
void erase_if(std::vector<Item>& items, Test test) {
    items.erase(std::remove_if(items.begin(), items.end(), test), items.end());
}

}  // namespace

Endpoint::Endpoint(int rank, std::vector<int> local_ranks, std::unique_ptr<Pool> shared,
                   std::optional<Mpi> mpi, bool oversubscribed, Tuning tuning)
    : rank(rank),
      pool(std::move(shared)),
      mpi(mpi),
      oversubscribed(oversubscribed),
      tuning(tuning),
      local_ranks_(std::move(local_ranks)),
      links_(local_ranks_.size()) {
    if (pool) {
        descriptors.emplace(*pool), boards.emplace(*pool);
        by_local_rank_.resize(pool->size);
        const int shift = log2_up(pool->size);
        const std::size_t budget = std::min(queue_budget, node_budget >> shift);
        queue_bytes_ = std::clamp(budget >> shift, least_queue, most_queue);
        eager_near_ = std::min(most_eager_near, queue_bytes_ / 4);
        bell_ = &pool->member(pool->local_rank).bell;
    }
    for (int other = 0; other < static_cast<int>(local_ranks_.size()); ++other) {
        if (near(other)) by_local_rank_[local_ranks_[other]] = other;
        else networked |= other != rank;
    }
}

Endpoint::~Endpoint() {
    for (Arrival* arrival : early_) delete arrival;
}

Link& Endpoint::connect(int other) {
    Link& made = *(links_[other] = std::make_unique<Link>());
    made.rank = other, made.neighbor.local_rank = local_ranks_[other];
    if (made.near()) made.bell = &pool->member(made.neighbor.local_rank).bell;
    return made;
}

void Endpoint::send(int other, const Envelope& envelope, std::initializer_list<Span> spans,
                    Cursor* rest, Waiter& waiter) {
    std::size_t bytes = sizeof envelope + (rest ? rest->left() : 0);
    for (const Span& span : spans) bytes += span.bytes;
    const auto fill = [&](char* packet, Stores stores = Stores::cached) {
        std::memcpy(packet, &envelope, sizeof envelope);
        packet += sizeof envelope;
        for (const Span& span : spans)
            if (span.bytes)
                std::memcpy(std::exchange(packet, packet + span.bytes), span.data, span.bytes);
        if (rest) rest->read(packet, rest->left(), stores);
    };

    Link& to = link(other);
    if (other == rank) {
        Arrival& arrival = new_arrival(to, bytes);
        fill(arrival.packet);
        return route(arrival);
    }
    if (!to.near()) return fill(reserve(to, bytes, waiter));

    if (bytes > queue_bytes_ / 3) {
        descriptors->collect();
        const Spill spill{pool->take(sizeof(Descriptor) + sizeof(Descriptor::Reply)),
                          pool->take(bytes), bytes};
        new (&reinterpret_cast<Descriptor*>(pool->at(spill.descriptor))->reply(0))
            Descriptor::Reply{};
        descriptors->add(spill.descriptor, spill.block, 1, nullptr);
        fill(pool->at(spill.block));
        Envelope outer{};
        outer.group = envelope.group, outer.protocol = Envelope::spilled;
        const Span where{reinterpret_cast<const char*>(&spill), sizeof spill};
        return send(other, outer, {where}, nullptr, waiter);
    }
    if (!to.writer) {
        const Block block = pool->take_new(queue_bytes_);
        const std::uint64_t secret = mix(pool->member(pool->local_rank).token, block) | 1ULL << 63;
        to.writer = QueueWriter(pool->at(block), queue_bytes_, secret);
        pool->queue(pool->local_rank, to.neighbor.local_rank)
            .store(block, std::memory_order_release);
        pool->member(to.neighbor.local_rank).queues.value.fetch_add(1, std::memory_order_release);
    }
    char* room = to.backlog.empty() ? to.writer.reserve(bytes) : nullptr;
    if (!room) return fill(reserve(to, bytes, waiter));
    to.neighbor.stores.write(rest ? rest->left() : 0, [&](Stores stores) { fill(room, stores); });
    to.writer.commit(bytes);
    ++to.sent;
    to.ring();
}

// Room in the link's backlog.
char* Endpoint::reserve(Link& link, std::size_t bytes, Waiter& waiter) {
    auto& backlog = link.backlog;
    const std::size_t span = length_bytes + round_up(bytes, 16);
    if (link.near() || backlog.size() == link.in_flight ||
        backlog.back().bytes.size() + span > full_batch) {
        if (spare_batches_.empty()) spare_batches_.emplace_back();
        backlog.push_back(std::move(spare_batches_.back()));
        spare_batches_.pop_back();
    }
    Link::Batch& batch = backlog.back();
    batch.bytes.resize(batch.bytes.size() + span);
    batch.waiters.push_back(&waiter);
    ++waiter.unsent, ++link.sent;
    if (!std::exchange(link.busy, true)) busy_.push_back(&link);
    char* start = batch.bytes.data() + batch.bytes.size() - span;
    std::memcpy(start, &bytes, sizeof bytes);
    return start + length_bytes;
}

bool Endpoint::flush_links() {
    bool moved = false;
    for (Link* link : busy_) moved |= link->near() ? flush_queue(*link) : flush_network(*link);
    if (moved) erase_if(busy_, [](Link* link) { return !(link->busy = !link->backlog.empty()); });
    return moved;
}

bool Endpoint::flush_queue(Link& link) {
    for (bool moved = false;; moved = true) {
        if (link.backlog.empty()) return moved;
        const char* packet = link.backlog.front().bytes.data();
        std::size_t bytes;
        std::memcpy(&bytes, packet, sizeof bytes);
        char* room = link.writer.reserve(bytes);
        if (!room) return link.ring(), moved;  // It may have ended a lap.
        std::memcpy(room, packet + length_bytes, bytes);
        link.writer.commit(bytes);
        link.ring();
        retire(link);
    }
}

bool Endpoint::flush_network(Link& link) {
    for (bool moved = false;; moved = true) {
        for (; link.in_flight < std::min(link.backlog.size(), most_in_flight); ++link.in_flight) {
            Link::Batch& batch = link.backlog[link.in_flight];
            batch.request =
                mpi->send(batch.bytes.data(), batch.bytes.size(), link.rank, Mpi::packet_tag);
        }
        if (!link.in_flight || !mpi->done(link.backlog.front().request)) return moved;
        --link.in_flight;
        retire(link);
    }
}

void Endpoint::retire(Link& link) {
    Link::Batch& batch = link.backlog.front();
    for (Waiter* waiter : batch.waiters)
        if (!--waiter->unsent) waiter->wake();
    batch.bytes.clear(), batch.waiters.clear();
    if (spare_batches_.size() < most_spares && batch.bytes.capacity() <= 2 * full_batch)
        spare_batches_.push_back(std::move(batch));
    link.backlog.pop_front();
}

bool Endpoint::has_unsent(int other, const Waiter& waiter) const {
    if (!links_[other]) return false;
    for (const Link::Batch& batch : links_[other]->backlog)
        if (std::count(batch.waiters.begin(), batch.waiters.end(), &waiter)) return true;
    return false;
}

bool Endpoint::poll() {
    const bool moved = pool && poll_queues();
    return (networked && poll_network()) || moved;
}

bool Endpoint::poll_queues() {
    if (pool->member(pool->local_rank).queues.get() > readable_.size()) {
        for (int local = 0; local < pool->size; ++local) {
            const Block block =
                pool->queue(local, pool->local_rank).load(std::memory_order_acquire);
            if (!block || link(by_local_rank_[local]).reader) continue;
            Link& from = *readable_.emplace_back(&link(by_local_rank_[local]));
            from.reader = QueueReader(pool->at(block), size_of(block));
        }
    }
    bool moved = false;
    for (Link* from : readable_) {
        if (!from->reader.ready()) continue;
        int packets = packets_per_poll;
        do from->reader.pop([&](const char* packet, std::size_t n) { accept(*from, packet, n); });
        while (--packets && from->reader.ready());
        if (from->reader.relieves()) from->ring();
        moved = true;
    }
    return moved;
}

// MPI may need its sender's help with a long batch. Only later ones from that rank wait for it.
bool Endpoint::poll_network() {
    bool moved = false;
    for (Mpi::Probed probed; !moved && mpi->probe(probed);) {
        Link& from = link(probed.source);
        const std::size_t bytes = probed.bytes;
        std::unique_ptr<Arrival> room(&new_arrival(from, bytes));
        MpiHandle request = mpi->receive(room->packet, probed);
        if (!from.arriving && mpi->done(request)) {
            unpack(from, std::move(room), bytes);
        } else {
            incoming_.push_back({&from, request, bytes, std::move(room)});
            ++from.arriving;
        }
        moved = true;
    }
    std::vector<const Link*> blocked;
    for (auto each = incoming_.begin(); each != incoming_.end();) {
        if (std::count(blocked.begin(), blocked.end(), each->link) || !mpi->done(each->request)) {
            blocked.push_back(each++->link);
            continue;
        }
        --each->link->arriving;
        Incoming arrived = std::move(*each);
        each = incoming_.erase(each);
        unpack(*arrived.link, std::move(arrived.room), arrived.bytes);
        moved = true;
    }
    return moved;
}

// The last packet, which is most often the only one, stays where it is.
void Endpoint::unpack(Link& link, std::unique_ptr<Arrival> batch, std::size_t bytes) {
    for (const char* end = batch->packet + bytes;;) {
        std::size_t length;
        std::memcpy(&length, batch->packet, sizeof length);
        char* next = (batch->packet += length_bytes) + round_up(length, 16);
        if (next == end) break;
        accept(link, std::exchange(batch->packet, next), length);
    }
    ++link.received;
    route(*batch.release());
}

Arrival& Endpoint::new_arrival(Link& link, std::size_t bytes) {
    std::unique_ptr<Arrival> arrival;
    if (spare_arrivals_.empty()) arrival = std::make_unique<Arrival>();
    else arrival = std::move(spare_arrivals_.back()), spare_arrivals_.pop_back();
    if (arrival->capacity < bytes) {
        arrival->data.reset(new char[bytes]);
        arrival->capacity = bytes;
    }
    arrival->packet = arrival->data.get(), arrival->link = link.rank;
    return *arrival.release();
}

void Endpoint::accept(Link& link, const char* packet, std::size_t bytes) {
    const auto& envelope = *reinterpret_cast<const Envelope*>(packet);
    if (envelope.protocol == Envelope::spilled) {
        Spill spill;
        std::memcpy(&spill, envelope.body(), sizeof spill);
        accept(link, pool->at(spill.block), spill.bytes);
        ShmOffer entry{};
        entry.descriptor = spill.descriptor;
        return ShmReceive::decline(*pool, entry);
    }
    Arrival& arrival = new_arrival(link, bytes);
    copy_bytes(arrival.packet, packet, bytes);
    ++link.received;
    route(arrival);
}

Arrival& Endpoint::make_arrival(int other, const Envelope& envelope, const char* data) {
    Arrival& arrival = new_arrival(link(other), sizeof envelope + envelope.bytes);
    std::memcpy(arrival.packet, &envelope, sizeof envelope);
    copy_bytes(arrival.packet + sizeof envelope, data, envelope.bytes);
    return arrival;
}

bool Endpoint::is_from_failed_cell(const Arrival& arrival) const {
    const Envelope& envelope = arrival.envelope();
    return envelope.stamped &&
           std::count(failed_cells_.begin(), failed_cells_.end(), envelope.stamp().running);
}

void Endpoint::enter_cell(std::uint64_t running, std::vector<std::uint64_t> failed) {
    running_cell_ = running, failed_cells_ = std::move(failed);
    for (const auto& [group, matcher] : groups_)
        matcher->remove_unexpected([&](Arrival& arrival) {
            return is_from_failed_cell(arrival) && (discard(arrival), true);
        });
    for (Arrival* arrival : std::exchange(early_, {})) route(*arrival);
}

void Endpoint::route(Arrival& arrival) {
    if (arrival.envelope().stamped) {
        if (is_from_failed_cell(arrival)) return discard(arrival);
        if (running_cell_ && arrival.envelope().stamp().failed == running_cell_)
            return early_.push_back(&arrival);
    }
    const std::uint64_t group = arrival.envelope().group;
    if (!latest_.second || latest_.first != group) {
        const auto found = groups_.find(group);
        if (found == groups_.end())
            return expected_groups_ ? early_.push_back(&arrival) : discard(arrival);
        latest_ = *found;
    }
    latest_.second->deliver(arrival);
}

void Endpoint::attach(std::uint64_t group, Matcher& matcher) {
    groups_[group] = &matcher;
    for (Arrival* arrival : std::exchange(early_, {})) route(*arrival);
}

void Endpoint::detach(std::uint64_t group, Matcher& matcher) {
    groups_.erase(group);
    latest_ = {};
    matcher.remove_unexpected([&](Arrival& arrival) { return discard(arrival), true; });
}

void Endpoint::forget(const Waiter& waiter) {
    for (Link* link : busy_)
        for (Link::Batch& batch : link->backlog)
            erase_if(batch.waiters, [&](const Waiter* each) { return each == &waiter; });
}

// A peer can finish making a communicator, and use it, only while this rank is making it too.
void Endpoint::expect_group(bool expected) {
    expected_groups_ += expected ? 1 : -1;
    for (Arrival* arrival : std::exchange(early_, {})) route(*arrival);
}

void Endpoint::recycle(Arrival& arrival) {
    if (spare_arrivals_.size() < most_spares && arrival.capacity <= full_batch)
        spare_arrivals_.emplace_back(&arrival);
    else delete &arrival;
}

void Endpoint::discard(Arrival& arrival) {
    const Envelope& envelope = arrival.envelope();
    if (envelope.tag >= 0 && ++unreceived_count <= most_reported)
        unreceived.push_back({envelope.group, envelope.source, envelope.tag});
    if (envelope.protocol == Envelope::shm)
        ShmReceive::decline(*pool, *reinterpret_cast<const ShmOffer*>(envelope.body()));
    recycle(arrival);
}

}  // namespace mpicoll

#include "sched/transfers.h"

#include <algorithm>
#include <cstring>

namespace mpicoll {
namespace {

// Messages to one rank that may stream before they are matched, and again after they are cleared.
constexpr int most_unmatched = 4, most_cleared = 8;
// The rings, and the chunks for MPI, of one round together stay near these budgets. So do the rings
// of all ranks of a node.
constexpr std::size_t ring_budget = 4 << 20, node_budget = 64 << 20;
constexpr std::size_t least_ring = 8 << 10, least_swap_ring = 16 << 10, swap_ring = 64 << 10;
constexpr std::size_t chunk_budget = 4 << 20, least_chunk = 64 << 10, trailing_chunk = 1 << 20;

struct FarOffer {
    std::uint64_t number;
    MpiOffer offer;
};

template <class T>
Span span_of(const T& value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T body_of(const Arrival& arrival) {
    T value;
    std::memcpy(&value, arrival.envelope().body(), sizeof value);
    return value;
}

Envelope envelope_for(const Owner& owner, const Outgoing& outgoing, std::size_t bytes,
                      Envelope::Protocol protocol) {
    auto envelope = Envelope::of_data(owner.group->id, outgoing.tag, bytes, owner.group->rank);
    envelope.protocol = protocol;
    envelope.described_units = outgoing.description.bytes / 16;
    envelope.object = outgoing.object, envelope.stamped = outgoing.stamped;
    return envelope;
}

void signal(const Owner& owner, int peer, std::uint64_t number, tags::Step step) {
    send_eagerly(owner, peer, {tags::rendezvous(number, step)}, {});
}

void withdraw(const Owner& owner, std::optional<Posted>& posted) {
    if (!posted) return;
    owner.group->matcher.cancel(*posted);
    if (posted->arrival) owner.endpoint().recycle(*posted->arrival);
    posted.reset();
}

}  // namespace

void send_eagerly(const Owner& owner, int peer, const Outgoing& outgoing, Cursor data) {
    owner.endpoint().send(owner.group->topology->members[peer],
                          envelope_for(owner, outgoing, data.size(), Envelope::eager),
                          {outgoing.description}, data.size() ? &data : nullptr, *owner.waiter);
}

Sender::Sender(const Owner& owner, const int* peers, int count, const Outgoing& outgoing,
               Cursor from)
    : data(from), owner_(owner), peers_(peers), count_(count), outgoing_(outgoing) {
    Endpoint& endpoint = owner.endpoint();
    Link& link = owner.group->link(*peers);
    const bool late_message = outgoing.trails && outgoing.description.bytes;
    if (data.size() <= endpoint.eager_limit(link.rank) && count == 1 && !late_message) return;
    if (endpoint.descriptors) endpoint.descriptors->collect();
    number_ = ++endpoint.rendezvous;
    if (!outgoing.description.bytes || !crowded(link)) {
        offer();
        return;
    }
    announce(*peers, Envelope::deferred, span_of(number_));
    owner.group->matcher.post(clearance_.emplace(*owner.waiter, Posted::array), *peers,
                              tags::rendezvous(number_, tags::clear_to_send));
}

Sender::~Sender() {
    withdraw(owner_, clearance_);
    owner_.endpoint().mpi_streams -= far_;
    if (auto& swap = owner_.group->link(*peers_).swap; swap.first == owner_.waiter) swap = {};
}

bool Sender::crowded(Link& link) const {
    return (link.near() ? link.neighbor.unreceived : link.tags.in_use()) >= most_unmatched;
}

bool Sender::in_heap(const Endpoint& endpoint, const Outgoing& outgoing, const Cursor& data) {
    return outgoing.may_lend && data.flat() && endpoint.heap.holds(data.flat(), data.size());
}

Way Sender::choose_way(const Link& link) const {
    const Endpoint& endpoint = owner_.endpoint();
    if (count_ > 1 || !outgoing_.may_lend || !data.flat()) return Way::ring;
    const auto usable = [&](Way way) { return !link.neighbor.refuses[static_cast<int>(way)]; };
    // A message that fits its ring is done without its receiver.
    if (outgoing_.description.bytes && !outgoing_.answered && data.size() <= swap_ring * 2)
        return Way::ring;
    if (in_heap(endpoint, outgoing_, data) && usable(Way::heap)) return Way::heap;
    return outgoing_.direct && usable(Way::direct) ? Way::direct : Way::ring;
}

void Sender::offer() {
    Endpoint& endpoint = owner_.endpoint();
    Link& link = owner_.group->link(*peers_);
    const int shift = log2_up(outgoing_.streams);
    if (!link.near()) {
        std::size_t chunk = std::max(chunk_budget >> shift, least_chunk);
        // A pipeline through all ranks takes a chunk's time for each to fill.
        const std::size_t share = std::size_t{1} << log2_up(data.size() / owner_.group->size + 1);
        if (outgoing_.trails)
            chunk = std::min({chunk, trailing_chunk, std::max(share, least_chunk)});
        auto stream = std::make_unique<MpiSend>(*endpoint.mpi, link.rank, link.tags, data, chunk);
        const FarOffer offer{number_, stream->offer};
        acknowledges_ = offer.offer.needs_acknowledgement;
        stream_ = std::move(stream), far_ = true, ++endpoint.mpi_streams;
        return announce(*peers_, Envelope::mpi, span_of(offer));
    }
    const bool may_swap = outgoing_.answered && !outgoing_.trails && count_ == 1;
    // A swap gains from its second lap on, so a short one has a short ring.
    const std::size_t quarter = std::size_t{1} << log2_up(data.size() / 4 + 1) >> 1;
    const std::size_t longest =
        may_swap ? std::clamp(quarter, least_swap_ring, swap_ring) : endpoint.tuning.ring;
    const std::size_t budget = std::min(ring_budget, node_budget >> log2_up(endpoint.pool->size));
    const std::size_t ring = std::min(std::max(budget >> shift, least_ring), longest);
    int* counted = outgoing_.description.bytes ? &link.neighbor.unreceived : nullptr;
    auto* stream = new ShmSend(*endpoint.descriptors, link.neighbor, count_, data, choose_way(link),
                               ring, endpoint.heap, counted);
    stream_.reset(stream);
    if (may_swap && stream->offer.way == Way::ring)
        stream->may_swap = true, link.swap = {owner_.waiter, stream};
    for (ShmOffer offer = stream->offer; offer.reader < std::uint32_t(count_); ++offer.reader)
        announce(peers_[offer.reader], Envelope::shm, span_of(offer));
}

void Sender::announce(int peer, Envelope::Protocol protocol, Span body) {
    owner_.endpoint().send(owner_.group->topology->members[peer],
                           envelope_for(owner_, outgoing_, data.size(), protocol),
                           {outgoing_.description, body}, nullptr, *owner_.waiter);
}

bool Sender::step(std::size_t available) {
    if (clearance_) {
        if (clearance_->pending()) return false;
        withdraw(owner_, clearance_);
        outgoing_.tag = tags::rendezvous(number_, tags::cleared);
        outgoing_.description = {}, outgoing_.object = outgoing_.stamped = false;
        if (owner_.endpoint().descriptors) owner_.endpoint().descriptors->collect();
        return offer(), true;
    }
    if (!stream_) {
        if (available < data.size()) return false;
        send_eagerly(owner_, *peers_, outgoing_, data);
        return finished_ = true;
    }
    // Two steps fill a ring that swaps, from where refills take over.
    const bool moved = stream_->done < data.size() && stream_->push(available);
    if (moved && stream_->done < data.size()) stream_->push(available);
    for (int i = 0; moved && !far_ && i < count_; ++i) owner_.group->link(peers_[i]).ring();
    if (stream_->done < data.size()) return moved;
    if (acknowledges_) signal(owner_, *peers_, number_, tags::acknowledgement);
    return finished_ = true;
}

bool Sender::help() {
    if (!stream_ || finished_ || !stream_->help()) return false;
    return owner_.group->link(*peers_).ring(), true;
}

void Sender::list_awaited(std::vector<int>& ranks) const {
    if (!finished_) ranks.insert(ranks.end(), peers_, peers_ + count_);
}

Receiver::Receiver(const Owner& owner, int source, Tag tag, Posted::Wants wants)
    : owner_(owner), source_(source), in_line_(owner.waiter) {
    owner.group->matcher.post(posted_.emplace(*owner.waiter, wants), source, tag);
}

Receiver::~Receiver() {
    Arrival* unread = stage_ != Stage::flowing ? std::exchange(posted_->arrival, nullptr) : nullptr;
    if (unread) owner_.endpoint().discard(*unread);
    withdraw(owner_, posted_);
    in_line_.unlink();
    owner_.endpoint().mpi_streams -= far_;
    if (cleared_) --link_->cleared;
    if (Waiter* next = link_ ? link_->uncleared.front() : nullptr) next->wake();
}

void Receiver::post(Tag tag) {
    withdraw(owner_, posted_);
    owner_.group->matcher.post(posted_.emplace(*owner_.waiter, Posted::array), source_, tag);
}

bool Receiver::advance(std::size_t bytes, bool& moved) {
    const Arrival& arrival = *posted_->arrival;
    const Envelope& envelope = arrival.envelope();
    if (envelope.bytes != bytes) throw Fault{Fault::garbled};
    source_ = envelope.source;
    if (envelope.protocol == Envelope::eager) {
        eager_ = {envelope.body(), bytes};
        stage_ = Stage::flowing;
        return moved = true;
    }
    Endpoint& endpoint = owner_.endpoint();
    link_ = &endpoint.link(arrival.link);
    if (envelope.protocol == Envelope::deferred) {
        if (stage_ == Stage::matching)
            link_->uncleared.push_back(in_line_), stage_ = Stage::in_line;
        if (link_->cleared == most_cleared || link_->uncleared.front() != owner_.waiter)
            return false;
        in_line_.unlink();
        if (Waiter* next = link_->uncleared.front()) next->wake();
        cleared_ = true, ++link_->cleared, stage_ = Stage::cleared;
        number_ = body_of<std::uint64_t>(arrival);
        signal(owner_, source_, number_, tags::clear_to_send);
        post(tags::rendezvous(number_, tags::cleared));
        moved = true;
        return false;
    }
    if (envelope.protocol == Envelope::shm) {
        ShmSend* reply = link_->swap.first == owner_.waiter ? link_->swap.second : nullptr;
        stream_.reset(near_ = new ShmReceive(*endpoint.pool, link_->neighbor,
                                             body_of<ShmOffer>(arrival), bytes, reply));
        link_->ring();
    } else {
        const auto [number, offer] = body_of<FarOffer>(arrival);
        stream_ = std::make_unique<MpiReceive>(*endpoint.mpi, link_->rank, offer, bytes);
        far_ = true, ++endpoint.mpi_streams;
        if ((awaits_acknowledgement_ = offer.needs_acknowledgement))
            post(tags::rendezvous(number, tags::acknowledgement));
    }
    stage_ = Stage::flowing;
    return moved = true;
}

bool Receiver::fill(Cursor& into) {
    const bool moved = stream_->fill(into);
    if (moved && near_) link_->ring();
    return moved;
}

void Receiver::consume(std::size_t bytes) {
    if (!stream_) {
        eager_.data += bytes, eager_.bytes -= bytes;
        return;
    }
    stream_->consume(bytes);
    if (near_) link_->ring();
}

bool Receiver::acknowledged() { return !awaits_acknowledgement_ || !posted_->pending(); }

void Receiver::list_awaited(std::vector<int>& ranks) const {
    if (awaits_acknowledgement_ && !posted_->pending()) return;
    if (source_ != any_source) return ranks.push_back(source_);
    for (int rank = 0; rank < owner_.group->size; ++rank)
        if (rank != owner_.group->rank) ranks.push_back(rank);
}

}  // namespace mpicoll

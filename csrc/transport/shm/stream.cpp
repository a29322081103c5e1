#include "transport/shm/stream.h"

#include <sys/uio.h>

#include <algorithm>

#include "base/fault.h"

namespace mpicoll {
namespace {

constexpr std::size_t least_step = 4 << 10, usual_step = 32 << 10;
constexpr std::size_t direct_step = 2 << 20, bounced_step = 128 << 10;
constexpr auto acquire = std::memory_order_acquire, release = std::memory_order_release,
               relaxed = std::memory_order_relaxed;

bool read_process(pid_t pid, const void* from, void* into, std::size_t bytes) {
    const iovec local{into, bytes}, remote{const_cast<void*>(from), bytes};
    return process_vm_readv(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

bool write_process(pid_t pid, const void* from, void* into, std::size_t bytes) {
    const iovec local{const_cast<void*>(from), bytes}, remote{into, bytes};
    return process_vm_writev(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

// Whether the pid is still that of its rank. Yama and seccomp may forbid all direct reads, too.
bool has_its_pid(const Pool::Member& member) {
    std::uint64_t found = 0;
    return read_process(member.pid, member.token_address, &found, sizeof found) &&
           found == member.token;
}

std::uint32_t units_in(std::size_t bytes) { return (bytes + Claims::unit - 1) / Claims::unit; }

// Takes half of what is left for one side, so that both end together. Gives the units taken.
std::uint32_t claim(std::atomic<Claims>& shared, std::uint32_t Claims::* side, std::size_t size,
                    Claims& claims) {
    for (claims = shared.load(relaxed);;) {
        const std::uint32_t left = units_in(size) - claims.front - claims.back;
        const std::uint32_t units = left < 4 ? left : std::min(left / 2, units_in(direct_step));
        Claims more = claims;
        more.*side += units;
        if (!units || shared.compare_exchange_weak(claims, more)) return claims = more, units;
    }
}

}  // namespace

void OpenDescriptors::add(Block descriptor, Block ring, std::size_t readers, int* counted) {
    descriptors_.push_back({descriptor, ring, readers, counted});
}

void OpenDescriptors::collect() {
    const auto returned = [&](Entry& entry) {
        auto* descriptor = reinterpret_cast<Descriptor*>(pool.at(entry.descriptor));
        while (entry.readers && descriptor->reply(entry.readers - 1).released.load(acquire))
            --entry.readers;
        if (entry.readers) return false;
        pool.give_back(entry.descriptor);
        if (entry.ring) pool.give_back(entry.ring);
        if (entry.counted) --*entry.counted;
        return true;
    };
    auto kept = descriptors_.begin();
    for (Entry& entry : descriptors_)
        if (!returned(entry)) *kept++ = entry;
    descriptors_.erase(kept, descriptors_.end());
}

ShmSend::ShmSend(OpenDescriptors& descriptors, Neighbor& first_reader, std::size_t readers,
                 Cursor& from, Way way, std::size_t ring_bytes, const OwnHeap& heap, int* counted)
    : offer{},
      may_swap(false),
      descriptors_(descriptors),
      neighbor_(first_reader),
      from_(from),
      readers_(readers),
      size_(from.size()),
      capacity_(std::min(ring_bytes, std::size_t{1} << log2_up(std::max(size_, least_step)))),
      limit_(capacity_),
      counted_(counted) {
    // Short transfers go in several steps too, so that reading overlaps writing. Strided ones go in
    // long steps, which use more of each cache line that they touch.
    step_ = std::clamp(round_up(size_ / 4, line), least_step, (from.flat() ? 1 : 4) * usual_step);
    step_ = std::min(step_, capacity_ / 2);

    offer.way = way;
    offer.descriptor =
        descriptors.pool.take(sizeof(Descriptor) + readers * sizeof(Descriptor::Reply));
    descriptor_ = new (descriptors.pool.at(offer.descriptor)) Descriptor{};
    for (std::size_t i = 0; i < readers; ++i) new (&descriptor_->reply(i)) Descriptor::Reply{};
    if (way == Way::ring) take_ring();
    else if (way == Way::heap) offer.address = heap.offset(from.flat()), offer.heap = heap.name;
    else offer.address = reinterpret_cast<std::uintptr_t>(from.flat());
    if (counted) ++*counted;
}

ShmSend::~ShmSend() { descriptors_.add(offer.descriptor, offer.ring, readers_, counted_); }

void ShmSend::take_ring() {
    ring_ = descriptors_.pool.at(offer.ring = descriptors_.pool.take(capacity_));
}

bool ShmSend::push(std::size_t available) {
    if (!ring_) return lend(available);
    std::size_t bytes = std::min({available - done, step_, capacity_ - (done & (capacity_ - 1))});
    if (limit_ - done < bytes) bytes = std::min(bytes, room());
    // Whole lines, so that none is in use on both sides at once, and no number is cut.
    if (done + bytes < size_) bytes -= bytes % line;
    if (!bytes) return false;
    char* into = place();
    if (from_.flat() && !swapped_) neighbor_.stores.copy(into, from_.take(bytes), bytes);
    else neighbor_.stores.write(bytes, [&](Stores stores) { from_.read(into, bytes, stores); });
    publish(bytes);
    return true;
}

bool ShmSend::lend(std::size_t available) {
    const Descriptor::Reply& reply = descriptor_->reply(0);
    const bool refused = reply.refused.load(acquire);
    const std::size_t read = reply.read.load(acquire);
    const bool moved = refused || read != done || available != lent_;
    done = read;
    if (refused) {
        neighbor_.refuses[static_cast<int>(offer.way)] = true;
        from_.take(done);
        limit_ = done + capacity_;
        take_ring();
        descriptor_->written.store(done, relaxed);
        descriptor_->fallback.store(offer.ring, release);
    } else if (available != lent_) {
        descriptor_->written.store(lent_ = available, release);
    }
    return moved;
}

bool ShmSend::help() {
    Descriptor::Reply& reply = descriptor_->reply(0);
    char* target = ring_ || neighbor_.unwritable ? nullptr : reply.target.load(acquire);
    Claims claims;
    const std::uint32_t units = target ? claim(reply.claims, &Claims::back, size_, claims) : 0;
    if (!units) return false;
    const std::size_t start = (units_in(size_) - claims.back) * Claims::unit;
    const std::size_t bytes = std::min(units * Claims::unit, size_ - start);
    // The pid is tried every time, because a write to another process would do harm.
    const Pool::Member& member = descriptors_.pool.member(neighbor_.local_rank);
    if (has_its_pid(member) &&
        write_process(member.pid, from_.flat() + start, target + start, bytes)) {
        bytes_written_directly.fetch_add(bytes, relaxed);
        reply.helped.store(claims.back, release);
    } else {
        neighbor_.unwritable = true;
        while (!reply.claims.compare_exchange_weak(claims, {claims.front, claims.back - units})) {
        }
    }
    return true;
}

std::size_t ShmSend::room() {
    if (may_swap) decide_on_swap();
    if (may_swap) return limit_ - done;
    std::uint64_t slowest = swapped_ ? partner_->read_ : done;
    for (std::size_t i = 0; i < readers_ && !swapped_; ++i)
        slowest = std::min(slowest, descriptor_->reply(i).read.load(acquire));
    limit_ = slowest + capacity_;
    return limit_ - done;
}

// Both ranks swap if each has named the other's descriptor. The peer may name one that this rank
// has yet to hear of, which is worth a few more looks. After deciding, this rank names none.
void ShmSend::decide_on_swap() {
    const Block named = descriptor_->reply(0).swap.load(acquire);
    if (!named || (named != Descriptor::no_swap && !partner_ && patience_--)) return;
    may_swap = false;
    swapped_ = partner_ && partner_->offer_.descriptor == named;
    descriptor_->swapped.store(swapped_, relaxed);
}

char* ShmSend::place() const {
    char* ring = swapped_ && done & capacity_ ? const_cast<char*>(partner_->data_) : ring_;
    return ring + (done & (capacity_ - 1));
}

void ShmSend::publish(std::size_t bytes) { descriptor_->written.store(done += bytes, release); }

const char* ShmSend::refill_source(const char* reading, std::size_t bytes) {
    if (!swapped_ || !from_.flat() || place() != reading || bytes > size_ - done) return nullptr;
    limit_ = std::max(limit_, done + bytes);
    return from_.take(bytes);
}

bool ShmSend::revoke() {
    if (!ring_) descriptor_->revoked.store(true);
    return false;
}

ShmReceive::ShmReceive(Pool& pool, Neighbor& sender, const ShmOffer& offer, std::size_t bytes,
                       ShmSend* reply)
    : pool_(pool),
      sender_(sender),
      offer_(offer),
      way_(offer.way),
      descriptor_(reinterpret_cast<Descriptor*>(pool.at(offer.descriptor))),
      reply_(&descriptor_->reply(offer.reader)),
      size_(bytes) {
    if (way_ == Way::ring) {
        data_ = pool.at(offer.ring), capacity_ = size_of(offer.ring);
        if (reply && reply->may_swap && !reply->partner_ && reply->size_ == size_ &&
            reply->capacity_ == capacity_)
            partner_ = reply, reply->partner_ = this;
        if (size_ > capacity_)
            reply_->swap.store(partner_ ? partner_->offer.descriptor : Descriptor::no_swap,
                               release);
    } else if (way_ == Way::heap) {
        if (const char* heap = sender.heap.map(offer.heap)) data_ = heap + offer.address;
        else refuse();
    } else if (!sender.verified &&
               !(sender.verified = has_its_pid(pool.member(sender.local_rank)))) {
        refuse();
    }
}

ShmReceive::~ShmReceive() { reply_->released.store(true, release); }

void ShmReceive::decline(Pool& pool, const ShmOffer& offer) {
    auto* descriptor = reinterpret_cast<Descriptor*>(pool.at(offer.descriptor));
    descriptor->reply(offer.reader).released.store(true, release);
}

void ShmReceive::refuse() {
    way_ = Way::ring, data_ = nullptr, limit_ = read_;
    reply_->refused.store(true, release);
}

std::size_t ShmReceive::arrived(std::size_t most) {
    if (limit_ - read_ < most) limit_ = descriptor_->written.load(acquire);
    return std::min(most, limit_ - read_);
}

// The kernel cannot read some kinds of memory.
bool ShmReceive::read_directly(char* into, std::size_t bytes) {
    const auto* from = reinterpret_cast<const char*>(offer_.address) + read_;
    if (!read_process(pool_.member(sender_.local_rank).pid, from, into, bytes))
        return refuse(), false;
    bytes_read_directly.fetch_add(bytes, relaxed);
    return true;
}

bool ShmReceive::fill(Cursor& into) {
    if (arrived(size_ - read_) < size_ - read_) return false;
    if (!read_) reply_->target.store(into.flat(), release);
    Claims claims;
    std::size_t bytes = size_ - read_;
    if (const std::uint32_t units = claim(reply_->claims, &Claims::front, size_, claims)) {
        bytes = std::min(bytes, units * Claims::unit);
        if (!read_directly(into.flat() + read_, bytes)) return true;
    } else if (reply_->helped.load(acquire) == claims.back) {
        bytes_read_directly.fetch_add(bytes, relaxed);
    } else {
        return false;
    }
    into.take(bytes), consume(bytes);
    return true;
}

// Leaves nothing to claim. A write that the sender has already begun cannot be stopped.
bool ShmReceive::abandon() {
    if (!reply_->target.exchange(nullptr)) return false;
    Claims claims;
    while (claim(reply_->claims, &Claims::front, size_, claims)) {
    }
    return reply_->helped.load(acquire) != claims.back;
}

Span ShmReceive::peek(std::size_t most) {
    if (way_ == Way::heap) return {data_ + read_, arrived(most)};
    if (way_ == Way::direct) {
        if (!bounced_.bytes) {
            if (!bounce_.data()) bounce_ = Scratch(bounced_step);
            const std::size_t bytes = arrived(bounced_step);
            if (bytes && read_directly(bounce_.data(), bytes)) bounced_ = {bounce_.data(), bytes};
        }
        return {bounced_.data, std::min(most, bounced_.bytes)};
    }
    if (!data_) {
        const Block ring = descriptor_->fallback.load(acquire);
        if (!ring) return {};
        data_ = pool_.at(ring), capacity_ = size_of(ring);
    }
    const std::size_t offset = read_ & (capacity_ - 1);
    const std::size_t bytes = arrived(std::min(most, capacity_ - offset));
    const bool ours = partner_ && bytes && read_ & capacity_ && descriptor_->swapped.load(relaxed);
    return {(ours ? partner_->ring_ : data_) + offset, bytes};
}

void ShmReceive::consume(std::size_t bytes) {
    if (way_ != Way::ring) {
        std::atomic_thread_fence(acquire);
        if (descriptor_->revoked.load(relaxed)) throw Fault{Fault::revoked};
        if (bounced_.bytes) bounced_.data += bytes, bounced_.bytes -= bytes;
    }
    reply_->read.store(read_ += bytes, release);
}

}  // namespace mpicoll

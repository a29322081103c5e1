#include "engine/job.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "engine/spin.h"

namespace mpicoll {
namespace {

constexpr std::size_t least_step = 4 << 10, usual_step = 32 << 10;
constexpr std::size_t short_block = 512, fetched_block = 1 << 10, long_block = 2 << 10;
constexpr std::size_t fetch_distance = 1 << 10;
constexpr std::size_t bytes_per_run = 64 << 20, least_timed_delivery = 2 << 10;
constexpr std::ptrdiff_t least_rows = 64;  // Keeps the tiles of a transposing copy whole.

// Short messages go in several steps too, so that reading overlaps writing. Strided ones go in long
// steps, which use more of each cache line that they touch.
std::size_t step_for(const Stream& stream, const RingEnd& ring) {
    const std::size_t step = std::clamp(round_up(stream.bytes() / 2, line), least_step,
                                        stream.strided() ? 4 * usual_step : usual_step);
    return std::min(step, ring.capacity() / 4);
}

// How many of the bytes wanted, from this position in a transfer, go through its ring.
std::size_t by_ring(const RingEnd& ring, std::size_t at, std::size_t wanted) {
    const DirectSwap* swap = ring.direct;
    return swap && !swap->finished() ? std::min(wanted, swap->by_ring(at)) : wanted;
}

// How many bytes from this position go past it.
std::size_t past_ring(const RingEnd& ring, std::size_t at) {
    return ring.direct && !ring.direct->finished() ? ring.direct->directly(at) : 0;
}

}  // namespace

Job::Job(int ranks, bool crowded)
    : crowded_(crowded), habits_(ranks), deliveries_(ranks, StoreChoice(least_timed_delivery)) {}

void Job::begin(std::size_t written) {
    written_ = written;
    fetching_ = written >= habits_.fetch_ahead_from;
    stores_ = habits_.streams ? stores_for(written) : Stores::cached;
    sends_.clear();
    receives_.clear();
    long_swaps_.clear();
    begun_ = false;
    runs_.clear();
    boxes_.clear();
    combine_.bytes = combined_ = unfinished_ = 0;
}

void Job::send(Writer& ring, Stream from) {
    if (!from.bytes()) return;
    fetching_ |= ring.swaps() && written_ >= habits_.fetch_ahead_from / 2;
    sends_.push_back({&ring, from, from.bytes(), step_for(from, ring)});
    ++unfinished_;
}

void Job::receive(Reader& ring, Stream into) {
    if (!into.bytes()) return;
    receives_.push_back({&ring, into, into.bytes(), step_for(into, ring)});
    ++unfinished_;
}

void Job::copy(char* dst, const char* src, std::size_t bytes) {
    if (dst == src) return;
    if (bytes <= least_step) {
        copy_bytes(dst, src, bytes);
        return;
    }
    runs_.push_back({dst, src, bytes});
    ++unfinished_;
}

void Job::copy(const LocalCopy& copy, std::ptrdiff_t dst_shift, std::ptrdiff_t src_shift) {
    char* dst = copy.dst + dst_shift;
    const char* src = copy.src + src_shift;
    if (copy.shape.empty()) return this->copy(dst, src, copy.itemsize);
    std::size_t row = copy.itemsize;
    for (std::size_t axis = 1; axis < copy.shape.size(); ++axis) row *= copy.shape[axis];
    const bool outermost = static_cast<std::size_t>(std::min(std::abs(copy.dst_strides[0]),
                                                             std::abs(copy.src_strides[0]))) >= row;
    // Items that lie apart cost a cache line each. Copies of neighbouring faces of a block share
    // those lines, and find them still cached if their steps are short.
    const std::size_t apart =
        std::max(std::abs(copy.dst_strides.back()), std::abs(copy.src_strides.back()));
    const std::size_t touched =
        row / copy.itemsize * std::max(copy.itemsize, std::min(apart, line));
    const auto step = std::max<std::ptrdiff_t>((outermost ? 1 : 4) * usual_step / touched,
                                               outermost ? 1 : least_rows);
    boxes_.push_back({&copy, dst, src, copy.shape[0], step});
    ++unfinished_;
}

Combine& Job::combine(const Reducer& reducer, std::size_t bytes) {
    combine_.reducer = reducer;
    combine_.bytes = bytes;
    combine_.sources.clear();
    combine_.outs.clear();
    combine_.forward = nullptr;
    combine_.exclusive = combine_.behind_send = false;
    unfinished_ += bytes != 0;
    return combine_;
}

// Folds keep to the ring, where they read each operand while it is still in the cache.
void Job::begin_long_swaps() {
    for (Transfer<Writer>& send : sends_) {
        DirectSwap* direct = send.ring->direct;
        if (!direct || send.left < DirectSwap::least_bytes) continue;
        for (Transfer<Reader>& receive : receives_) {
            if (receive.ring->direct != direct) continue;
            // Transfers with other peers would fall into the timings, and make them unfair.
            const bool suited = sends_.size() == 1 && receives_.size() == 1 &&
                                !send.stream.strided() && !receive.stream.strided();
            direct->begin(suited ? send.stream.take(0) : nullptr, send.left);
            long_swaps_.push_back({direct, &send, &receive});
            ++unfinished_;
        }
    }
}

bool Job::sending() const {
    if (!long_swaps_.empty() && !long_swaps_[0].direct->finished()) return true;
    return !sends_.empty() && sends_[0].left;
}

Job::State Job::run() {
    if (!std::exchange(begun_, true)) begin_long_swaps();
    worked_ = 0;
    while (unfinished_ && worked_ < bytes_per_run) {
        if (!pass() && !spin(crowded_, [this] { return pass(); })) break;
    }
    order_stores(stores_);
    return finished() ? State::finished : worked_ ? State::advanced : State::stuck;
}

bool Job::pass() {
    const std::size_t before = worked_;
    for (auto& task : sends_) {
        const std::size_t bytes = step(task);
        // Two steps fill a rank's half of a swap ring, from where refills take over.
        worked_ += bytes ? bytes + step(task) : 0;
    }
    for (auto& task : runs_) worked_ += step(task);
    pace_ = 0;
    for (auto& task : boxes_) worked_ += step(task);
    worked_ += step(combine_);
    for (std::size_t i = 0; i < receives_.size(); ++i) worked_ += step(receives_[i], i);
    for (const auto& task : long_swaps_) worked_ += step(task);
    return worked_ != before;
}

template <class End>
void Job::start_over(Transfer<End>& task) {
    unfinished_ += task.left == 0;
    task.left = task.stream.bytes();
    task.stream.rewind();
}

std::size_t Job::step(const LongSwap& task) {
    const DirectSwap::Change change = task.direct->advance(task.receive->done());
    if (change == DirectSwap::Change::starts_over)
        start_over(*task.send), start_over(*task.receive);
    unfinished_ -= change == DirectSwap::Change::finished;
    return change != DirectSwap::Change::none;
}

std::size_t Job::step(Transfer<Writer>& task) {
    if (const std::size_t skipped = past_ring(*task.ring, task.done())) {
        task.stream.take(skipped);
        unfinished_ -= (task.left -= skipped) == 0;
        return 1;
    }
    std::size_t bytes = by_ring(*task.ring, task.done(), std::min(task.left, task.step));
    if (bytes) bytes = task.ring->room(bytes);
    if (!bytes) return 0;
    char* into = task.ring->cursor();
    StoreChoice& choice = task.ring->stores;
    if (task.stream.strided() || task.ring->swaps())
        choice.write(bytes, [&](Stores stores) { task.stream.read(into, bytes, stores); });
    else choice.copy(into, task.stream.take(bytes), bytes);
    task.ring->pass(bytes);
    unfinished_ -= (task.left -= bytes) == 0;
    return bytes;
}

// Plans list sends and receives in the same order of peers, so send `index` is the one to try.
// The two cursors meet only in a swap ring whose writer is waiting for these very bytes.
bool Job::add_refill(std::size_t index, const Reader& ring, std::size_t bytes) {
    if (index >= sends_.size() || !(fetching_ || habits_.refills_in_cache)) return false;
    Transfer<Writer>& send = sends_[index];
    if (send.ring->cursor() != ring.cursor() || send.stream.strided()) return false;
    if (by_ring(ring, send.done(), send.left) < bytes) return false;
    refills_.push_back({&send, ring.cursor(), send.stream.take(bytes)});
    return true;
}

// Calls `block(at, bytes)` to read a step into `out`. The blocks are short, so that reads from
// memory, reads from a peer's cache and writes are all under way at once. `in` may be null.
template <class Consume>
void Job::consume(char* out, const char* in, std::size_t bytes, Consume block) {
    if (refills_.empty() && !fetching_) return block(0, bytes);
    const auto fetch = [&](std::size_t at) {
        if (stores_ == Stores::cached) prefetch_to_write(out + at);
        if (in && refills_.empty()) prefetch_to_read(in + at);
        for (const Refill& refill : refills_) {
            prefetch_to_read(refill.from + at);
            if (at < bytes) prefetch_to_write(refill.ring + at);  // The peer may hold the rest.
        }
    };
    // A copy through the cache pays for each block by writing its ends twice.
    const bool copying = stores_ == Stores::cached && !combine_.bytes;
    const std::size_t usual = habits_.short_blocks && !copying ? short_block : long_block;
    const std::size_t length = fetching_ ? fetched_block : usual;
    // Blocks end with the lines of `out`, unless that could cut an element.
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(out) % line;
    std::size_t end = head % sizeof(double) ? 0 : head;
    for (std::size_t at = 0; at < bytes; at = end) {
        end = std::min(end + length, bytes);
        for (std::size_t each = at; fetching_ && each < end; each += line)
            fetch(each + fetch_distance);
        block(at, end - at);
        for (const Refill& refill : refills_)
            copy_piece(refill.ring + at, refill.from + at, end - at, Stores::cached);
    }
}

void Job::copy_in_blocks(char* dst, const char* src, std::size_t bytes) {
    consume(dst, src, bytes,
            [&](std::size_t at, std::size_t n) { copy_piece(dst + at, src + at, n, stores_); });
}

// Follows the readers' `pass`, which is what makes room.
void Job::pass_refills(std::size_t bytes) {
    for (const Refill& refill : refills_) {
        Writer& ring = *refill.task->ring;
        ring.pass(ring.room(bytes));
        unfinished_ -= (refill.task->left -= bytes) == 0;
    }
    refills_.clear();
}

std::size_t Job::step(Transfer<Reader>& task, std::size_t index) {
    if (past_ring(*task.ring, task.done())) {
        pace_ = task.ring->direct->read(task.stream.take(0), task.done());
        task.stream.take(pace_);
        unfinished_ -= (task.left -= pace_) == 0;
        return pace_;
    }
    std::size_t bytes = by_ring(*task.ring, task.done(), std::min(task.left, task.step));
    if (bytes) bytes = task.ring->ready(bytes);
    if (!bytes) return 0;
    const char* from = task.ring->cursor();
    if (!task.stream.strided() && (add_refill(index, *task.ring, bytes) || fetching_))
        copy_in_blocks(task.stream.take(bytes), from, bytes);
    else task.stream.write(from, bytes, stores_);
    task.ring->pass(bytes);
    pass_refills(bytes);
    unfinished_ -= (task.left -= bytes) == 0;
    return bytes;
}

std::size_t Job::step(RunCopy& task) {
    const std::size_t bytes = std::min(task.left, std::max(pace_, usual_step));
    if (!bytes) return 0;
    if (fetching_) copy_in_blocks(task.dst, task.src, bytes);
    else copy_run(task.dst, task.src, bytes, stores_);
    task.dst += bytes;
    task.src += bytes;
    unfinished_ -= (task.left -= bytes) == 0;
    return bytes;
}

std::size_t Job::step(BoxCopy& task) {
    if (!task.rows_left) return 0;
    const LocalCopy& copy = *task.copy;
    std::ptrdiff_t shape[most_axes];
    std::copy(copy.shape.begin(), copy.shape.end(), shape);
    shape[0] = std::min(task.rows_left, task.step);
    copy_box({task.dst, task.src, copy.dst_strides.data(), copy.src_strides.data(), shape,
              static_cast<int>(copy.shape.size()), copy.itemsize},
             stores_);
    task.dst += shape[0] * copy.dst_strides[0];
    task.src += shape[0] * copy.src_strides[0];
    unfinished_ -= (task.rows_left -= shape[0]) == 0;
    return usual_step;
}

std::size_t Job::step(Combine& task) {
    // A result that is copied to further outputs should still be in the first-level cache.
    std::size_t bytes =
        std::min(task.bytes - combined_, usual_step / (task.outs.size() > 1 ? 2 : 1));
    if (bytes && task.behind_send) bytes = std::min(bytes, task.bytes - sends_[0].left - combined_);
    for (const Source& source : task.sources)
        if (bytes && source.ring) bytes = source.ring->ready(bytes);
    if (bytes && task.forward) bytes = task.forward->room(bytes);
    if (!bytes) return 0;

    std::size_t rings = 0;
    const char* in_place = nullptr;
    for (const Source& source : task.sources) {
        if (source.ring) add_refill(rings++, *source.ring, bytes);
        else in_place = source.data + combined_;
    }
    char* result = task.forward ? task.forward->cursor() : task.outs[0] + combined_;
    const Stores stores = task.forward || task.outs.size() > 1 ? Stores::cached : stores_;
    consume(result, in_place, bytes, [&](std::size_t at, std::size_t n) {
        operands_.clear();
        for (const Source& source : task.sources)
            operands_.push_back((source.ring ? source.ring->cursor() : source.data + combined_) +
                                at);
        task.reducer(result + at, operands_.data(), static_cast<int>(operands_.size()), n, stores);
    });
    if (task.forward) task.forward->pass(bytes);
    deliver(task.exclusive ? task.sources[0].ring->cursor() : result, bytes);
    for (const Source& source : task.sources)
        if (source.ring) source.ring->pass(bytes);
    pass_refills(bytes);
    unfinished_ -= (combined_ += bytes) == task.bytes;
    return bytes;
}

// Copies a step's result to the outputs that it was not folded into.
void Job::deliver(const char* result, std::size_t bytes) {
    for (std::size_t i = combine_.forward ? 0 : 1; i < combine_.outs.size(); ++i) {
        char* into = combine_.outs[i] + combined_;
        if (i == 0 || stores_ == Stores::streaming) copy_piece(into, result, bytes, stores_);
        else deliveries_[i].copy(into, result, bytes);
    }
}

}  // namespace mpicoll

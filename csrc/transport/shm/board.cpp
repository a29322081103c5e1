#include "transport/shm/board.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/copy/copy.h"

namespace mpicoll {

std::size_t Board::buffer_bytes(int size) {
    return std::min(most_buffer, all_buffers / (size + 1) / line * line);
}

// The count of departures, and then slots for all the pool's ranks, and the inline buffers.
std::size_t Board::bytes_for(int local_ranks) {
    return sizeof(Counter) + 2 * (local_ranks + 1) * sizeof(Slot) +
           std::max(2 * std::min((local_ranks + 1) * most_buffer, all_buffers),
                    pair_buffers + 2 * traded_buffer);
}

BoardName Boards::offer() {
    const auto is_free = [&](const Retired& each) {
        if (each.departed->get() < each.all) return false;
        if (each.board) spares_.push_back(each.board);
        for (Block spill : each.spills) pool.give_back(spill);
        return true;
    };
    retired_.erase(std::remove_if(retired_.begin(), retired_.end(), is_free), retired_.end());
    if (spares_.empty()) return {pool.take_new(Board::bytes_for(pool.size)), 0};
    const Block block = spares_.back();
    spares_.pop_back();
    auto* departed = reinterpret_cast<Counter*>(pool.at(block));
    auto* slots = reinterpret_cast<Board::Slot*>(departed + 1);
    for (int i = 0; i < 2 * (pool.size + 1); ++i)
        slots[i].stamp.store(0, std::memory_order_relaxed);
    return {block, departed->get()};
}

Board::Board(Boards& boards, const BoardName& name, int rank, int size)
    : boards_(boards),
      name_(name),
      rank_(rank),
      size_(size),
      buffer_bytes_(buffer_bytes(size)),
      departed_(reinterpret_cast<Counter*>(boards.pool.at(name.block))),
      slots_(reinterpret_cast<Slot*>(departed_ + 1)),
      buffers_(reinterpret_cast<char*>(slots_ + 2 * (boards.pool.size + 1))) {}

Board::~Board() {
    Boards::Retired retired{departed_, name_.departed + size_, rank_ ? 0 : name_.block, {}};
    for (const auto& pair : spills_)
        for (Block spill : pair)
            if (spill) retired.spills.push_back(spill);
    if (retired.board || !retired.spills.empty()) boards_.retired_.push_back(std::move(retired));
    departed_->value.fetch_add(1, std::memory_order_acq_rel);
}

[[gnu::noinline]] void Board::post_long(int writer, std::uint64_t number, const char* body,
                                        std::size_t bytes) {
    if (bytes <= room(writer)) return copy_bytes(buffer(writer, number), body, bytes);
    Block& spill = spills_[writer == size_][number % 2];
    if (spill) boards_.pool.give_back(std::exchange(spill, 0));
    spill = boards_.pool.take(bytes);
    copy_bytes(boards_.pool.at(spill), body, bytes);
    std::memcpy(slot(writer, number).brief, &spill, sizeof spill);
}

void Board::post(int writer, std::uint64_t number, const Header& header, const char* body) {
    const std::size_t bytes = header.body_bytes;
    Slot& own = slot(writer, number);
    if (bytes > sizeof own.brief) {
        post_long(writer, number, body, bytes);
    } else {
        // In one burst with the rest, because a peer that polls takes the line away between stores.
        if (bytes > 16) std::memcpy(own.brief + 16, body + 16, sizeof own.brief - 16);
        std::memcpy(own.brief, body, 16);
    }
    own.header = header;
    own.stamp.store(number, std::memory_order_release);
}

const char* Board::long_body(int writer, std::uint64_t number) const {
    const Slot& found = slot(writer, number);
    if (found.header.body_bytes <= room(writer)) return buffer(writer, number);
    Block spill;
    std::memcpy(&spill, found.brief, sizeof spill);
    return boards_.pool.at(spill);
}

void Board::prefetch(std::uint64_t number, std::size_t bytes) const {
    const Slot& own = slot(rank_, number);
    prefetch_to_write(&own);
    if (bytes <= 16 || bytes > room(rank_)) return;
    if (bytes <= sizeof own.brief) return prefetch_to_write(own.brief + 16);
    bytes = std::min(bytes, most_buffer);
    for (std::size_t at = 0; at < bytes; at += line) prefetch_to_write(buffer(rank_, number) + at);
}

}  // namespace mpicoll

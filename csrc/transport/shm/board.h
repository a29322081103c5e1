// Where the ranks of one communicator on one node post their parts of each agreement.
//
// A rank fills a slot and stamps it with the agreement's number. It has two, and cannot come back
// to one before it has seen all its peers at the next agreement, when they have finished reading
// it. A short body lies in the slot, a longer one in the slot's inline buffer, and the longest in a
// block of the pool. The two ranks of a pair trade their buffers at each agreement, so that each
// writes over the lines that it has just read. That is so cheap that theirs are longer.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/fault.h"
#include "transport/shm/pool.h"

namespace mpicoll {

// What every rank brings to an agreement, and what the ranks' headers merge into.
struct Header {
    // Flags merge by "or".
    enum Flag : std::uint32_t {
        disagreed = 1 << 0,  // Signatures differ.
        refused = 1 << 1,    // A rank's own arguments are bad.
        irregular = 1 << 2,  // Optional fields differ, or a rank needs Python for its values.
        not_inline = 1 << 3,
        uneven = 1 << 4,  // A rank has passed `sizes`.
        allocates = 1 << 5,
        large = 1 << 6,  // A result may not find memory.
        device = 1 << 7,
        claims_differ = 1 << 8,
        has_pieces = 1 << 9,    // The inline data is for single peers.
        not_for_mpi = 1 << 10,  // A rank's arrays are not flat, or it has sent early pieces.
        aliased = 1 << 11,      // A rank's `out` overlaps its input.
        started = 1 << 12,      // A rank must not block in MPI.
        late = 1 << 13,         // A rank's previous agreement was not a moment ago.
        unprepared = 1 << 14,   // A rank could not launch the call on its GPU at once.
    };
    // A rank may leave an optional field at 0, but those that set it must agree. The last is a
    // digest of `out`.
    static constexpr int optional_count = 4, claim = optional_count - 1;

    void merge(const Header& other) {
        flags |= other.flags | (signature != other.signature ? disagreed : 0u);
        balance += other.balance;
        if (!std::memcmp(optional_fields, other.optional_fields, sizeof optional_fields)) return;
        for (int i = 0; i < optional_count; ++i) {
            if (!optional_fields[i]) optional_fields[i] = other.optional_fields[i];
            else if (other.optional_fields[i] && other.optional_fields[i] != optional_fields[i])
                flags |= i == claim ? claims_differ : irregular;
        }
    }

    void set_lengths(std::size_t data, std::size_t body) {
        if (body > UINT32_MAX) throw Fault{Fault::memory, static_cast<std::int64_t>(body)};
        data_bytes = static_cast<std::uint32_t>(data),
        body_bytes = static_cast<std::uint32_t>(body);
    }

    std::uint64_t signature;
    std::uint32_t optional_fields[optional_count];
    std::uint32_t flags;
    std::uint32_t balance;  // The ranks disagree unless theirs add up to 0.
    // The body is the inline data, and from the next multiple of 16 the notes.
    std::uint32_t data_bytes, body_bytes;
};

struct BoardName {
    Block block;
    std::uint64_t departed;  // The board's count of ranks that have left it, so far.
};

// The boards that one rank owns. The lowest rank of a node's part of a communicator supplies it.
class Boards {
  public:
    explicit Boards(Pool& pool) : pool(pool) {}

    // A clean board, which goes either to `Board` or to `keep`.
    BoardName offer();
    void keep(const BoardName& name) { spares_.push_back(name.block); }

    Pool& pool;

  private:
    friend class Board;

    // What comes free once all ranks have left a board.
    struct Retired {
        const Counter* departed;
        std::uint64_t all;
        Block board;
        std::vector<Block> spills;
    };

    std::vector<Block> spares_;
    std::vector<Retired> retired_;
};

class Board {
  public:
    Board(Boards& boards, const BoardName& name, int rank, int size);
    Board(const Board&) = delete;
    ~Board();

    // Writer `size` is the node's lowest rank, with the outcome from all nodes.
    void post(int writer, std::uint64_t number, const Header& header, const char* body);
    struct Posting {
        const Header* header;  // Null until it has been posted.
        const char* body;
    };
    Posting posting(int writer, std::uint64_t number) const {
        const Slot& found = slot(writer, number);
        if (found.stamp.load(std::memory_order_acquire) != number) return {};
        const bool brief = found.header.body_bytes <= sizeof found.brief;
        return {&found.header, brief ? found.brief : long_body(writer, number)};
    }
    // The next call is likely to be like this one, so its lines are fetched while Python runs.
    void prefetch(std::uint64_t number, std::size_t body_bytes) const;

  private:
    friend Boards;

    struct alignas(2 * line) Slot {
        std::atomic<std::uint64_t> stamp;
        Header header;
        char brief[80];
    };
    static_assert(sizeof(Slot) == 2 * line);

    // On a large node they are shorter, since each communicator has its own.
    static constexpr std::size_t notes = 4 * line, most_buffer = 4096 + notes,
                                 all_buffers = 96 << 10;
    // The traded ones follow the others.
    static constexpr std::size_t traded_buffer = (32 << 10) + notes, pair_buffers = 6 * most_buffer;

    static std::size_t buffer_bytes(int size);
    static std::size_t bytes_for(int local_ranks);
    const char* long_body(int writer, std::uint64_t number) const;
    void post_long(int writer, std::uint64_t number, const char* body, std::size_t bytes);
    Slot& slot(int writer, std::uint64_t number) const { return slots_[2 * writer + number % 2]; }
    bool trades(int writer) const { return size_ == 2 && writer < 2; }
    std::size_t room(int writer) const { return trades(writer) ? traded_buffer : buffer_bytes_; }
    char* buffer(int writer, std::uint64_t number) const {
        if (trades(writer)) return buffers_ + pair_buffers + (writer ^ number % 2) * traded_buffer;
        return buffers_ + (2 * writer + number % 2) * buffer_bytes_;
    }

    Boards& boards_;
    const BoardName name_;
    const int rank_, size_;
    const std::size_t buffer_bytes_;
    Counter* departed_;
    Slot* slots_;
    char* buffers_;
    Block spills_[2][2] = {};
};

}  // namespace mpicoll

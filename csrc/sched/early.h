// Pieces for single peers that fit in a packet leave before their call's agreement is over.
//
// On one node they ride in its inline data if they all fit, which saves a transfer of a cache line
// each way. Their receivers then turn them into packets, so that a round cannot tell the
// difference.
#pragma once

#include <vector>

#include "sched/operands.h"
#include "sched/transfers.h"

namespace mpicoll {

class EarlyPieces {
  public:
    EarlyPieces(const Owner& owner, const Transfers& all, std::size_t limit, Operands& operands);

    bool any() const { return count_; }
    std::size_t inline_bytes() const { return sizeof(Count) + bytes_; }
    void write(char* inline_data);
    void send();

    // Follows an agreement that had such pieces, and has succeeded.
    static void receive(Group& group);

  private:
    // Inline, the count comes first, then a label for each piece, and then their data.
    using Count = std::uint16_t;  // Inline buffers and nodes are smaller than it can count.
    struct Label {
        Count peer, bytes;
    };
    struct Piece {
        int peer;
        Cursor data;
    };

    const Owner owner_;
    Piece* const pieces_;
    std::size_t count_ = 0, bytes_ = 0;
};

}  // namespace mpicoll

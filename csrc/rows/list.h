// A list of rows of an array, and the copies between those rows and packed memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu.h"

namespace mpicoll {

// It borrows its memory. Whoever makes one has checked that the rows exist.
struct RowList {
    enum Kind {
        run,     // Consecutive rows from `first`.
        narrow,  // `data` has 32-bit row numbers.
        wide,    // 64-bit ones.
        bitmap,  // A bit for each row of the array.
    };

    Kind kind;
    const void* data;
    Index first, count;
};

// Reads a list that is not a run from its start, a batch at a time.
class RowReader {
  public:
    static constexpr std::size_t batch = 512;

    explicit RowReader(const RowList& list) : list_(list) {}
    // The numbers of the next rows, of which there are at most `batch`, perhaps in `buffer`.
    const Index* next(std::size_t count, Index* buffer);

  private:
    RowList list_;
    std::size_t at_ = 0;      // In the list, or the next word of a bitmap.
    std::uint64_t bits_ = 0;  // What is left of its current word.
};

// `bytes` at `base + rows[i] * stride` correspond to those at `packed + i * step`.
struct PickedRows {
    char* base;
    Index stride;
    const Index* rows;
    std::size_t count, bytes;
    char* packed;
    std::size_t step;
};

void gather_rows(const PickedRows& picked);
// In order, so that the last of rows that repeat remains.
void scatter_rows(const PickedRows& picked);

}  // namespace mpicoll

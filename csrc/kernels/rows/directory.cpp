#include "kernels/rows/directory.h"

#include <algorithm>
#include <vector>

namespace mpicoll {
namespace {

constexpr std::size_t ahead = 16;  // Ids between a prefetch and its use.

// Every bit of the result depends on every bit of the id, so that strided ids do not crowd.
std::uint64_t scrambled(std::uint64_t id) {
    id = (id ^ id >> 32) * 0x9e3779b97f4a7c15;
    id = (id ^ id >> 29) * 0xd6e8feb86659fd93;
    return id ^ id >> 32;
}

}  // namespace

void find_homes(const std::uint64_t* ids, std::size_t count, std::uint32_t ranks,
                std::uint32_t* homes) {
    for (std::size_t i = 0; i < count; ++i) homes[i] = (scrambled(ids[i]) >> 32) * ranks >> 32;
}

bool find_owners(const std::int64_t* cells, std::size_t count, const GridAxis* axes, int ndim,
                 std::int64_t* owners) {
    constexpr std::size_t block = 1024;  // It stays in the cache from axis to axis.
    bool inside = true;
    for (std::size_t start = 0; start < count; start += block) {
        const std::size_t stop = std::min(start + block, count);
        std::fill(owners + start, owners + stop, 0);
        for (int axis = 0; axis < ndim; ++axis) {
            const auto [length, cut, ranks] = axes[axis];
            const std::uint64_t least = cut / ranks, longer = cut % ranks;
            for (std::size_t i = start; i < stop; ++i) {
                const std::uint64_t at = cells[i * ndim + axis], last = ranks - 1;
                inside &= at < std::uint64_t(length);
                if (!last) continue;
                const std::uint64_t in_longer = at < longer * (least + 1);
                const std::uint64_t place =
                    (at - (in_longer ? 0 : longer)) / std::max<std::uint64_t>(least + in_longer, 1);
                owners[i] = owners[i] * ranks + (at < std::uint64_t(cut) ? place : last);
            }
        }
    }
    return inside;
}

std::ptrdiff_t look_up(const std::uint64_t* known, std::size_t known_count,
                       const std::uint64_t* asked, std::size_t asked_count, std::int64_t* found) {
    // An open-addressed table, at most half full, of positions counted from 1. It uses the low bits
    // of the hash, since the ids of one home share the high ones.
    std::size_t cells = 16;
    while (cells < 2 * known_count) cells *= 2;
    std::vector<std::uint32_t> table(cells);
    const auto first_cell = [&](std::uint64_t id) { return scrambled(id) & (cells - 1); };
    const auto cell_for = [&](const std::uint64_t* ids, std::size_t i,
                              std::size_t count) -> std::uint32_t& {
        if (i + 2 * ahead < count) {
            __builtin_prefetch(&table[first_cell(ids[i + 2 * ahead])]);
            if (const std::uint32_t there = table[first_cell(ids[i + ahead])])
                __builtin_prefetch(known + there - 1);
        }
        std::size_t cell = first_cell(ids[i]);
        while (table[cell] && known[table[cell] - 1] != ids[i]) cell = (cell + 1) & (cells - 1);
        return table[cell];
    };
    for (std::size_t i = 0; i < known_count; ++i) {
        std::uint32_t& cell = cell_for(known, i, known_count);
        if (cell) return static_cast<std::ptrdiff_t>(i);
        cell = static_cast<std::uint32_t>(i + 1);
    }
    for (std::size_t i = 0; i < asked_count; ++i)
        found[i] = std::int64_t{cell_for(asked, i, asked_count)} - 1;
    return -1;
}

}  // namespace mpicoll

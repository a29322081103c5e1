// Finds ids in a list of distinct ones, and the ranks that hold ids or cells.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mpicoll {

// The rank that keeps the directory's entry for each id. Any set of ids is spread evenly.
void find_homes(const std::uint64_t* ids, std::size_t count, std::uint32_t ranks,
                std::uint32_t* homes);

// An axis whose first `cut` cells are cut as by np.array_split. The last rank has the rest too.
struct GridAxis {
    std::int64_t length, cut, ranks;
};

// The rank in a grid that holds each cell, whose indices are adjacent. False if one lies outside.
bool find_owners(const std::int64_t* cells, std::size_t count, const GridAxis* axes, int ndim,
                 std::int64_t* owners);

// Writes the position in `known` of each of `asked`, or -1 if it is not there. Gives -1, or else
// the position of an id in `known` that an earlier one repeats. There are at most `most_ids`.
std::ptrdiff_t look_up(const std::uint64_t* known, std::size_t known_count,
                       const std::uint64_t* asked, std::size_t asked_count, std::int64_t* found);

}  // namespace mpicoll

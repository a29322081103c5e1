// The jobs of reductions on one node. Every element is folded from left to right in rank order, so
// the result has the same bits whichever of these ways it is computed.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/job.h"
#include "engine/node.h"

namespace mpicoll {

inline constexpr int everyone = -1;

struct Span {
    const char* data;
    std::size_t bytes;
};

// Where share `index` of `count` starts. Shares are whole cache lines.
inline std::size_t share_start(std::size_t bytes, int index, int count) {
    return std::min(round_up(bytes, line) / line * index / count * line, bytes);
}

// The ranks' arrays, by rank, where all of them lie in arenas. Otherwise the lists are empty.
struct InArenas {
    std::vector<const char*> inputs;
    std::vector<char*> outputs;
    bool any_in_place = false;
};

// `out` may be `x`, and is null on ranks other than the root.
void plan_reduce(Node& node, Job& job, const Reducer& reducer, Span x, char* out, int root,
                 const InArenas& arenas = {});

// `out` may be this rank's piece. `inputs`, if not empty, are the ranks' copies of that piece.
void plan_reduce_scatter(Node& node, Job& job, const Reducer& reducer,
                         const std::vector<Span>& pieces, char* out,
                         const std::vector<const char*>& inputs = {});

// An exclusive scan leaves `out` alone on rank 0.
void plan_scan(Node& node, Job& job, const Reducer& reducer, Span x, char* out, bool exclusive);

}  // namespace mpicoll

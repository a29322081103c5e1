// Many sources, each at an offset of its own in a destination.
#pragma once

#include <vector>

#include "kernels/copy/join.h"

namespace mpicoll::copy {

struct Tile {
    const char* src;
    const Index *offset, *shape, *strides;
};

// Whether each cell of `shape` lies in exactly one tile, as far as a 61-bit digest tells.
bool is_tiling(const std::vector<Tile>& tiles, const Index* shape, int ndim);

// Fills the destination of `whole`, which has no parts, from its tiling. Throws std::bad_alloc.
void place_tiles(const Join& whole, std::vector<Tile>& tiles, Stores stores, int threads);

}  // namespace mpicoll::copy

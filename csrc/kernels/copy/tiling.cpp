#include "kernels/copy/tiling.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "kernels/copy/tuning.h"

namespace mpicoll::copy {
namespace {

constexpr std::uint64_t kPrime = (1ULL << 61) - 1;

std::uint64_t scattered(Index position, int axis) {
    std::uint64_t word = position + 0x9e3779b97f4a7c15 * (axis + 1);
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return (word ^ word >> 31) % kPrime;
}

// Each cell weighs the product, over the axes, of the step that `scattered` makes across it. The
// steps along an axis add up to the difference of two values, so this is the weight of a box.
std::uint64_t weight(const Index* offset, const Index* shape, int ndim) {
    unsigned __int128 product = 1;
    for (int axis = 0; axis < ndim; ++axis) {
        const Index start = offset ? offset[axis] : 0;
        product *= scattered(start + shape[axis], axis) + kPrime - scattered(start, axis);
        product = static_cast<std::uint64_t>((product & kPrime) + (product >> 61)) % kPrime;
    }
    return product;
}

// Of the axes that the tiles cut, the one along which neighbours lie closest in memory.
int closest_cut(const Join& whole, const std::vector<Tile>& tiles) {
    int best = -1;
    for (int axis = 0; axis < static_cast<int>(whole.shape.size()); ++axis) {
        const auto cuts = [&](const Tile& tile) { return tile.offset[axis] > 0; };
        if (best >= 0 && std::abs(whole.dst_strides[axis]) >= std::abs(whole.dst_strides[best]))
            continue;
        if (std::any_of(tiles.begin(), tiles.end(), cuts)) best = axis;
    }
    return std::max(best, 0);
}

}  // namespace

bool is_tiling(const std::vector<Tile>& tiles, const Index* shape, int ndim) {
    std::uint64_t total = 0;
    for (const Tile& tile : tiles) {
        for (int axis = 0; axis < ndim; ++axis)
            if (tile.shape[axis] > shape[axis] - tile.offset[axis]) return false;
        total = (total + weight(tile.offset, tile.shape, ndim)) % kPrime;
    }
    return total == weight(nullptr, shape, ndim);
}

// Tiles that follow one another along an axis are copied as one join.
void place_tiles(const Join& whole, std::vector<Tile>& tiles, Stores stores, int threads) {
    const int ndim = static_cast<int>(whole.shape.size());
    const auto is_empty = [&](const Tile& tile) {
        return std::count(tile.shape, tile.shape + ndim, 0);
    };
    tiles.erase(std::remove_if(tiles.begin(), tiles.end(), is_empty), tiles.end());
    Join row = whole;
    const int along = row.axis = closest_cut(whole, tiles);
    const auto across = [&](const Tile& a, const Tile& b) -> Index {
        for (int axis = 0; axis < ndim; ++axis) {
            if (axis == along) continue;
            if (a.offset[axis] != b.offset[axis]) return a.offset[axis] - b.offset[axis];
            if (a.shape[axis] != b.shape[axis]) return a.shape[axis] - b.shape[axis];
        }
        return 0;
    };
    std::sort(tiles.begin(), tiles.end(), [&](const Tile& a, const Tile& b) {
        const Index order = across(a, b);
        return order ? order < 0 : a.offset[along] < b.offset[along];
    });
    for (auto first = tiles.begin(), next = first; first != tiles.end(); first = next) {
        row.parts.clear(), row.shape.assign(first->shape, first->shape + ndim);
        Index &length = row.shape[along] = 0, bytes = row.itemsize;
        for (; next != tiles.end() && !across(*first, *next) &&
               next->offset[along] == first->offset[along] + length;
             length += next++->shape[along])
            row.parts.push_back({next->src, next->strides, next->shape[along]});
        row.dst = whole.dst;
        for (int axis = 0; axis < ndim; ++axis)
            row.dst += first->offset[axis] * row.dst_strides[axis], bytes *= row.shape[axis];
        copy_join(row, stores, static_cast<int>(std::min<Index>(threads, bytes / kBytesPerThread)));
    }
}

}  // namespace mpicoll::copy

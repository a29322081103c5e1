// The calls of lane_moves.cpp where there are other nodes, and so no slots to read.
#include <cstring>

#include "engine/python/moves.h"

namespace mpicoll {
namespace {

// Pieces under this length are not worth a message each, and are pooled if they fit.
constexpr std::size_t tiny_piece = 1 << 10;
// Among more nodes than this, the general path gathers short pieces in fewer messages.
constexpr std::size_t most_nodes_told_directly = 32, short_piece = 32 << 10;

// What a broadcast or a scatter opens with. All but `set` and `clear` is the root's.
struct Announcement {
    std::uint64_t row_digest, rows, row_bytes;
    Outline outline;
    // The bits that are set in some other rank's `expected`, and those that are clear in some.
    std::uint64_t set, clear;
};

}  // namespace

// A short array follows the announcement, in the same meeting.
Owned from_root_across(Lane& lane, FromRoot& asked) {
    const bool at_root = asked.root == lane.world_rank;
    const Plain& x = asked.x;
    const std::size_t enclosed = lane.riding / 4, length = sizeof(Announcement) + enclosed;
    if (length > lane.longest) return nullptr;
    lane.packed.assign(length, 0);
    char *body = lane.packed.data(), *enclosure = body + sizeof(Announcement);
    Announcement said{};
    if (at_root) {
        said = {asked.expected, x.rows, x.row_bytes, asked.outline(), 0, 0};
        if (x.bytes <= enclosed) std::copy_n(x.data, x.bytes, enclosure);
    } else if (asked.expected) {
        said.set = asked.expected, said.clear = ~asked.expected;
    }
    std::memcpy(body, &said, sizeof said);
    if (!merge_bits(lane, Digest(asked.call) << asked.root, body, length)) return nullptr;
    std::memcpy(&said, body, sizeof said);

    // The bits can prove that all `out`s are right only if those must be alike.
    for (const int p : {0, lane.world - 1}) {
        const std::uint64_t right = said.row_digest + asked.piece(said.rows, p).rows;
        if ((said.set & ~right) || (said.clear & right)) return nullptr;
    }
    asked.provide(said.outline, asked.piece(said.rows, lane.world_rank).rows);

    Result& result = asked.result;
    const auto part_of = [&](const char* whole, int p) {
        const Piece piece = asked.piece(said.rows, p);
        return Span{whole + piece.start * said.row_bytes, piece.rows * said.row_bytes};
    };
    const Loan loan(x.array, result.array);
    if (said.rows * said.row_bytes <= enclosed) {
        std::copy_n(part_of(enclosure, lane.world_rank).data, result.bytes, result.data);
    } else if (asked.call == broadcast_call) {
        broadcast_across(lane, asked.root, at_root ? x.data : nullptr, result.data, result.bytes);
    } else if (at_root) {
        for (int p = 0; p < lane.world; ++p) {
            const Span part = part_of(x.data, p);
            if (p != asked.root) lane.network->send(p, part.data, part.bytes);
        }
        deliver(lane, part_of(x.data, asked.root), result.data);
    } else {
        lane.network->receive(asked.root, result.data, result.bytes);
        lane.network->flush();
    }
    lane.count();
    return as_kind(std::move(result.object), asked.kind);
}

// Only for ranks with equal numbers of rows, where each can check its own `out`.
Owned gather_across(Lane& lane, const Digest& digest, const Plain& x, Result& result, int root,
                    PyObject* return_sizes) {
    const bool wanted = root == everyone || root == lane.world_rank;
    if (wanted && !result.provide(x, x.rows * lane.world)) return nullptr;
    const Digest equal = Digest(digest) << x.rows;
    const Span own{x.data, x.bytes};
    const Loan loan(x.array, result.array);
    if (x.bytes * lane.world <= lane.riding || (x.bytes < tiny_piece && notes_fit(lane, x.bytes))) {
        const char* all = gather_notes(lane, equal, own);
        if (!all) return nullptr;
        std::copy_n(all, result.bytes, result.data);
    } else if (root == everyone && lane.nodes.size() > most_nodes_told_directly &&
               x.bytes < short_piece) {
        return nullptr;
    } else if (!lane.agree(equal)) {
        return nullptr;
    } else if (root == everyone) {
        allgather_across(lane, own, result.data);
    } else if (wanted) {
        for (int p = 0; p < lane.world; ++p)
            if (p != root) lane.network->receive(p, result.data + p * x.bytes, x.bytes);
        deliver(lane, own, result.data + root * x.bytes);
    } else {
        lane.network->send(root, x.data, x.bytes);
        lane.network->flush();
    }
    lane.count();
    return with_sizes(lane, wanted ? std::move(result.object) : none(), return_sizes,
                      [&](int) { return x.rows; });
}

// The ranks tell one another their sizes, and meet again once each has room for its result.
Owned alltoall_by_sizes_across(Lane& lane, const Digest& digest, const Plain& x, Result& result,
                               const std::vector<Piece>& sent, PyObject* return_sizes) {
    constexpr std::size_t word = sizeof(std::uint64_t);
    char *told = lane.scratch(2 * lane.world * word), *heard = told + lane.world * word;
    for (int p = 0; p < lane.world; ++p) std::memcpy(told + p * word, &sent[p].rows, word);
    if (!swap_pieces(lane, digest, told, lane.world, word, heard)) return nullptr;

    std::vector<Piece> received(lane.world);
    std::size_t rows = 0;
    for (int p = 0; p < lane.world; ++p) {
        std::memcpy(&received[p].rows, heard + p * word, word);
        received[p].start = std::exchange(rows, rows + received[p].rows);
    }
    const bool ready = result.provide(x, rows);
    if (!lane.agree(Digest(digest) << ready) || !ready) return nullptr;
    const Loan loan(x.array, result.array);
    alltoall_across(lane, x.data, result.data, x.row_bytes, sent, received);
    lane.count();
    return with_sizes(lane, std::move(result.object), return_sizes,
                      [&](int p) { return received[p].rows; });
}

}  // namespace mpicoll

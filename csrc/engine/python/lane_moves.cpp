// The lane's calls that move data without reducing it. They cut and join along axis 0.
#include <cstring>
#include <type_traits>

#include "engine/python/moves.h"

namespace mpicoll {
namespace {

bool is_flag(PyObject* argument) { return !argument || PyBool_Check(argument); }

// Gets `bytes` of a peer's input: from where it can be read, or else from the ring.
void fetch(Lane& lane, int peer, Reader& ring, std::size_t start, char* into, std::size_t bytes) {
    if (const char* input = lane.input(peer)) lane.job.copy(into, input + start, bytes);
    else lane.job.receive(ring, {into, bytes});
}

// Broadcast and scatter. The root's slot tells its rows (`length`).
Owned from_root(Lane& lane, Call call, PyObject* x_object, PyObject* root_object, PyObject* out) {
    FromRoot asked{call};
    if (!asked.read(lane, x_object, root_object, out)) return nullptr;
    if (lane.network) return from_root_across(lane, asked);
    const int root = asked.root;
    const Plain& x = asked.x;
    if (lane.rank == root) {
        lane.node.next_slot().outline = asked.outline();
        lane.offer({x.data, x.bytes});
    }
    if (!lane.open(Digest(call) << root, x.rows, asked.expected)) return nullptr;

    const std::size_t rows = lane.length(root);
    for (int p = 0; p < lane.size; ++p) {
        const std::uint64_t theirs = lane.expected(p);
        if (p != root && theirs && theirs != lane.expected(root) + asked.piece(rows, p).rows)
            return nullptr;
    }
    const Piece own = asked.piece(rows, lane.rank);
    asked.provide(lane.node.slot(root).outline, own.rows);

    Job& job = lane.job;
    Result& result = asked.result;
    job.begin(result.bytes);
    const bool cut = call == scatter_call;
    const std::size_t start = own.start * result.row_bytes;
    if (lane.rank != root) {
        Reader& ring = cut ? lane.node.from(root) : lane.node.cast_of(root);
        fetch(lane, root, ring, start, result.data, result.bytes);
    } else {
        const bool rings = !lane.input(root) && lane.size > 1;
        if (rings && !cut) job.send(lane.node.cast(), {x.data, x.bytes});
        for (int p = 0; rings && cut && p < lane.size; ++p) {
            const Piece piece = asked.piece(rows, p);
            if (p != root)
                job.send(lane.node.to(p),
                         {x.data + piece.start * x.row_bytes, piece.rows * x.row_bytes});
        }
        job.copy(result.data, x.data + start, result.bytes);
    }
    lane.finish();
    return as_kind(std::move(result.object), asked.kind);
}

// A slot tells the rank's rows (`length`), and one more than those of its `out` (`expected`).
Owned gather(Lane& lane, Arguments arguments, int root) {
    PyObject *x_object = arguments[0], *axis = arguments[1], *out = arguments[2];
    const bool wanted = root == everyone || root == lane.world_rank;
    Input x;
    Result result;
    if (!x.read(x_object) || index_of(axis) || !is_flag(arguments[3])) return nullptr;
    const Digest digest = Digest(gather_call) << root << x.row_digest();
    x.make_row();
    if (wanted && (!result.adopt(out, x) || result.overlaps(x))) return nullptr;
    if (lane.network) return gather_across(lane, digest, x, result, root, arguments[3]);
    if (root != lane.rank) lane.offer({x.data, x.bytes});
    if (!lane.open(digest, x.rows, result.object ? result.rows + 1 : 0)) return nullptr;

    std::size_t rows = 0;
    for (int p = 0; p < lane.size; ++p) rows += lane.length(p);
    for (int p = 0; p < lane.size; ++p) {
        const std::uint64_t expected = lane.expected(p);
        if (expected && expected != rows + 1) return nullptr;
    }
    if (wanted) result.insist(x, rows);

    Node& node = lane.node;
    lane.job.begin(result.bytes);
    const bool cast = root == everyone && lane.size > 2;
    const bool swapping = root == everyone && lane.size == 2 && rows == 2 * x.rows &&
                          !lane.input(0) && !lane.input(1);
    if (root != lane.rank && lane.size > 1 && !lane.input(lane.rank)) {
        const int peer = root == everyone ? 1 - lane.rank : root;
        lane.job.send(cast ? node.cast() : node.to(peer, swapping), {x.data, x.bytes});
    }
    Owned answer = with_sizes(lane, wanted ? std::move(result.object) : none(), arguments[3],
                              [&](int p) { return lane.length(p); });
    char* into = result.data;
    for (int p = 0; wanted && p < lane.size; ++p) {
        const std::size_t bytes = lane.length(p) * x.row_bytes;
        if (p == lane.rank) lane.job.copy(into, x.data, bytes);
        else fetch(lane, p, cast ? node.cast_of(p) : node.from(p, swapping), 0, into, bytes);
        into += bytes;
    }
    lane.finish();
    return answer;
}

// Cuts the rows as a list, a tuple or an int64 array of sizes says. False unless they add up.
bool cut_by(PyObject* sizes, std::size_t rows, std::size_t count, std::vector<Piece>& pieces) {
    Plain array;
    const bool listed = PyList_CheckExact(sizes) || PyTuple_CheckExact(sizes);
    if (!listed && !(array.read(sizes) && array.ndim == 1 && array.dtype->type_num == NPY_INT64))
        return false;
    if ((listed ? PySequence_Fast_GET_SIZE(sizes) : array.rows) != count) return false;
    std::uint64_t start = 0;
    for (std::size_t p = 0; p < count; ++p) {
        std::int64_t length;
        if (listed) length = index_of(PySequence_Fast_GET_ITEM(sizes, p));
        else std::memcpy(&length, array.data + p * sizeof length, sizeof length);
        if (length < 0 || static_cast<std::uint64_t>(length) > rows - start) return false;
        pieces.push_back({start, static_cast<std::uint64_t>(length)});
        start += length;
    }
    return start == rows;
}

// Follows `open`. `sent(p)` is this rank's piece for `p`, and `received(p)` is `p`'s for this rank.
template <class Sent, class Received>
Owned exchange(Lane& lane, const Plain& x, Result& result, PyObject* return_sizes, Sent sent,
               Received received) {
    lane.job.begin(result.bytes);
    const bool rings = !lane.input(lane.rank);
    char* into = result.data;
    for (int p = 0; p < lane.size; ++p) {
        const Piece ours = sent(p), theirs = received(p);
        const char* piece = x.data + ours.start * x.row_bytes;
        const std::size_t bytes = theirs.rows * x.row_bytes;
        if (p == lane.rank) {
            lane.job.copy(into, piece, bytes);
        } else {
            const bool swapping = rings && !lane.input(p) && ours.rows == theirs.rows;
            if (rings) lane.job.send(lane.node.to(p, swapping), {piece, ours.rows * x.row_bytes});
            fetch(lane, p, lane.node.from(p, swapping), theirs.start * x.row_bytes, into, bytes);
        }
        into += bytes;
    }
    lane.finish();
    return with_sizes(lane, std::move(result.object), return_sizes,
                      [&](int p) { return received(p).rows; });
}

// The ranks tell one another their pieces, and meet again once each has room for its result.
Owned alltoall_by_sizes(Lane& lane, const Plain& x, Result& result, PyObject* sizes,
                        PyObject* return_sizes) {
    std::vector<Piece> sent;
    if (!cut_by(sizes, x.rows, lane.world, sent)) return nullptr;
    const Digest digest = Digest(sized_alltoall_call) << x.row_digest();
    if (lane.network) return alltoall_by_sizes_across(lane, digest, x, result, sent, return_sizes);
    std::vector<Piece> received(lane.size);
    const std::size_t table = lane.size * sizeof(Piece);
    if (table > lane.riding) return nullptr;
    lane.offer({reinterpret_cast<const char*>(sent.data()), table});
    if (!lane.open(digest)) return nullptr;

    std::size_t rows = 0;
    for (int p = 0; p < lane.size; ++p) {
        std::memcpy(&received[p], lane.input(p) + lane.rank * sizeof(Piece), sizeof(Piece));
        rows += received[p].rows;
    }
    const bool ready = result.provide(x, rows);
    lane.offer({x.data, x.bytes});
    if (!lane.open(Digest(digest) << ready) || !ready) return nullptr;
    return exchange(
        lane, x, result, return_sizes, [&](int p) { return sent[p]; },
        [&](int p) { return received[p]; });
}

}  // namespace

bool FromRoot::read(const Lane& lane, PyObject* x_object, PyObject* root_object, PyObject* out) {
    root = index_of(root_object), ranks = lane.world;
    if (root < 0 || root >= ranks) return false;
    if (root != lane.world_rank) {
        if (given(x_object) && !x.read(x_object)) return false;
        if (!given(out)) return true;
        if (!result.read_output(out)) return false;
        result.object.reset(Py_NewRef(out));
        expected = result.row_digest() + result.rows;
        return true;
    }
    if (!x.read(x_object) || x.ndim < (call == scatter_call)) return false;
    if (x.ndim > static_cast<int>(std::extent_v<decltype(Outline::shape)>)) return false;
    const Piece own = piece(x.rows, root);
    if (!result.adopt(out, x) || !result.provide(x, own.rows)) return false;
    if (!given(out)) kind = x.kind;
    expected = x.row_digest();
    return !result.overlaps(x) || result.data == x.data + own.start * x.row_bytes;
}

Outline FromRoot::outline() const {
    Outline made{};
    made.type_num = x.dtype->type_num;
    made.ndim = x.ndim;
    made.kind = static_cast<std::int16_t>(x.kind);
    std::copy_n(x.shape, x.ndim, made.shape);
    return made;
}

void FromRoot::provide(const Outline& roots, std::size_t rows) {
    if (result.object) return;
    const Owned dtype = owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(roots.type_num)));
    Plain like;
    like.dtype = reinterpret_cast<PyArray_Descr*>(dtype.get());
    like.ndim = roots.ndim;
    like.shape = roots.shape;
    result.insist(like, rows);
    kind = static_cast<Kind>(roots.kind);
}

Owned lane_broadcast(Lane& lane, Arguments arguments) {
    return from_root(lane, broadcast_call, arguments[0], arguments[1], arguments[2]);
}

Owned lane_scatter(Lane& lane, Arguments arguments) {
    if (index_of(arguments[3]) || given(arguments[4])) return nullptr;
    return from_root(lane, scatter_call, arguments[0], arguments[1], arguments[2]);
}

Owned lane_allgather(Lane& lane, Arguments arguments) { return gather(lane, arguments, everyone); }

Owned lane_gather(Lane& lane, Arguments arguments) {
    const int root = index_of(arguments[4]);
    return root < 0 || root >= lane.world ? nullptr : gather(lane, arguments, root);
}

// Without `sizes`, only for ranks with equal numbers of rows, where each can check its own `out`.
Owned lane_alltoall(Lane& lane, Arguments arguments) {
    PyObject *sizes = arguments[4], *return_sizes = arguments[5];
    Plain x;
    Result result;
    if (!arguments[0] || !x.read(arguments[0]) || !x.ndim) return nullptr;
    if (index_of(arguments[2]) || index_of(arguments[3]) || !is_flag(return_sizes)) return nullptr;
    if (!result.adopt(arguments[1], x) || result.overlaps(x)) return nullptr;
    if (given(sizes)) return alltoall_by_sizes(lane, x, result, sizes, return_sizes);

    const auto piece = [&](int p) { return even_piece(x.rows, p, lane.world); };
    const Piece mine = piece(lane.world_rank);
    if (!result.provide(x, mine.rows * lane.world)) return nullptr;
    const Digest digest = Digest(alltoall_call) << x.row_digest() << x.rows;
    if (lane.network) {
        const Loan loan(x.array, result.array);
        if (!swap_pieces(lane, digest, x.data, x.rows, x.row_bytes, result.data)) return nullptr;
        lane.count();
        return with_sizes(lane, std::move(result.object), return_sizes,
                          [&](int) { return mine.rows; });
    }
    lane.offer({x.data, x.bytes});
    if (!lane.open(digest)) return nullptr;
    return exchange(lane, x, result, return_sizes, piece, [&](int) { return mine; });
}

}  // namespace mpicoll

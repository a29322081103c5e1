// The lane's calls that move data without reducing it. They cut and join along axis 0.
#include <iterator>

#include "engine/python/lane.h"

namespace mpicoll {
namespace {

bool is_false(PyObject* argument) { return !argument || argument == Py_False; }

// Gets `bytes` of a peer's input: from where it can be read, or else from the ring.
void fetch(Lane& lane, int peer, Reader& ring, std::size_t start, char* into, std::size_t bytes) {
    if (const char* input = lane.input(peer)) lane.job.copy(into, input + start, bytes);
    else lane.job.receive(ring, {into, bytes});
}

// Once the ranks have agreed, it is too late for the general path.
void provide(Result& result, const Plain& like, std::size_t rows) {
    if (!result.provide(like, rows)) throw std::bad_alloc();
}

// Broadcast and scatter. The root's slot tells its rows (`length`) and what a row is (`expected`).
// Any other rank's `expected` is the sum of the two for its `out`, or 0 if it has none.
Owned from_root(Lane& lane, Call call, PyObject* x_object, PyObject* root_object, PyObject* out) {
    const int root = index_of(root_object);
    if (root < 0 || root >= lane.size) return nullptr;
    const bool cut = call == scatter_call;
    const auto start_of = [&](std::size_t rows, int p) {
        return cut ? piece_start(rows, p, lane.size) : 0;
    };
    const auto rows_of = [&](std::size_t rows, int p) {
        return cut ? start_of(rows, p + 1) - start_of(rows, p) : rows;
    };

    Plain x;
    Result result;
    std::uint64_t expected = 0;
    if (lane.rank == root) {
        Slot& slot = lane.node.next_slot();
        if (!x_object || !x.read(x_object) || x.ndim < cut) return nullptr;
        if (x.ndim > static_cast<int>(std::size(slot.shape))) return nullptr;
        if (!result.adopt(out, x) || !result.provide(x, rows_of(x.rows, root))) return nullptr;
        if (result.overlaps(x) && result.data != x.data + start_of(x.rows, root) * x.row_bytes)
            return nullptr;
        slot.type_num = x.dtype->type_num;
        slot.ndim = x.ndim;
        std::copy_n(x.shape, x.ndim, slot.shape);
        lane.offer({x.data, x.bytes});
        expected = x.row_digest();
    } else if (given(x_object) && !x.read(x_object)) {
        return nullptr;
    } else if (given(out)) {
        if (!result.read_output(out)) return nullptr;
        result.object.reset(Py_NewRef(out));
        expected = result.row_digest() + result.rows;
    }
    if (!lane.open(Digest(call) << root, x.rows, expected)) return nullptr;

    const std::size_t rows = lane.length(root);
    for (int p = 0; p < lane.size; ++p) {
        const std::uint64_t theirs = lane.expected(p);
        if (p != root && theirs && theirs != lane.expected(root) + rows_of(rows, p)) return nullptr;
    }
    if (!result.object) {
        const Slot& source = lane.node.slot(root);
        const Owned dtype =
            owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(source.type_num)));
        Plain like;
        like.dtype = reinterpret_cast<PyArray_Descr*>(dtype.get());
        like.ndim = source.ndim;
        like.shape = source.shape;
        provide(result, like, rows_of(rows, lane.rank));
    }

    Job& job = lane.job;
    job.begin(result.bytes);
    const std::size_t start = start_of(rows, lane.rank) * result.row_bytes;
    if (lane.rank != root) {
        Reader& ring = cut ? lane.node.from(root) : lane.node.cast_of(root);
        fetch(lane, root, ring, start, result.data, result.bytes);
    } else {
        const bool rings = !lane.input(root) && lane.size > 1;
        if (rings && !cut) job.send(lane.node.cast(), {x.data, x.bytes});
        for (int p = 0; rings && cut && p < lane.size; ++p) {
            if (p == root) continue;
            job.send(lane.node.to(p),
                     {x.data + start_of(rows, p) * x.row_bytes, rows_of(rows, p) * x.row_bytes});
        }
        job.copy(result.data, x.data + start, result.bytes);
    }
    lane.finish();
    return std::move(result.object);
}

// A slot tells the rank's rows (`length`), and one more than those of its `out` (`expected`).
Owned gather(Lane& lane, Arguments arguments, int root) {
    PyObject *x_object = arguments[0], *axis = arguments[1], *out = arguments[2];
    const bool wanted = root == everyone || root == lane.rank;
    Plain x;
    Result result;
    if (!x_object || !x.read(x_object) || !x.ndim || index_of(axis) || !is_false(arguments[3]))
        return nullptr;
    if (wanted && (!result.adopt(out, x) || result.overlaps(x))) return nullptr;
    if (root != lane.rank) lane.offer({x.data, x.bytes});
    const Digest digest = Digest(gather_call) << root << x.row_digest();
    if (!lane.open(digest, x.rows, result.object ? result.rows + 1 : 0)) return nullptr;

    std::size_t rows = 0;
    for (int p = 0; p < lane.size; ++p) rows += lane.length(p);
    for (int p = 0; p < lane.size; ++p) {
        const std::uint64_t expected = lane.expected(p);
        if (expected && expected != rows + 1) return nullptr;
    }
    if (wanted) provide(result, x, rows);

    Node& node = lane.node;
    lane.job.begin(result.bytes);
    const bool cast = root == everyone && lane.size > 2;
    const bool swapping = root == everyone && lane.size == 2 && rows == 2 * x.rows &&
                          !lane.input(0) && !lane.input(1);
    if (root != lane.rank && lane.size > 1 && !lane.input(lane.rank)) {
        const int peer = root == everyone ? 1 - lane.rank : root;
        lane.job.send(cast ? node.cast() : node.to(peer, swapping), {x.data, x.bytes});
    }
    char* into = result.data;
    for (int p = 0; wanted && p < lane.size; ++p) {
        const std::size_t bytes = lane.length(p) * x.row_bytes;
        if (p == lane.rank) lane.job.copy(into, x.data, bytes);
        else fetch(lane, p, cast ? node.cast_of(p) : node.from(p, swapping), 0, into, bytes);
        into += bytes;
    }
    lane.finish();
    return wanted ? std::move(result.object) : none();
}

}  // namespace

Owned lane_broadcast(Lane& lane, Arguments arguments) {
    if (lane.network) return broadcast_across(lane, arguments);
    return from_root(lane, broadcast_call, arguments[0], arguments[1], arguments[2]);
}

Owned lane_scatter(Lane& lane, Arguments arguments) {
    if (index_of(arguments[3]) || given(arguments[4])) return nullptr;
    return from_root(lane, scatter_call, arguments[0], arguments[1], arguments[2]);
}

Owned lane_allgather(Lane& lane, Arguments arguments) {
    return lane.network ? allgather_across(lane, arguments) : gather(lane, arguments, everyone);
}

Owned lane_gather(Lane& lane, Arguments arguments) {
    const int root = index_of(arguments[4]);
    return root < 0 || root >= lane.size ? nullptr : gather(lane, arguments, root);
}

// Only for ranks with equal numbers of rows, where each can check its own `out`.
Owned lane_alltoall(Lane& lane, Arguments arguments) {
    Plain x;
    Result result;
    if (!arguments[0] || !x.read(arguments[0]) || !x.ndim) return nullptr;
    if (index_of(arguments[2]) || index_of(arguments[3]) || given(arguments[4]) ||
        !is_false(arguments[5]))
        return nullptr;
    const auto start_of = [&](int p) { return piece_start(x.rows, p, lane.size); };
    const std::size_t start = start_of(lane.rank), rows = start_of(lane.rank + 1) - start;
    if (!result.adopt(arguments[1], x) || !result.provide(x, rows * lane.size) ||
        result.overlaps(x))
        return nullptr;
    lane.offer({x.data, x.bytes});
    if (!lane.open(Digest(alltoall_call) << x.row_digest() << x.rows)) return nullptr;

    lane.job.begin(result.bytes);
    const std::size_t bytes = rows * x.row_bytes;
    const bool rings = !lane.input(lane.rank);
    for (int p = 0; p < lane.size; ++p) {
        const char* piece = x.data + start_of(p) * x.row_bytes;
        char* into = result.data + p * bytes;
        if (p == lane.rank) {
            lane.job.copy(into, piece, bytes);
            continue;
        }
        const std::size_t sent = (start_of(p + 1) - start_of(p)) * x.row_bytes;
        const bool swapping = rings && !lane.input(p) && sent == bytes;
        if (rings) lane.job.send(lane.node.to(p, swapping), {piece, sent});
        fetch(lane, p, lane.node.from(p, swapping), start * x.row_bytes, into, bytes);
    }
    lane.finish();
    return std::move(result.object);
}

}  // namespace mpicoll

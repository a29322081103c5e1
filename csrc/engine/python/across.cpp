#include "engine/python/across.h"

namespace mpicoll {
namespace {

constexpr std::size_t least_strand = 16 << 10, broadcast_stage = 1 << 20;

template <class Function>
void point(Function& function, PyObject* addresses, Py_ssize_t index) {
    const Owned address = owned(PySequence_GetItem(addresses, index));
    function = reinterpret_cast<Function>(PyLong_AsVoidPtr(address.get()));
    if (!function) raise(PyExc_ValueError, "not the address of a function");
}

// The ranks of the node that is this many ahead of node `from`, in a circle.
const std::vector<int>& node_ahead(const Lane& lane, int from, int distance) {
    const int count = static_cast<int>(lane.nodes.size());
    return lane.nodes[(from + distance + count) % count];
}

Span share_of(const char* data, std::size_t bytes, int index, int count) {
    const std::size_t start = share_start(bytes, index, count);
    return {data + start, share_start(bytes, index + 1, count) - start};
}

// The node's first `owners` ranks each have a share of `data`, and cast it to the rest.
void cast_shares(Lane& lane, char* data, std::size_t bytes, int owners) {
    lane.job.begin(bytes);
    for (int p = 0; p < owners && lane.size > 1; ++p) {
        const Span share = share_of(data, bytes, p, owners);
        if (p == lane.rank) lane.job.send(lane.node.cast(), {share.data, share.bytes});
        else lane.job.receive(lane.node.cast_of(p), {share.data, share.bytes});
    }
    lane.run_job();
}

// Passes a strand down a binary tree of this rank's likes on all nodes, as a pipeline.
void pass_down(Lane& lane, int origin, const char* from, char* into, std::size_t bytes) {
    const int count = static_cast<int>(lane.nodes.size());
    const int place = (lane.node_of[lane.world_rank] - origin + count) % count;
    const auto like = [&](int other) { return node_ahead(lane, origin, other)[lane.rank]; };
    const std::size_t stage = count > 3 ? broadcast_stage : bytes;
    for (std::size_t sent = 0, held = 0; sent < bytes;) {
        const std::size_t arriving = std::min(stage, bytes - held);
        if (place) lane.network->receive(like((place - 1) / 2), into + held, arriving);
        for (int child = 2 * place + 1; child < std::min(2 * place + 3, count); ++child)
            lane.network->send(like(child), from + sent, held - sent);
        lane.network->flush();
        sent = std::exchange(held, held + arriving);
    }
}

}  // namespace

void Lane::connect(PyObject* args) {
    Mpi mpi{};
    Network::Schedule schedule{};
    PyObject *addresses, *partners, *members, *unread, *owed, *check;
    unsigned long long comm, byte;
    Py_ssize_t most;
    parse(args, "O(KKn)(iiiii)(iiO)iOO!O!O", &addresses, &comm, &byte, &most, &mpi.meet_tag,
          &mpi.data_tag, &mpi.envelope_tag, &mpi.first_spare_tag, &mpi.spare_tags, &schedule.host,
          &schedule.guest, &partners, &world_rank, &members, &PyList_Type, &unread, &PySet_Type,
          &owed, &check);
    mpi.comm = comm, mpi.byte = byte, mpi.longest = most;
    strays.reset(Py_NewRef(unread));
    recalls_owed_.reset(Py_NewRef(owed));
    check_recalls_.reset(Py_NewRef(check));
    point(mpi.isend, addresses, 0), point(mpi.irecv, addresses, 1),
        point(mpi.improbe, addresses, 2);
    point(mpi.get_count, addresses, 3), point(mpi.imrecv, addresses, 4),
        point(mpi.test, addresses, 5);
    point(mpi.cancel, addresses, 6);
    for_each(partners, [&](PyObject* item) {
        int peer, above;
        parse(item, "ip", &peer, &above);
        schedule.partners.push_back({peer, above != 0});
    });

    int fullest = size;
    world = 0;
    for_each(members, [&](PyObject* ranks) {
        std::vector<int>& on_node = nodes.emplace_back();
        for_each(ranks, [&](PyObject* each) { on_node.push_back(index_of(each)); });
        const int count = static_cast<int>(on_node.size());
        world += count, fullest = std::max(fullest, count), emptiest = std::min(emptiest, count);
    });
    node_of.resize(world);
    for (std::size_t index = 0; index < nodes.size(); ++index)
        for (int each : nodes[index]) node_of[each] = static_cast<int>(index);

    riding = riding_limit(fullest);
    longest = emptiest == fullest ? SIZE_MAX : riding;
    const auto await = [this](const Network::Ready& ready, bool moving) {
        if (soon(ready)) return;
        awaited = &ready;
        wait(moving ? Awaiting::transfer : Awaiting::nodes);
    };
    const auto vouch = [this](const std::vector<int>& sources) {
        const Owned until =
            owned(PyObject_CallFunction(check_recalls_.get(), "(N)", list_of(sources)));
        const std::chrono::duration<double> seconds(PyFloat_AsDouble(until.get()));
        return Clock::time_point(std::chrono::duration_cast<Clock::duration>(seconds));
    };
    network = std::make_unique<Network>(mpi, std::move(schedule), await, vouch);
}

void Lane::break_off() {
    network->cancel();
    for (const int peer : network->correspondents())
        if (PySet_Add(recalls_owed_.get(), owned(PyLong_FromLong(peer)).get())) throw Raised{};
}

bool Lane::open_across(const Digest& digest, char* body, std::size_t bytes,
                       const Network::Merge& merge) {
    const bool agreed = rank == 0 && network->meet(digest.value(), body, bytes, merge);
    if (size == 1) return agreed;
    if (rank == 0) offer({body, bytes});
    open(Digest(closing_call), agreed);
    if (!length(0)) return false;
    if (rank != 0) std::copy_n(input(0), bytes, body);
    return true;
}

// Each rank's part is zero but for its own note.
const char* gather_notes(Lane& lane, const Digest& digest, Span note) {
    const std::size_t bytes = note.bytes * lane.world;
    lane.packed.assign(bytes + 1, 0);
    char* all = lane.packed.data();
    std::copy_n(note.data, note.bytes, all + lane.world_rank * note.bytes);
    return merge_bits(lane, digest, all, bytes) ? all : nullptr;
}

bool swap_pieces(Lane& lane, const Digest& digest, const char* x, std::size_t rows,
                 std::size_t row_bytes, char* out) {
    const std::size_t bytes = rows * row_bytes;
    const Piece own = even_piece(rows, lane.world_rank, lane.world);
    if (bytes * lane.world <= lane.riding) {
        const char* all = gather_notes(lane, digest, {x, bytes});
        for (int p = 0; all && p < lane.world; ++p)
            out = std::copy_n(all + p * bytes + own.start * row_bytes, own.rows * row_bytes, out);
        return all != nullptr;
    }
    if (!lane.agree(digest)) return false;
    std::vector<Piece> sent, received;
    for (int p = 0; p < lane.world; ++p) {
        sent.push_back(even_piece(rows, p, lane.world));
        received.push_back({p * own.rows, own.rows});
    }
    alltoall_across(lane, x, out, row_bytes, sent, received);
    return true;
}

// Each rank reduces a share within its node, then with its likes on the other nodes, and casts it.
void allreduce_across(Lane& lane, const Reducer& reducer, Span x, char* out) {
    for (std::size_t at = 0; at < x.bytes; at += segment) {
        const std::size_t bytes = std::min(x.bytes - at, segment);
        if (lane.size == 1) {
            lane.network->allreduce(reducer, x.data + at, out + at, bytes);
            continue;
        }
        lane.pieces.clear();
        for (int p = 0; p < lane.size; ++p)
            lane.pieces.push_back(share_of(x.data + at, bytes, p, lane.size));
        const Span own = lane.pieces[lane.rank];
        char* total = out + (own.data - x.data);
        plan_reduce_scatter(lane.node, lane.job, reducer, lane.pieces, total);
        lane.run_job();
        lane.network->allreduce(reducer, total, total, own.bytes);
        cast_shares(lane, out + at, bytes, lane.size);
    }
}

// In each round a rank doubles the number of ranks that its prefix covers.
void scan_across(Lane& lane, const Reducer& reducer, Span x, char* out, bool exclusive) {
    const int rank = lane.world_rank;
    for (std::size_t at = 0; at < x.bytes; at += segment / 2) {
        const std::size_t bytes = std::min(x.bytes - at, segment / 2);
        char* arrived = lane.scratch((1 + exclusive) * bytes);
        char* folded = exclusive ? arrived + bytes : out + at;
        const char* prefix = x.data + at;
        const auto shift = [&](int distance, char* into) {
            if (rank + distance < lane.world) lane.network->send(rank + distance, prefix, bytes);
            if (rank >= distance) lane.network->receive(rank - distance, into, bytes);
            lane.network->flush();
        };
        for (int distance = 1; distance < lane.world; distance *= 2) {
            shift(distance, arrived);
            if (rank < distance) continue;
            const char* pair[] = {arrived, std::exchange(prefix, folded)};
            reducer(folded, pair, 2, bytes);
        }
        if (exclusive) shift(1, out + at);
        else if (prefix != folded) reducer(folded, &prefix, 1, bytes);
    }
}

// The first ranks of each node carry a strand each between the nodes.
void broadcast_across(Lane& lane, int root, const char* x, char* out, std::size_t bytes) {
    const int origin = lane.node_of[root];
    const std::vector<int>& first = lane.nodes[origin];
    const bool at_origin = origin == lane.node_of[lane.world_rank];
    if (at_origin && lane.size > 1) {
        const auto place = std::find(first.begin(), first.end(), root) - first.begin();
        lane.job.begin(bytes);
        if (x) lane.job.send(lane.node.cast(), {x, bytes});
        else lane.job.receive(lane.node.cast_of(static_cast<int>(place)), {out, bytes});
        lane.run_job();
    }
    const int strands = std::clamp<std::size_t>(bytes / least_strand, 1, lane.emptiest);
    if (lane.rank < strands) {
        const char* from = x ? x : out;
        const Span strand = share_of(from, bytes, lane.rank, strands);
        pass_down(lane, origin, strand.data, out + (strand.data - from), strand.bytes);
    }
    if (!at_origin) cast_shares(lane, out, bytes, strands);
    if (x) deliver(lane, {x, bytes}, out);
}

// A piece enters each node once, through the rank that has its owner's place there, which casts it.
void allgather_across(Lane& lane, Span x, char* out) {
    const int here = lane.node_of[lane.world_rank];
    const auto for_each_held = [&](int holder, const std::vector<int>& ranks, auto visit) {
        for (std::size_t i = holder; i < ranks.size(); i += lane.size)
            visit(ranks[i], out + ranks[i] * x.bytes);
    };
    for (int distance = 1; distance < static_cast<int>(lane.nodes.size()); ++distance) {
        const std::vector<int>& ahead = node_ahead(lane, here, distance);
        lane.network->send(ahead[lane.rank % ahead.size()], x.data, x.bytes);
        for_each_held(lane.rank, node_ahead(lane, here, -distance), [&](int owner, char* place) {
            lane.network->receive(owner, place, x.bytes);
        });
    }
    deliver(lane, x, out + lane.world_rank * x.bytes);
    if (lane.size == 1) return;

    std::vector<Views> held(lane.size);
    lane.job.begin(x.bytes * lane.world);
    for (int p = 0; p < lane.size; ++p) {
        for (const std::vector<int>& ranks : lane.nodes)
            for_each_held(p, ranks, [&](int, char* place) {
                held[p].emplace_back(place, 0, nullptr, nullptr, x.bytes);
            });
        if (p == lane.rank) lane.job.send(lane.node.cast(), Stream(held[p]));
        else lane.job.receive(lane.node.cast_of(p), Stream(held[p]));
    }
    lane.run_job();
}

void alltoall_across(Lane& lane, const char* x, char* out, std::size_t row_bytes,
                     const std::vector<Piece>& sent, const std::vector<Piece>& received) {
    const int rank = lane.world_rank;
    for (int distance = 1; distance < lane.world; ++distance) {
        const int to = (rank + distance) % lane.world;
        const int from = (rank - distance + lane.world) % lane.world;
        lane.network->send(to, x + sent[to].start * row_bytes, sent[to].rows * row_bytes);
        lane.network->receive(from, out + received[from].start * row_bytes,
                              received[from].rows * row_bytes);
    }
    deliver(lane, {x + sent[rank].start * row_bytes, sent[rank].rows * row_bytes},
            out + received[rank].start * row_bytes);
}

void deliver(Lane& lane, Span own, char* place) {
    lane.network->post();
    lane.job.begin(own.bytes * lane.world);
    lane.job.copy(place, own.data, own.bytes);
    lane.run_job();
    lane.network->flush();
}

}  // namespace mpicoll

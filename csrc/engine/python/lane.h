// The lane serves plain calls without entering Python: on one node and across nodes.
//
// It is optimistic. A rank whose arguments are plain opens the call with a digest that has the lane
// bit. If all ranks did so, and their digests and lengths agree, the call goes ahead. If not, each
// of them sees that in the same slots, and they all start over on the general path, which knows how
// to explain an error or to serve an unusual array. Nothing has been written by then.
#pragma once

#include <cstdint>

#include "engine/network.h"
#include "engine/python/api.h"
#include "engine/spin.h"

namespace mpicoll {

class Digest {
  public:
    explicit Digest(std::uint64_t seed) { *this << seed; }

    Digest& operator<<(std::uint64_t value) {
        state_ = (state_ ^ value) * 0x9e3779b97f4a7c15;
        state_ ^= state_ >> 29;
        return *this;
    }
    std::uint64_t value() const { return state_ | lane_bit; }

  private:
    std::uint64_t state_ = 0x243f6a8885a308d3;
};

// Built in, numeric, and in native byte order.
inline bool has_plain_dtype(PyArrayObject* array) {
    const int type = PyArray_TYPE(array);
    return (type < NPY_OBJECT || type == NPY_HALF) && PyArray_ISNOTSWAPPED(array);
}

// A C-contiguous ndarray of such a dtype.
struct Plain {
    bool read(PyObject* object) {
        if (!PyArray_CheckExact(object)) return false;
        auto* found = reinterpret_cast<PyArrayObject*>(object);
        if (!PyArray_IS_C_CONTIGUOUS(found) || !has_plain_dtype(found)) return false;
        array = object;
        dtype = PyArray_DESCR(found);
        data = PyArray_BYTES(found);
        ndim = PyArray_NDIM(found);
        shape = PyArray_DIMS(found);
        row_bytes = PyDataType_ELSIZE(dtype);
        for (int axis = 1; axis < ndim; ++axis) row_bytes *= shape[axis];
        rows = ndim ? shape[0] : 1;
        bytes = rows * row_bytes;
        return true;
    }
    bool read_output(PyObject* object) {
        return read(object) && PyArray_ISWRITEABLE(reinterpret_cast<PyArrayObject*>(object));
    }

    // Stands for the dtype and for all of the shape but the number of rows.
    std::uint64_t row_digest() const {
        Digest digest(dtype->kind | PyDataType_ELSIZE(dtype) << 8 | ndim << 16);
        for (int axis = 1; axis < ndim; ++axis) digest << shape[axis];
        return digest.value();
    }
    bool overlaps(const Plain& other) const {
        return data < other.data + other.bytes && other.data < data + bytes;
    }

    PyObject* array = nullptr;
    char* data = nullptr;
    std::size_t bytes = 0, rows = 0, row_bytes = 0;
    PyArray_Descr* dtype = nullptr;
    int ndim = 0;
    const npy_intp* shape = nullptr;
};

// The array that a call returns: the caller's `out`, or a new one.
struct Result : Plain {
    // False if `out` is given but is not plain, or has other rows than `like`.
    bool adopt(PyObject* out, const Plain& like);
    // Unless an `out` was adopted, makes an array of this many rows. False if memory is short.
    bool provide(const Plain& like, std::size_t count);
    // The same once the ranks have agreed, when it is too late for the general path.
    void insist(const Plain& like, std::size_t count) {
        if (!provide(like, count)) throw std::bad_alloc();
    }

    Owned object;
};

// Rows of an array: a rank's piece for a peer, or a peer's for it.
struct Piece {
    std::uint64_t start, rows;
};

// Piece `index` of `count`, when `rows` are cut as np.array_split cuts them.
inline Piece even_piece(std::size_t rows, std::size_t index, std::size_t count) {
    const std::size_t least = rows / count, longer = rows % count;
    return {least * index + std::min(index, longer), least + (index < longer)};
}

// Every rank reads every payload, so on a large node they must be shorter.
inline std::size_t riding_limit(int size) {
    return std::clamp<std::size_t>(65536 / size, line, payload_bytes);
}

struct LaneObject;

class Lane {
  public:
    Lane(NodeObject::State& state, const LaneObject& owner);

    Node& node;
    Job& job;
    // On this node, and in all.
    const int rank, size;
    int world, world_rank;
    // Inputs up to the first size ride in the slot. Those past the second are not reduced.
    std::size_t riding, longest = SIZE_MAX;

    // There is a network if the communicator has other nodes.
    std::unique_ptr<Network> network;
    // With it come the ranks of each node, each rank's node, and the fewest ranks on any.
    std::vector<std::vector<int>> nodes;
    std::vector<int> node_of;
    int emptiest = size;
    Owned strays;  // The list in which Python finds the letters that the lane could not use.
    const Network::Ready* awaited = nullptr;
    void connect(PyObject* args);
    // For a call that has broken off: withdraws its receives, and notes whom it owes a recall.
    void break_off();
    // Follows `open`. Tells whether the other nodes agree too, and if so merges the nodes' bodies.
    bool open_across(const Digest& digest, char* body, std::size_t bytes,
                     const Network::Merge& merge);
    // Opens a call that brings nothing but its digest, on all nodes.
    bool agree(const Digest& digest);

    // Says in the slot where this rank's input is: riding, in its arena, or still to be sent.
    void offer(Span x, bool shareable = true, const char* out = nullptr);
    // Meets the other ranks, and tells whether they are all here with this digest.
    bool open(const Digest& digest, std::uint64_t length = 0, std::uint64_t expected = 0);
    // What a rank gave to `open`. A rank never reads its own slot: on some processors a peer's read
    // moves the line to that peer's cache.
    std::uint64_t length(int peer) const {
        return peer == rank ? own_length_ : node.slot(peer).length;
    }
    std::uint64_t expected(int peer) const {
        return peer == rank ? own_expected_ : node.slot(peer).expected;
    }
    // A rank's input, if it can be read without a ring.
    const char* input(int peer) const;
    // All ranks' inputs from byte `start`, and their outputs, if all can be read without a ring.
    const InArenas& arrays(std::size_t start = 0);

    // Spins for a short while, at first without giving up the GIL, which can be slow to get back.
    template <class Ready>
    bool soon(Ready ready) {
        constexpr int polls_with_gil = 64;
        for (int i = node.crowded ? 1 : polls_with_gil; i > 0; --i, relax())
            if (ready()) return true;
        WithoutGil released;
        return spin(node.crowded, ready);
    }

    // Whether Python has no message on its hands that one on the lane could overtake.
    bool mail_is_clear() const;

    void run_job() { run(Awaiting::job); }
    // Runs the job of a point-to-point call, and names the ranks that it still needs.
    void run_mail(int dest, int source);
    std::vector<int> correspondents() const;
    // Runs the job, waits until no peer reads this rank's arena, and counts the call.
    void finish();
    // The same for a call that has needed nothing but the slots.
    void count();

    // Scratch space that keeps its capacity from call to call.
    std::vector<Span> pieces;
    std::vector<char> packed;
    char* scratch(std::size_t bytes) {
        if (scratch_.size() <= bytes) scratch_.resize(bytes + 1);
        return scratch_.data();
    }

    std::uint64_t completed = 0;
    // Calls of the general path that are running or queued, and other reasons to stay off the lane.
    int holds = 0;
    const char* serving = nullptr;  // The name of the call that is on the lane.
    // Whether peers count on that call to go on.
    bool opened = false;
    // The half of a sendrecv that the lane has seen to, where the other is left to the general
    // path.
    bool sent = false;
    Owned received;
    std::uint64_t tickets = 0;  // Offers of long messages so far.

  private:
    enum class Awaiting { node, job, mail, nodes, transfer };

    void run(Awaiting what);
    void meet();
    void meet_to_close();
    void wait(Awaiting what);

    const LaneObject& owner_;
    Owned recalls_owed_, check_recalls_;
    InArenas arrays_;
    std::vector<char> scratch_;
    const char *offered_ = nullptr, *own_input_ = nullptr;
    char brief_[sizeof Slot::brief] = {};
    std::uint64_t own_length_ = 0, own_expected_ = 0;
    std::size_t rode_ = 0;
    int dest_ = -1, source_ = -1;
    std::uint32_t own_flags_ = 0, any_flags_ = 0, all_flags_ = 0;
};

struct LaneObject {
    PyObject_HEAD
    PyObject *node, *wait, *fail, *started, *unclaimed;
    Lane* lane;
};

// The calls. Each takes its arguments in the order of shortcut.cpp's table, with null for those not
// given, and returns null to ask for the general path.
using Arguments = PyObject* const*;
Owned lane_barrier(Lane&, Arguments);
Owned lane_allreduce(Lane&, Arguments);
Owned lane_reduce(Lane&, Arguments);
Owned lane_scan(Lane&, Arguments);
Owned lane_reduce_scatter(Lane&, Arguments);
Owned lane_broadcast(Lane&, Arguments);
Owned lane_scatter(Lane&, Arguments);
Owned lane_allgather(Lane&, Arguments);
Owned lane_gather(Lane&, Arguments);
Owned lane_alltoall(Lane&, Arguments);
Owned lane_argmax(Lane&, Arguments);
Owned lane_argmin(Lane&, Arguments);
Owned lane_send(Lane&, Arguments);
Owned lane_recv(Lane&, Arguments);
Owned lane_sendrecv(Lane&, Arguments);
Owned lane_follow(Lane&, Arguments);

enum Call : std::uint64_t {
    barrier_call,
    reduce_call,
    reduce_dict_call,
    scan_call,
    reduce_scatter_call,
    broadcast_call,
    scatter_call,
    gather_call,
    alltoall_call,
    sized_alltoall_call,
    argmax_call,
    argmin_call,
    route_call,
    exact_sum_call,
    exact_dot_call,
    exact_vdot_call,
    closing_call,
};

// Adds up, in place, the limbs of one of the exact sums.
Owned lane_add_limbs(Lane&, PyObject* limbs, Call);
template <Call call>
Owned lane_exact(Lane& lane, Arguments arguments) {
    return lane_add_limbs(lane, arguments[0], call);
}

inline bool given(PyObject* argument) { return argument && argument != Py_None; }
inline Owned none() { return Owned(Py_NewRef(Py_None)); }

// The value of a small int that is not negative, 0 if it was left out, and otherwise -1.
inline int index_of(PyObject* argument) {
    if (!argument) return 0;
    if (!PyLong_CheckExact(argument)) return -1;
    int overflow;
    const long value = PyLong_AsLongAndOverflow(argument, &overflow);
    return value >= 0 && value <= INT32_MAX ? static_cast<int>(value) : -1;
}

}  // namespace mpicoll

// The lane across nodes. Ranks meet on their node, its first rank meets those of the other nodes,
// and the ranks meet again to hear how that went.
//
// It serves barrier and allreduce. Short broadcasts and gathers go as the bitwise or of buffers
// that are zero but for a rank's own part.
#include <cstring>

#include "engine/python/stand_ins.h"

namespace mpicoll {
namespace {

constexpr std::size_t segment = 8 << 20;  // Bounds the network's scratch space.

// What a broadcast opens with. All but the last two fields are the root's.
struct Announcement {
    std::uint64_t form, bytes;
    std::int16_t type_num, ndim;
    Kind kind;
    npy_intp shape[8];
    char brief[64];
    // The bits that are set in some rank's form of `out`, and those that are clear in some.
    std::uint64_t set, clear;
};

char* zeroed(Lane& lane, std::size_t bytes) {
    lane.packed.assign(bytes + 1, 0);
    return lane.packed.data();
}

template <class Function>
void point(Function& function, PyObject* addresses, Py_ssize_t index) {
    const Owned address = owned(PySequence_GetItem(addresses, index));
    function = reinterpret_cast<Function>(PyLong_AsVoidPtr(address.get()));
    if (!function) raise(PyExc_ValueError, "not the address of a function");
}

}  // namespace

void Lane::connect(PyObject* args) {
    Mpi mpi{};
    Network::Schedule schedule{};
    PyObject *addresses, *partners;
    unsigned long long comm, byte;
    int fullest, even;
    parse(args, "OKKii(iiO)iiip", &addresses, &comm, &byte, &mpi.meet_tag, &mpi.data_tag,
          &schedule.host, &schedule.guest, &partners, &world_rank, &world, &fullest, &even);
    mpi.comm = comm, mpi.byte = byte;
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
    riding = riding_limit(fullest);
    longest = even ? SIZE_MAX : riding;
    network = std::make_unique<Network>(mpi, std::move(schedule),
                                        [this](const Network::Ready& ready, bool moving) {
                                            if (soon(ready)) return;
                                            awaited = &ready;
                                            wait(moving ? Awaiting::transfer : Awaiting::nodes);
                                        });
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

// Each rank reduces a share within its node, then with its like on the other nodes, and casts it.
void Lane::allreduce_across(const Reducer& reducer, Span x, char* out) {
    for (std::size_t at = 0; at < x.bytes; at += segment) {
        const std::size_t bytes = std::min(x.bytes - at, segment);
        if (size == 1) {
            network->allreduce(reducer, x.data + at, out + at, bytes);
            continue;
        }
        pieces.clear();
        for (int p = 0; p < size; ++p) {
            const std::size_t start = share_start(bytes, p, size);
            pieces.push_back({x.data + at + start, share_start(bytes, p + 1, size) - start});
        }
        const auto place = [&](int p) { return out + (pieces[p].data - x.data); };
        plan_reduce_scatter(node, job, reducer, pieces, place(rank));
        run_job();
        network->allreduce(reducer, place(rank), place(rank), pieces[rank].bytes);
        job.begin(x.bytes);
        job.send(node.cast(), {place(rank), pieces[rank].bytes});
        for (int p = 0; p < size; ++p)
            if (p != rank) job.receive(node.cast_of(p), {place(p), pieces[p].bytes});
        run_job();
    }
}

Owned broadcast_across(Lane& lane, Arguments arguments) {
    PyObject *x_object = arguments[0], *out = arguments[2];
    const int root = index_of(arguments[1]);
    const std::size_t most = std::min(most_merged, lane.longest);
    Announcement said{};
    Input x;
    Result result;
    if (root < 0 || root >= lane.world || sizeof said > lane.longest) return nullptr;
    if ((root == lane.world_rank || given(x_object)) && !x.read(x_object)) return nullptr;
    if (given(out)) {
        if (!result.read_output(out) || result.bytes > most) return nullptr;
        result.object.reset(Py_NewRef(out));
        said.set = result.row_digest() + result.rows;
        said.clear = ~said.set;
    }
    if (root == lane.world_rank) {
        if (x.bytes > most || x.ndim > static_cast<int>(std::size(said.shape))) return nullptr;
        said.form = x.row_digest() + x.rows;
        said.bytes = x.bytes;
        said.type_num = x.dtype->type_num;
        said.ndim = x.ndim;
        said.kind = x.kind;
        std::copy_n(x.shape, x.ndim, said.shape);
        if (x.bytes <= sizeof said.brief) std::copy_n(x.data, x.bytes, said.brief);
    }
    char* data = zeroed(lane, sizeof said);
    std::memcpy(data, &said, sizeof said);
    const Digest digest = Digest(broadcast_call) << root;
    if (!merge_bits(lane, digest, data, sizeof said)) return nullptr;
    std::memcpy(&said, data, sizeof said);
    if ((said.set & ~said.form) || (said.clear & said.form)) return nullptr;

    data = said.brief;
    if (said.bytes > sizeof said.brief) {
        data = zeroed(lane, said.bytes);
        if (root == lane.world_rank) std::copy_n(x.data, x.bytes, data);
        merge_bits(lane, digest, data, said.bytes);
    }
    if (!result.object)
        result.object = owned(PyArray_SimpleNew(said.ndim, said.shape, said.type_num));
    std::copy_n(data, said.bytes, PyArray_BYTES(array_of(result.object.get())));
    lane.count();
    return as_kind(std::move(result.object), given(out) ? Kind::array : said.kind);
}

// Only for ranks with equal numbers of rows.
Owned gather_across(Lane& lane, Arguments arguments, int root) {
    const bool wanted = root == everyone || root == lane.world_rank;
    Input x;
    Result result;
    if (!x.read(arguments[0]) || index_of(arguments[1])) return nullptr;
    if (arguments[3] && arguments[3] != Py_False) return nullptr;
    const Digest digest = Digest(gather_call) << root << x.row_digest() << x.rows;
    const std::size_t bytes = x.bytes * lane.world;
    x.make_row();
    if (bytes > std::min(most_merged, lane.longest)) return nullptr;
    if (wanted && !(result.adopt(arguments[2], x) && result.provide(x, x.rows * lane.world)))
        return nullptr;
    char* data = zeroed(lane, bytes);
    std::copy_n(x.data, x.bytes, data + lane.world_rank * x.bytes);
    if (!merge_bits(lane, digest, data, bytes)) return nullptr;
    std::copy_n(data, result.bytes, result.data);
    lane.count();
    return wanted ? std::move(result.object) : none();
}

}  // namespace mpicoll

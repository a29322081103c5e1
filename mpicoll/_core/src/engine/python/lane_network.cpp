// The lane across nodes, which serves barrier and allreduce. Ranks meet on their node, its first
// rank meets those of the other nodes, and the ranks meet again to hear how that went.
#include <cstring>

#include "engine/python/lane.h"

namespace mpicoll {
namespace {

constexpr std::size_t segment = 8 << 20;  // Bounds the network's scratch space.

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
    parse(args, "OKKii(iiO)iip", &addresses, &comm, &byte, &mpi.meet_tag, &mpi.data_tag,
          &schedule.host, &schedule.guest, &partners, &world, &fullest, &even);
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
    if (!node.slot(0).length) return false;
    std::copy_n(input(0), bytes, body);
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

}  // namespace mpicoll

// The MPI library that mpi4py has loaded, called through addresses so that none is linked.
// These are its point-to-point calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/fault.h"

namespace mpicoll {

// A handle is an int in some MPIs and a pointer in others. Either fits here, and is passed alike.
using MpiHandle = std::uintptr_t;

struct Mpi {
    // In the order in which Python looks them up.
    struct Functions {
        int (*isend)(const void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*);
        int (*issend)(const void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*);
        int (*irecv)(void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*);
        int (*improbe)(int, int, MpiHandle, int*, MpiHandle*, void*);
        int (*get_count)(const void*, MpiHandle, int*);
        int (*imrecv)(void*, int, MpiHandle, MpiHandle*, MpiHandle*);
        int (*test)(MpiHandle*, int*, void*);
        int (*cancel)(MpiHandle*);
    };
    struct Probed {
        MpiHandle message;
        int source, bytes;
    };

    static constexpr int packet_tag = 0;

    static void check(int code) {
        if (code) throw Fault{Fault::mpi, code};
    }

    // A synchronous send is done only once it has been matched.
    MpiHandle send(const char* data, std::size_t bytes, int rank, int tag,
                   bool synchronous = false) const {
        MpiHandle request = 0;
        const auto start = synchronous ? call.issend : call.isend;
        check(start(data, static_cast<int>(bytes), byte, rank, tag, comm, &request));
        return request;
    }
    MpiHandle receive(char* room, std::size_t bytes, int rank, int tag) const {
        MpiHandle request = 0;
        check(call.irecv(room, static_cast<int>(bytes), byte, rank, tag, comm, &request));
        return request;
    }
    // Claims the next message of packets, from any rank. It also lets MPI progress.
    // A wildcard receive that is posted ahead would save a call, but that hung under MPICH on UCX.
    bool probe(Probed& probed) const {
        Status status;
        int found = 0;
        probed.message = 0;
        check(call.improbe(any_source, packet_tag, comm, &found, &probed.message, &status));
        if (!found) return false;
        std::memcpy(&probed.source, status.fields + source_offset, sizeof probed.source);
        check(call.get_count(&status, byte, &probed.bytes));
        return true;
    }
    MpiHandle receive(char* room, Probed& probed) const {
        MpiHandle request = 0;
        check(call.imrecv(room, probed.bytes, byte, &probed.message, &request));
        return request;
    }
    bool done(MpiHandle& request) const {
        Status status;
        int complete = 0;
        check(call.test(&request, &complete, &status));
        return complete != 0;
    }
    // For a call that has broken off, so errors no longer matter. True if the request is over.
    bool give_up(MpiHandle& request, bool cancel) const {
        Status status;
        int complete = 0;
        if (cancel) call.cancel(&request);
        return !call.test(&request, &complete, &status) && complete;
    }

    Functions call;
    MpiHandle comm, byte;
    int any_source, last_tag;
    std::size_t source_offset;  // Of MPI_SOURCE in a status.

  private:
    struct alignas(16) Status {
        char fields[128];
    };
};

}  // namespace mpicoll

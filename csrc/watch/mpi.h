// The program's MPI library, of which no header is known when this is built.
#pragma once

#include <cstddef>
#include <cstdint>

#include "watch/calls.h"

#define MPICOLL_EXPORT extern "C" __attribute__((visibility("default")))

namespace mpicoll::watch {

// Every argument of a watched call travels in one register or stack slot. Only the lower half of an
// int's is defined, and a handle is an int in some MPIs.
using Word = std::uintptr_t;

// The function that would have been called without this library: another tool's, or MPI's.
void* find_next(const char* name, const void* caller);
void* find_next(Call call, bool large, const void* caller);
// Whether this function is an MPI library's or a tool's, and not a serial stand-in's, as in MUMPS.
bool is_backed_by_mpi(const void* function);
// Whether the MPI library that is loaded, or being loaded, has calls for large counts.
bool has_large_counts();

struct Mpi {
    struct alignas(16) Status {
        int fields[32];
    };
    using Callback = int (*)(Word, int, void*, void*);

    // False if its binary interface is of no known family.
    bool load();

    Word handle(Word given) const { return given & mask; }
    Word handle_at(Word array, int index = 0) const {
        if (mask == UINT32_MAX) return reinterpret_cast<const std::uint32_t*>(array)[index];
        return reinterpret_cast<const Word*>(array)[index];
    }
    int source_of(const Status& status) const { return status.fields[source_field]; }
    int tag_of(const Status& status) const { return status.fields[source_field + 1]; }
    // Has `deleted` called when the communicator is freed. `key` starts as 0.
    void notify(Word comm, int& key, Callback deleted) const;

    Word mask, world, self, null_comm, null_request, byte, bitwise_and, errors_return;
    int any_source, any_tag, proc_null, multiple, source_field;
    bool is_open_mpi;

    int (*Query_thread)(int*);
    int (*Abort)(Word, int);
    int (*Comm_rank)(Word, int*);
    int (*Comm_size)(Word, int*);
    int (*Comm_remote_size)(Word, int*);
    int (*Comm_test_inter)(Word, int*);
    int (*Comm_get_name)(Word, char*, int*);
    int (*Comm_dup)(Word, Word*);
    int (*Comm_free)(Word*);
    int (*Comm_set_errhandler)(Word, Word);
    int (*Comm_create_keyval)(void*, Callback, int*, void*);
    int (*Comm_set_attr)(Word, int, void*);
    int (*Comm_group)(Word, Word*);
    int (*Group_translate_ranks)(Word, int, const int*, Word, int*);
    int (*Group_free)(Word*);
    int (*Allreduce)(const void*, void*, int, Word, Word, Word);
    int (*Barrier)(Word);
    int (*Ibarrier)(Word, Word*);
    int (*Issend)(const void*, int, Word, int, int, Word, Word*);
    int (*Iprobe)(int, int, Word, int*, Status*);
    int (*Get_count)(const Status*, Word, int*);
    int (*Recv)(void*, int, Word, int, int, Word, Status*);
    int (*Test)(Word*, int*, Status*);
};
extern Mpi mpi;

}  // namespace mpicoll::watch

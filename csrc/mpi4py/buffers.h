// Reads mpi4py's buffer specifications, such as `array` or `[array, (counts, displs), MPI.DOUBLE]`.
//
// It reads at least all that mpi4py does. So what is unreadable here, mpi4py refuses too, before it
// communicates.
#pragma once

#include <cstdint>
#include <vector>

#include "base/cpu.h"
#include "mpi4py/python.h"

namespace mpicoll::mpi4py {

struct Unreadable {};

// As mpicoll/_mpi4py/datatypes.py describes it.
struct Type {
    Index size = 0, extent = 0;
    std::uint64_t element = 0;  // A digest of what it is made of, or 0 if it matches anything.
    bool predefined = false;
    PyObject* dtype = nullptr;  // In which the engine reduces it, with these ops, a bit for each.
    unsigned ops = 0;
    std::uintptr_t handle = 0;
};

// What goes to one rank, or comes from one.
struct Block {
    Index bytes;
    std::uint64_t element;
};

struct Buffer {
    enum Form { regular, vector, typed };  // As in Alltoall, Alltoallv and Alltoallw.

    // `blocks` is the number of ranks that it has a block for.
    void read(PyObject* specification, Form form, int blocks);
    Block block(int index) const {
        const Type& its = types.empty() ? type : types[index];
        const Index bytes = (counts.empty() ? count : counts[index]) * its.size;
        return {bytes, bytes ? its.element : 0};
    }

    // For the engine, the `bytes` in which the blocks lie end to end. Null if they do not, or are
    // not in a NumPy array.
    char* data = nullptr;
    Index bytes = 0;
    PyObject* memory = nullptr;  // Borrowed.
    Index skipped = 0;           // Elements before the first block, if the form is regular.
    Index excess = 0;  // Bytes by which elements of a predefined type pass the memory's end.
    bool writable = false;

    Type type;
    Index count = 0;
    std::vector<Index> counts;
    std::vector<Type> types;

  private:
    Index read_memory(PyObject* given, PyObject* datatype);
    void read_regular(PyObject* const* items, Py_ssize_t length, int blocks);
    void read_vector(PyObject* const* items, Py_ssize_t length, int blocks);
    void read_typed(PyObject* specification, int blocks);
    void place(Index displacement, Index elements, Index capacity);
};

Index read_index(PyObject* object);
std::vector<Index> read_indices(PyObject* sequence, int length);

}  // namespace mpicoll::mpi4py

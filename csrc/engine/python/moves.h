// What the calls that move data have in common, on one node and across nodes.
#pragma once

#include "engine/python/across.h"
#include "engine/python/stand_ins.h"

namespace mpicoll {

// The result, and if `return_sizes` is set, with it the rows that came from each rank.
template <class Rows>
Owned with_sizes(const Lane& lane, Owned result, PyObject* return_sizes, Rows rows_from) {
    if (return_sizes != Py_True) return result;
    const Owned sizes = owned(PyList_New(lane.world));
    for (int p = 0; p < lane.world; ++p)
        PyList_SET_ITEM(sizes.get(), p, owned(PyLong_FromSize_t(rows_from(p))).release());
    return owned(PyTuple_Pack(2, result.get(), sizes.get()));
}

// The arguments of a broadcast or a scatter.
struct FromRoot {
    // False unless the lane can serve them.
    bool read(const Lane& lane, PyObject* x_object, PyObject* root_object, PyObject* out);
    // What rank `p` gets of the root's rows.
    Piece piece(std::size_t rows, int p) const {
        return call == scatter_call ? even_piece(rows, p, ranks) : Piece{0, rows};
    }
    Outline outline() const;
    // Makes the result of a rank that has none yet, once the ranks have agreed.
    void provide(const Outline& roots, std::size_t rows);

    Call call;
    int root = 0, ranks = 0;
    Input x{};
    Result result{};
    Kind kind = Kind::array;  // Of the result.
    // On the root, what a row is. Elsewhere that plus the number of rows of `out`, or 0 for no
    // `out`.
    std::uint64_t expected = 0;
};

// The parts of calls that follow the reading of their arguments. See moves_across.cpp.
Owned from_root_across(Lane& lane, FromRoot& asked);
Owned gather_across(Lane& lane, const Digest& digest, const Plain& x, Result& result, int root,
                    PyObject* return_sizes);
Owned alltoall_by_sizes_across(Lane& lane, const Digest& digest, const Plain& x, Result& result,
                               const std::vector<Piece>& sent, PyObject* return_sizes);

}  // namespace mpicoll

// What the lane's calls use to reach other nodes.
//
// Ranks meet on their node, its first rank meets those of the other nodes, and the ranks meet again
// to hear how that went. Short data rides in that meeting. Long data follows it, as MPI messages.
#pragma once

#include <exception>

#include "engine/python/lane.h"

namespace mpicoll {

// The most bytes that ranks pool in an allreduce to spare themselves messages.
inline constexpr std::size_t most_merged = 64 << 10;
// The most bytes that a call stages. Past that it works in parts, or is left to the general path.
inline constexpr std::size_t segment = 8 << 20;

// MPI may go on using the arrays of a call that has broken off, so those are never freed.
class Loan {
  public:
    Loan(PyObject* x, PyObject* out) : x_(x), out_(out) {}
    Loan(const Loan&) = delete;
    ~Loan() {
        if (!std::uncaught_exceptions()) return;
        Py_XINCREF(x_);
        Py_XINCREF(out_);
    }

  private:
    PyObject *x_, *out_;
};

// These open a call. They give false or null, and have written nothing, unless all ranks agree.

// Replaces `data` by the bitwise or of all ranks'.
bool merge_bits(Lane& lane, const Digest& digest, char* data, std::size_t bytes);
// All ranks' notes, end to end in `lane.packed`. They are of one length, which must fit.
const char* gather_notes(Lane& lane, const Digest& digest, Span note);
inline bool notes_fit(const Lane& lane, std::size_t bytes) {
    return bytes * lane.world <= std::min(most_merged, lane.longest);
}
// Each rank cuts its rows as np.array_split does, and `out` gets this rank's piece from each.
bool swap_pieces(Lane& lane, const Digest& digest, const char* x, std::size_t rows,
                 std::size_t row_bytes, char* out);

// These follow an opening. Their schedules are those of _transport/, and so are their bits.

void allreduce_across(Lane& lane, const Reducer& reducer, Span x, char* out);
// An exclusive scan leaves `out` alone on rank 0.
void scan_across(Lane& lane, const Reducer& reducer, Span x, char* out, bool exclusive);
// `x` is null on ranks other than the root.
void broadcast_across(Lane& lane, int root, const char* x, char* out, std::size_t bytes);
void allgather_across(Lane& lane, Span x, char* out);
// `sent[p]` are rows of `x` for rank `p`, and `received[p]` are the rows of `out` that it fills.
void alltoall_across(Lane& lane, const char* x, char* out, std::size_t row_bytes,
                     const std::vector<Piece>& sent, const std::vector<Piece>& received);
// Copies this rank's own part, and sends and receives what the network has been given.
void deliver(Lane& lane, Span own, char* place);

}  // namespace mpicoll

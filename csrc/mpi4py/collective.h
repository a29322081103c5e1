// One collective of a wrapped communicator.
//
// What all ranks must pass alike goes into the signature of the engine's agreement. If signatures
// differ, Python compares the calls in full: it raises, or finds them legal and leaves them to MPI.
// Where blocks differ from rank to rank, each sender adds a digest of its block to a sum, and each
// receiver takes away that of what it expects, so that the ranks' sums cancel.
#pragma once

#include <array>

#include "mpi4py/entry.h"

namespace mpicoll::mpi4py {

// The arguments of the engine's methods. mpicoll/_mpi4py/plans.py has their planners.
struct Operands {
    Ref x{}, out{}, sizes{};
    PyObject *op = nullptr, *object = nullptr;
    std::uint64_t balance = 0;
};

enum Helper { check, run };
enum Word { digest_word, balance_word, first_length };
enum Sum { of_bytes, of_elements, untyped, not_for_engine, sum_count };
using Sums = std::array<std::uint64_t, sum_count>;

// Gives `library.in_mpi` if the ranks agree, but only MPI can do the rest. Python describes the
// call from its `arguments`.
Ref agree(Link& link, PyObject* method, PyObject* caller, std::uint64_t digest, PyObject* arguments,
          const Operands& operands = {}, int root = -1);

// Whether the ranks' `Sums`, added up in this array, cancel.
bool is_balanced(PyObject* sums);

class Collective {
  public:
    explicit Collective(Invocation& call);

    Ref run_buffers();
    Ref run_objects();
    Ref describe() const;

  private:
    bool varies() const {
        return entry_.form != Buffer::regular || entry_.pattern >= Pattern::neighbor_allgather;
    }
    bool at_root() const { return root_ == link_.rank; }

    // collective.cpp
    void read_buffers();
    std::uint64_t signature() const;
    Ref arguments() const;
    // Numbers the call. `terms` is what makes it a repeat of another, besides its name and root.
    void begin(Block block = {}, std::uint64_t terms = 0);
    Ref submit(Helper helper, PyObject* caller, std::uint64_t digest, const Operands& operands);
    // Calls `visit(outgoing, peer, block)`. A peer of `anyone` stands for a block that is the same
    // between all ranks.
    template <class Visit>
    void for_each_block(Visit visit) const;

    // arrays.cpp
    Sums sums(bool for_engine) const;
    Ref array_of_sums(bool for_engine) const;
    bool is_better_in_mpi() const;
    bool suits_engine() const;
    Operands operands() const;
    Ref run_at_once(bool on_engine);
    Ref run_in_steps(bool on_engine);

    // started.cpp
    bool is_plain() const;
    Ref start_in_mpi() const;
    Ref start();

    // repeats.cpp
    bool is_repeat();
    bool agree_unless_repeat();
    bool is_short_and_rooted(Block& block) const;
    Ref run_short_and_rooted(Block block);
    void check_with_neighbors();

    // objects.cpp
    Ref fold_numbers();
    Ref spread_objects();
    Ref gather_objects();
    Ref reduce_objects();
    Ref move_on_engine(PyObject* pickles);

    Invocation& call_;
    Link& link_;
    const Entry& entry_;
    Timing timing_;
    int root_ = -1, op_ = -1;
    Buffer send_, receive_;
    bool sends_ = false, receives_ = false, in_place_ = false;
    std::vector<Index> shares_;  // Of Reduce_scatter.
    Summary summary_{};
};

template <class Visit>
void Collective::for_each_block(Visit visit) const {
    const Pattern pattern = entry_.pattern;
    if (!varies()) {
        if (sends_) visit(true, anyone, send_.block(0));
        if (receives_ && !(sends_ && pattern == Pattern::reduce_scatter))
            visit(false, anyone, receive_.block(0));
    } else if (pattern >= Pattern::neighbor_allgather) {
        for (std::size_t i = 0; i < link_.destinations.size(); ++i)
            if (link_.destinations[i] != library.proc_null)
                visit(true, link_.destinations[i], send_.block(i));
        for (std::size_t i = 0; i < link_.sources.size(); ++i)
            if (link_.sources[i] != library.proc_null)
                visit(false, link_.sources[i], receive_.block(i));
    } else {
        const bool to_root = pattern == Pattern::gather, from_root = pattern == Pattern::scatter;
        for (int peer = 0; peer < link_.size; ++peer) {
            if (in_place_ && peer == link_.rank) continue;
            if (to_root ? peer == root_ : !from_root || at_root()) {
                const int own = pattern == Pattern::allgather ? link_.rank : peer;
                visit(true, peer, sends_ ? send_.block(peer) : receive_.block(own));
            }
            if (from_root ? peer == root_ : !to_root || at_root())
                visit(false, peer, receive_.block(peer));
        }
    }
}

}  // namespace mpicoll::mpi4py

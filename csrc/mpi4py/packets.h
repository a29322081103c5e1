// The packets of a collective that needs no agreement, since one like it has had one.
//
// A rank then waits only for those whose data it needs, as in MPI's own call. Each packet starts
// with its sender's summary of the call, and a receiver takes no data unless that matches its own.
// Calls for which nobody has waited are compared at the next agreement, or when the ranks close.
#pragma once

#include <cstring>

#include "mpi4py/entry.h"

namespace mpicoll::mpi4py {

// A k-nomial tree. Its positions count from the root, and those of a subtree are consecutive.
class Tree {
  public:
    Tree(const Link& link, int root, int radix = 8)
        : size_(link.size), root_(root), radix_(radix), own_(position_of(link.rank)) {
        while (span_ < size_ && own_ % (span_ * radix) == 0) span_ *= radix;
    }

    bool is_root() const { return !own_; }
    int parent() const { return rank_at(own_ - own_ % (span_ * radix_)); }
    int position_of(int rank) const { return rank - root_ + (rank < root_ ? size_ : 0); }
    int rank_at(Index position) const { return (position + root_) % size_; }
    // Calls `visit(rank, first, count)` for each child's subtree, in order, counting from this one.
    template <class Visit>
    void for_each_child(Visit visit) const {
        for (Index step = 1; step < span_; step *= radix_)
            for (Index first = step; first < step * radix_ && own_ + first < size_; first += step)
                visit(rank_at(own_ + first), first, std::min(step, size_ - own_ - first));
    }

  private:
    const Index size_, root_, radix_, own_;
    Index span_ = 1;
};

struct Bytes {
    const char* data;
    std::size_t size;
};

class Packets {
  public:
    Packets(const Invocation& call, Summary& summary);
    ~Packets();

    // The body of the next packets to be sent.
    void append(const void* data, std::size_t bytes) {
        const char* first = static_cast<const char*>(data);
        outgoing_.insert(outgoing_.end(), first, first + bytes);
    }
    void clear() { outgoing_.resize(sizeof(Summary)); }
    char* body() { return outgoing_.data() + sizeof(Summary); }
    std::size_t size() const { return outgoing_.size() - sizeof(Summary); }

    void send(int peer);
    // Gives the body, which lasts until the next. Raises if the peer has made another call.
    Bytes take(int peer);

  private:
    template <class Again>
    void await(PacketCalls::Outcome outcome, int dest, int source, Again again);

    const Invocation& call_;
    Link& link_;
    Summary& summary_;
    std::vector<char> outgoing_, incoming_;
};

}  // namespace mpicoll::mpi4py

// The native state of one communicator.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "sched/agreement.h"
#include "transport/mpi/collectives.h"

namespace mpicoll {

class Request;

struct Group {
    // `id` is the same on all its ranks, and is never used again.
    Group(std::shared_ptr<Endpoint> shared, std::shared_ptr<const Topology> places,
          std::uint64_t id)
        : endpoint(std::move(shared)),
          topology(std::move(places)),
          id(id),
          rank(topology->rank),
          size(topology->size()) {}

    Link& link(int peer) const { return endpoint->link(topology->members[peer]); }
    bool open() const { return agreement.has_value(); }

    const std::shared_ptr<Endpoint> endpoint;
    const std::shared_ptr<const Topology> topology;
    const std::uint64_t id;
    const int rank, size;

    Matcher matcher;
    std::optional<Agreement> agreement;
    List<Request> requests;                // All that are unfinished.
    List<Request> collectives;             // They run one at a time, and so only the first does.
    std::int64_t issued = 0, settled = 0;  // Collectives begun, and finished.
    std::uint64_t moves = 0;               // Grows whenever the data of a collective has moved.
    bool connected = false;                // Python has made `mpi`, or found that it cannot.
    std::optional<MpiCollectives> mpi;
    bool may_greet = false;       // Plans on a GPU need no longer meet all ranks.
    std::uint64_t greetings = 0;  // Since the latest agreement.
    Node<Group> in_engine{this};
};

}  // namespace mpicoll

// A process's connections to a set of processes, which all their communicators share.
//
// Packets reach ranks of this node through queues in its pool, and other ranks through one private
// MPI communicator. They arrive in order. Every poll takes in all that have come, whether or not
// anything is waiting for them, so one communicator never holds up another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <initializer_list>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "sched/matching.h"
#include "transport/mpi/stream.h"
#include "transport/shm/board.h"
#include "transport/shm/queue.h"
#include "transport/shm/stream.h"
#include "transport/shm/trials.h"

namespace mpicoll {

// Ranks need not agree on these.
struct Tuning {
    std::size_t ring = 512 << 10;
    double direct_handicap = 1.05;  // 0 always reads directly, and infinity never does.
    // A waiting thread polls MPI without a rest, as it would in MPI's own call. A peer's one-sided
    // transfer may need that for every step.
    bool serves_mpi = false;
};

struct Link {
    // Packets on their way out, each after its length. For a queue there is one in each batch.
    struct Batch {
        std::vector<char> bytes;
        std::vector<Waiter*> waiters;
        MpiHandle request;
    };

    bool near() const { return neighbor.local_rank >= 0; }
    // Tells a near rank that it has been given news, in case it sleeps.
    void ring() const { bell->ring(); }

    int rank;
    std::uint64_t sent = 0, received = 0;  // Packets.
    std::deque<Batch> backlog;
    bool busy = false;

    // Deferred messages from it that have been cleared to send, and the receives of the others.
    int cleared = 0;
    List<Waiter> uncleared;

    Neighbor neighbor;
    Doorbell* bell = nullptr;
    std::pair<const void*, ShmSend*> swap{};  // A send that a receive of that round may swap with.
    QueueWriter writer;
    QueueReader reader;

    Tags tags;
    std::size_t in_flight = 0;  // Batches at the front of the backlog that MPI has.
    int arriving = 0;           // Batches that MPI is still receiving.
};

// A message that reached a communicator which was closed, or that was still there when it closed.
struct Unreceived {
    std::uint64_t group;
    int source;
    Tag tag;
};

class Endpoint {
  public:
    // `local_ranks` gives each rank's place in the pool, or -1. `pool` is null if no rank has one.
    Endpoint(int rank, std::vector<int> local_ranks, std::unique_ptr<Pool> pool,
             std::optional<Mpi> mpi, bool oversubscribed, Tuning tuning);
    ~Endpoint();

    Link& link(int rank) { return links_[rank] ? *links_[rank] : connect(rank); }
    bool near(int other) const { return local_ranks_[other] >= 0; }
    // The most data that goes to this rank in a packet.
    std::size_t eager_limit(int other) const {
        return other == rank ? SIZE_MAX : near(other) ? eager_near_ : eager_far;
    }

    // Sends the envelope and what follows it: the spans, and then the rest of the cursor.
    void send(int rank, const Envelope& envelope, std::initializer_list<Span> spans, Cursor* rest,
              Waiter& waiter);
    // An eager packet from this rank, made of data that has come by another way.
    Arrival& make_arrival(int rank, const Envelope& envelope, const char* data);
    // Both tell whether anything moved. `flush` sends what could not go at once.
    bool poll();
    bool flush() { return sending() && flush_links(); }
    bool sending() const { return !busy_.empty(); }
    bool has_unsent(int rank, const Waiter& waiter) const;
    void forget(const Waiter& waiter);  // Its packets still go.
    // Whether MPI is in the middle of a transfer, which moves only while it is polled.
    bool streaming() const { return mpi_streams || !incoming_.empty() || (networked && sending()); }
    void drive_mpi() { poll_network(); }

    // A packet for a communicator that is not attached is kept while one is being made.
    void attach(std::uint64_t group, Matcher& matcher);
    void detach(std::uint64_t group, Matcher& matcher);
    void expect_group(bool expected);

    // In a notebook, a message that was sent in a cell that has `failed` on this rank is dropped.
    // One from a rank on which the `running` cell has failed is held back until that has ended.
    void enter_cell(std::uint64_t running, std::vector<std::uint64_t> failed);

    void recycle(Arrival& arrival);
    // For a packet that nobody will receive.
    void discard(Arrival& arrival);

    Doorbell& bell() { return *bell_; }

    const int rank;
    const std::unique_ptr<Pool> pool;
    std::optional<OpenDescriptors> descriptors;
    std::optional<Boards> boards;
    OwnHeap heap;
    const std::optional<Mpi> mpi;
    const bool oversubscribed;
    bool networked = false;  // Some rank can be reached only through MPI.
    Tuning tuning;
    Trials trials;
    std::uint64_t rendezvous = 0;
    std::size_t pending = 0;  // Unfinished requests.
    std::size_t mpi_streams = 0;
    std::vector<Unreceived> unreceived;
    std::size_t unreceived_count = 0;

  private:
    struct Incoming {
        Link* link;
        MpiHandle request;
        std::size_t bytes;
        std::unique_ptr<Arrival> room;
    };

    Link& connect(int rank);
    char* reserve(Link& link, std::size_t bytes, Waiter& waiter);
    bool flush_links();
    bool flush_queue(Link& link);
    bool flush_network(Link& link);
    void retire(Link& link);
    bool poll_queues();
    bool poll_network();
    void unpack(Link& link, std::unique_ptr<Arrival> batch, std::size_t bytes);
    Arrival& new_arrival(Link& link, std::size_t bytes);
    void accept(Link& link, const char* packet, std::size_t bytes);
    void route(Arrival& arrival);
    bool is_from_failed_cell(const Arrival& arrival) const;

    const std::vector<int> local_ranks_;
    std::vector<int> by_local_rank_;
    static constexpr std::size_t eager_far = 64 << 10;
    std::size_t queue_bytes_ = 0, eager_near_ = 0;
    std::vector<std::unique_ptr<Link>> links_;
    std::vector<Link*> busy_, readable_;
    std::vector<Link::Batch> spare_batches_;
    std::deque<Incoming> incoming_;

    std::unordered_map<std::uint64_t, Matcher*> groups_;
    std::pair<std::uint64_t, Matcher*> latest_{};
    int expected_groups_ = 0;
    std::vector<Arrival*> early_;  // For a communicator or a cell that is yet to come.
    std::uint64_t running_cell_ = 0;
    std::vector<std::uint64_t> failed_cells_;
    std::vector<std::unique_ptr<Arrival>> spare_arrivals_;
    Doorbell private_bell_, *bell_ = &private_bell_;
};

}  // namespace mpicoll

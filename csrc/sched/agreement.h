// The exchange with which every collective starts, the same for all calls so that any two meet.
//
// On one node, each rank posts a header and a body on the board and reads those of the others.
// Across nodes, each node's lowest rank reads them, merges with the other nodes' by recursive
// doubling, and posts the outcome. Bodies are then collected, or reduced on the way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "reduce/reducer.h"
#include "sched/endpoint.h"

namespace mpicoll {

// Where the ranks of a communicator are, as one of them sees it.
struct Topology {
    // One step of the recursive doubling: perhaps a send, and then perhaps a receive.
    struct Step {
        enum Then { nothing, append, prepend, replace };

        int peer;
        bool sends;
        Then then;
    };

    int size() const { return static_cast<int>(members.size()); }

    int rank;
    std::vector<int> members;  // Each rank's number on the endpoint.
    std::vector<int> local;    // The ranks that share memory with this one, in order.
    std::vector<Step> steps;   // Empty unless this rank speaks for its node to others.
};

class Agreement {
  public:
    struct Record {
        Span data, notes;
    };
    // A stretch of the inline data, and how it is reduced.
    struct Section {
        const Reducer* reducer;
        std::size_t bytes;
    };

    Agreement(Endpoint& endpoint, Matcher& matcher, const Topology& topology, std::uint64_t group,
              const BoardName& board);

    // Room for this rank's next body. It ends the life of the latest agreement's records.
    char* prepare(std::size_t bytes) {
        if (bytes > capacity_) own_ = Scratch(capacity_ = 2 * bytes);
        return own_.data();
    }
    // With `sections`, which must last, the inline data may be reduced instead of collected.
    void begin(const Header& header, const Section* sections, int count, Waiter& waiter);
    // True once it is over.
    bool advance(bool& moved) { return spans_nodes_ ? advance_across(moved) : gather(moved); }
    void cancel();
    void prefetch() const {
        if (board_ && !spans_nodes_) board_->prefetch(number_ + 1, own_header_.body_bytes);
    }

    bool spans_nodes() const { return spans_nodes_; }
    std::uint64_t number() const { return number_; }
    const Header& outcome() const { return outcome_; }
    Record record(int rank) const {
        return records_[rank].number == number_ ? records_[rank].record : Record{};
    }
    // Whether the inline data of all ranks has been reduced to one record, which is rank 0's.
    bool reduced() const { return spans_nodes_ && section_count_; }
    std::vector<int> awaited() const;

  private:
    enum class Stage { gathering, sending, receiving, listening };
    // Between nodes, a body is a row of records, each after one of these.
    struct Label {
        std::uint32_t rank, data_bytes;
        std::uint64_t body_bytes;
    };

    bool gather(bool& moved);
    bool advance_across(bool& moved);
    bool exchange(bool& moved);
    void note(int rank, std::uint32_t data_bytes, std::size_t body_bytes, const char* body);
    void collect_local();
    void join(const Arrival& arrival, Topology::Step::Then how);
    void reduce(char* out, const char* const* sources, int count) const;
    void index(const char* body, std::size_t bytes);
    void wake_local();

    Endpoint& endpoint_;
    Matcher& matcher_;
    const Topology& topology_;
    const std::uint64_t group_;
    const bool spans_nodes_;
    int local_rank_ = 0;
    std::vector<Doorbell*> neighbors_;
    std::optional<Board> board_;

    std::uint64_t number_ = 0;
    Header own_header_{}, outcome_{};
    std::size_t capacity_ = 4096;
    Scratch own_{capacity_};
    struct Numbered {
        Record record;
        std::uint64_t number;
    };
    std::vector<Numbered> records_;
    int gathered_ = 0;

    const Section* sections_ = nullptr;
    int section_count_ = 0;
    Waiter* waiter_ = nullptr;
    Stage stage_ = Stage::gathering;
    std::size_t step_ = 0;
    std::vector<char> merged_;
    std::optional<Posted> posted_;
};

}  // namespace mpicoll

// One call under way: a program, the arrays that are bound to it, and how far it has got.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "sched/round.h"

namespace mpicoll {

class Engine;

class Request final : public Waiter {
  public:
    enum class State { running, calling, finished };
    // Callbacks that are not the program's own. The ranks did not agree, or could not all confirm;
    // `ConnectMpi`; and a blocking collective of MPI's, for which no Python runs.
    static constexpr int disagreement = -1, no_callback = -2, connecting = -3, blocking = -4;
    static constexpr int nobody = -2;  // As `dest` or `source`.

    void begin(const Program& program, Group& group);
    // Runs the instructions that need no other rank, and no lock. It may throw `Misfit`.
    void prepare() { run_until(first_ + program->local); }
    // Goes as far as it can, and tells whether it has reached its end or a callback.
    bool advance(bool& moved) {
        moved_ = false;
        run_until(end_);
        moved |= moved_;
        const bool over = at_ == end_ && !unsent;
        if (timed && !meets_) [[unlikely]]
            time_stall(over);
        return over;
    }
    // Whether it awaits an agreement within its node, for which no packet is needed.
    bool on_board() const { return agreeing_ && !group->agreement->spans_nodes(); }
    // Whether it awaits an agreement, and so every rank.
    bool agreeing() const { return agreeing_; }
    // Adds to what the ranks must agree on.
    void sign(std::uint64_t digest) { header_.signature = mix(header_.signature, digest); }
    void set(Header::Flag flag) { header_.flags |= flag; }
    void clear(Header::Flag flag) { header_.flags &= ~flag; }
    // Whether only a packet can move it on.
    bool blocked() const;
    // Whether it is a receive and nothing more, which no message has matched.
    bool unmatched() const { return !collective() && dest == nobody && round_.unmatched(); }
    std::vector<int> awaited() const;
    std::vector<int> silent_neighbors() const { return round_.silent(); }
    void abandon();
    // Back to where `prepare` left it, and on from a callback that does not end it.
    void rewind();
    void resume();
    // Has `resume` go on after the `Call` whose callback is running.
    void pass_call() { ++called_at_; }
    // The callback `blocking`. It needs no lock.
    void block_in_mpi() { mpi_error_ = mpi_call_.make(nullptr); }
    // Whether its caller must not give up on it now, for a signal or at a deadline.
    bool bound() const;
    bool committed() const { return committed_; }
    void wake() override;

    State state() const { return state_.load(std::memory_order_acquire); }
    bool collective() const { return program->collective; }

    void* owner = nullptr;
    const Program* program = nullptr;
    Group* group = nullptr;
    Operands operands;
    int dest, source;
    Tag tag;
    bool started, nested, timed;
    bool may_block;  // Its own thread waits for it, and no other can give up on it.
    Stamp stamp;

    bool enlisted;        // It has not finished within `Engine::submit`.
    std::int64_t number;  // Of a collective.
    std::uint32_t flags;  // Of its latest agreement.
    int callback, algorithm;
    Fault fault;
    Match match;
    std::vector<int> differing;   // The neighbours that `Exchange` has found to differ.
    Operands::Provided provided;  // In `Confirm`, whose `like` is then `shaped`.
    int shaped;
    bool lent;            // MPI, or a peer, may use its arrays for ever.
    std::uint64_t moves;  // Grows whenever data has moved.
    // If it is timed. Without an agreement, its longest stall counts as the time until the ranks
    // met, and `late` is the peer that ended it.
    Clock::time_point entered, met, left;
    int late;

  private:
    friend Engine;
    enum class Next { go_on, wait, jumped };

    template <class Local>
    Next run(const Local& step) {
        return operands.run(step), Next::go_on;
    }
    Next run(const instruction::Cut&);
    Next run(const instruction::Partition&);
    Next run(const instruction::Provide&);
    Next run(const instruction::Sign&);
    Next run(const instruction::SignCut&);
    Next run(const instruction::SignDigest&);
    Next run(const instruction::Claim&);
    Next run(const instruction::NoteLengths&);
    Next run(const instruction::Describe&);
    Next run(const instruction::ReadLengths&);
    Next run(const instruction::ReadCounts&);
    Next run(const instruction::Adopt&);
    Next run(const instruction::JumpUnless&);
    Next run(const instruction::Segments&);
    Next run(const instruction::NextSegment&);
    Next run(const instruction::Agree&);
    Next run(const instruction::Confirm&);
    Next run(const instruction::Unpack&);
    Next run(const instruction::Combine&);
    Next run(const instruction::Send&);
    Next run(const instruction::Receive&);
    Next run(const instruction::Copy&);
    Next run(const instruction::Reduce&);
    Next run(const instruction::Post&);
    Next run(const instruction::Take&);
    Next run(const instruction::Exchange&);
    Next run(const instruction::Choose&);
    Next run(const instruction::Pairwise&);
    Next run(const instruction::Relay&);
    Next run(const instruction::ConnectMpi&);
    Next run(const instruction::EnterMpi&);
    Next run(const instruction::LeaveMpi&);
    Next run(const instruction::MpiCollective&);
    Next run(const instruction::Await&);
    Next run(const instruction::Call&);

    template <std::size_t... kinds>
    Next dispatch(const Program::Instruction& instruction, std::index_sequence<kinds...>);
    void run_until(const Program::Instruction* end);
    Next jump(std::size_t target) { return at_ = first_ + target, Next::jumped; }
    Next call(int index) { return callback = index, called_at_ = at_, at_ = end_, Next::jumped; }
    void insert_collective();
    char* prepare_body(std::size_t data_bytes);
    void dispatch_early(const instruction::Agree& step);
    Next await_agreement();
    void time_stall(bool over);
    Next agree_again(std::uint32_t own_flags);
    void bind_mpi(const instruction::MpiCollective& step);
    MpiCall::Buffer blocks_of(const Data& data, const instruction::MpiCollective& step,
                              bool& equal);
    void combine_strided(const Reducer& reducer, Cursor& into, const char** sources, int count,
                         int divisor);
    void note_size(int operand, int growth);
    std::uint32_t claim_for(const Operand& operand) const;
    Tag tag_of(int channel) const { return tags::collective(agreed_, channel); }

    std::atomic<State> state_{State::finished};
    const Program::Instruction *first_, *at_, *end_, *called_at_;
    Header header_;
    Span notes_;
    std::uint64_t agreed_;  // The number of its first agreement.
    bool agreeing_, moved_;
    bool meets_;  // It has an agreement.
    int stalled_on_;
    Clock::time_point stalled_at_;
    bool committed_ = false, in_mpi_ = false;
    int extra_agreements_, mpi_error_;
    MpiCall mpi_call_;
    MpiHandle mpi_request_;
    Bump::Mark segment_start_;
    Round round_{operands};

    Engine* engine_ = nullptr;
    Node<Request> runnable_{this}, in_group_{this}, in_order_{this};
};

}  // namespace mpicoll

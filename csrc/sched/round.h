// The tasks of one round on one rank, which take turns at short steps.
//
// No task blocks. So a round cannot deadlock, a step's bytes are still in the cache when the next
// task reads them, and the round can stop at any moment and be resumed by another thread.
#pragma once

#include <cstddef>
#include <vector>

#include "sched/operands.h"
#include "sched/transfers.h"

namespace mpicoll {

class Round;

class Task {
  public:
    virtual ~Task() = default;

    // False if it could do nothing.
    virtual bool step(Round& round) = 0;
    // The bytes that a task behind this one may use.
    virtual std::size_t done() const = 0;
    // Whether only a packet can move it on.
    virtual bool blocked() const { return false; }
    virtual bool unmatched() const { return false; }
    virtual void list_awaited(std::vector<int>&) const {}
    virtual void list_silent(std::vector<int>&) const {}
    // True if MPI still holds the caller's memory.
    virtual bool abandon() { return false; }

    bool finished = false;
    Task* sibling = nullptr;  // Another task of the same instruction.
};

// What a receive of a message has found.
struct Match {
    enum Outcome { none, taken, other_kind };

    Outcome outcome;
    int source;
    Tag tag;
    bool into_out;
    std::size_t bytes;
};

// What a rank tells its neighbours of its call, in the place of an agreement.
struct Statement {
    std::uint64_t signature, refused;
};

class Round {
  public:
    explicit Round(Operands& operands) : operands_(operands) {}

    void bind(const Owner& owner) { owner_ = owner; }

    void add(const instruction::Send& send, Tag tag);
    void add(const instruction::Receive& receive, Tag tag);
    void add(const instruction::Pairwise& pairwise, Tag tag);
    void add(const instruction::Relay& relay, Tag tag);
    void add(const instruction::Copy& copy);
    void add(const instruction::Reduce& reduce, Tag tag);
    // `dest` must last.
    void add(const instruction::Post& post, const int& dest, Tag tag, bool answered, Stamp stamp);
    void add(const instruction::Take& take, int source, Tag tag, Match& match);
    void add(const instruction::Exchange& exchange, Tag tag, Statement own, Stamp stamp,
             std::vector<int>& differing);

    // Gives every task a step. True once all have finished, which ends the round.
    bool advance(bool& moved);
    bool blocked() const;
    bool unmatched() const { return running_.size() == 1 && running_[0]->unmatched(); }
    std::vector<int> awaited() const;
    // The neighbours in an exchange from which nothing has come.
    std::vector<int> silent() const;
    // Ends the round early. True if MPI still holds the caller's memory.
    bool abandon();

  private:
    class SendTask;
    class LateSendTask;
    class ReceiveTask;
    class TakeTask;
    class CopyTask;
    class BoxTask;
    class ReduceTask;
    class ExchangeTask;
    // A send that writes over each block of a ring as soon as that has been read.
    struct Refill {
        ShmSend* stream;
        char* ring;
        const char* from;
    };

    template <class Kind, class... Arguments>
    Kind& make(Arguments&&... arguments);
    void begin_instruction();
    void add_stamp(Outgoing& outgoing, Stamp stamp);
    bool prefers_direct(const void* send, std::size_t bytes);
    void add_sender(const void* send, const int* peers, int count, Outgoing outgoing,
                    const Cursor& data, const Task* after, bool holds_back);
    bool fill_windows();
    const Task* instruction_at(int index) const { return index < 0 ? nullptr : heads_[index]; }
    void will_write(std::size_t bytes);
    bool receive(Receiver& from, Cursor& into);
    bool add_refill(const Receiver& from, Span reading);
    template <class Block>
    void in_blocks(char* out, const char* in, std::size_t bytes, std::size_t element, Block block);
    void copy_in_blocks(char* into, const char* from, std::size_t bytes);
    void finish_refills(std::size_t bytes);
    void end();

    Operands& operands_;
    Owner owner_{};
    std::vector<Task*> tasks_, running_;
    std::vector<Task*> heads_;  // The first task of each instruction, or null.
    std::vector<Refill> refills_;
    // Of a `Pairwise` that has more to begin: its sends, and its receives.
    struct Window {
        int turn;
        std::vector<Task*> under_way;
    } windows_[2];
    const instruction::Pairwise* pairwise_ = nullptr;
    Tag pairwise_tag_ = 0;
    struct Trial {
        Trials::Record* record;
        bool direct;
        std::size_t bytes;
        Clock::time_point began;
    } trial_{};
    std::size_t written_ = 0;
    Stores stores_ = Stores::cached;
    bool prefetching_ = false, swapping_ = false;
};

}  // namespace mpicoll

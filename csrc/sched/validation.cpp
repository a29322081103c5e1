#include "sched/validation.h"

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>

#include "sched/packet.h"

namespace mpicoll {
namespace {

using namespace instruction;

class Validator {
  public:
    Validator(const Program& program, int ranks) : program_(program), ranks_(ranks) {}

    void operator()(const Cut& step) { cut(step.cut), operand(step.operand); }
    void operator()(const ReadSizes& step) { operand(step.operand); }
    void operator()(const Partition& step) {
        cut(step.cut), operand(step.operand), operand(step.dest), operand(step.rows, none);
    }
    void operator()(const Shape& step) {
        operand(step.operand), operand(step.like);
        for (const Shape::Change& change : step.changes)
            if (change.kind != Shape::Change::constant) cut(change.value);
    }
    void operator()(const Provide& step) { operand(step.out), operand(step.like); }
    void operator()(const Sign& step) { operand(step.operand), optional_field(step.field); }
    void operator()(const SignCut& step) { cut(step.cut, none), optional_field(step.field); }
    void operator()(const SignDigest& step) { operand(step.operand); }
    void operator()(const Claim& step) { operand(step.out); }
    void operator()(const NoteLengths& step) { operand(step.operand); }
    void operator()(const Describe& step) { operand(step.operand), cut(step.cut, none); }
    void operator()(const ReadLengths& step) { cut(step.cut), operand(step.operand); }
    void operator()(const ReadCounts& step) { cut(step.cut), operand(step.operand); }
    void operator()(const Adopt& step) {
        operand(step.operand), rank(step.rank), cut(step.cut, none);
    }
    void operator()(const Divide& step) { cut(step.cut); }
    void operator()(const Detach& step) {
        operand(step.operand), operand(step.out);
        if (step.own) data(step.own->first), data(step.own->second);
    }
    void operator()(const Fill& step) { data(step.data); }
    void operator()(const JumpUnless& step) {
        target(step.target);
        if (step.data) data(*step.data);
    }
    void operator()(const Segments& step) { data(step.data), target(step.end); }
    void operator()(const NextSegment& step) { target(step.start); }
    void operator()(const Agree& step) {
        if (step.data) data(*step.data);
        for (const Section& section : step.sections) data(section.data);
        if (step.early) transfers(*step.early);
    }
    void operator()(const Confirm& step) { operand(step.out, none), operand(step.like); }
    void operator()(const Unpack& step) { data(step.into), rank(step.rank, each_peer); }
    void operator()(const Combine& step) {
        rank(step.ranks - 1);
        for (const Section& section : step.into) data(section.data);
    }
    void operator()(const Send& step) {
        data(step.data), channel(step.channel), task(step.after);
        within("number of receivers", step.peers.size(), 1, ranks_ + 1);
        for (int peer : step.peers) rank(peer);
    }
    void operator()(const Receive& step) {
        data(step.data), rank(step.peer), channel(step.channel), task();
    }
    void operator()(const Copy& step) { data(step.into), data(step.from), task(step.after); }
    void operator()(const Reduce& step) {
        data(step.into), task(step.after);
        int own = 0;
        for (const auto& source : step.sources) {
            if (const int* peer = std::get_if<int>(&source)) rank(*peer);
            else data(std::get<Data>(source)), ++own;
        }
        within("number of own sources", own, step.sources.empty(), 3);
    }
    void operator()(const Post& step) {
        operand(step.operand), operand(step.progress, none), task();
    }
    void operator()(const Take& step) {
        operand(step.out, none), operand(step.result, none), task();
    }
    void operator()(const Exchange& step) {
        for (const auto& [peer, leaving, arriving] : step.neighbors)
            rank(peer), data(leaving), data(arriving);
        task();
    }
    void operator()(const Pairwise& step) {
        transfers(step.sends), transfers(step.receives), channel(step.channel), task();
        within("a window of", step.window, 1, INT_MAX);
    }
    void operator()(const Relay& step) {
        data(step.leaving), data(step.arriving), channel(step.channel), task();
        rank(step.position), rank(step.source, each_peer), rank(step.dest, each_peer);
        ranks(step.order), within("an order of", step.order.count, ranks_, ranks_ + 1);
        within("groups up to", step.groups[step.groups.count - 1], ranks_, ranks_ + 1);
    }
    void operator()(const MpiCollective& step) {
        if (step.input) data(*step.input);
        if (step.output) data(*step.output);
        ranks(step.peers);
        for (int each : {step.rank, step.root}) within("rank", each, 0, step.peers.count);
    }
    void operator()(const Choose&) {}
    void operator()(const ConnectMpi&) {}
    void operator()(const EnterMpi&) {}
    void operator()(const LeaveMpi&) {}
    void operator()(const Await&) { tasks_ = 0; }
    void operator()(const Call&) {}

    void finish() const { within("number of tasks outside a round", tasks_, 0, 1); }

  private:
    static constexpr int none = -1;

    static void within(const char* what, Index value, Index least, Index stop) {
        if (value >= least && value < stop) return;
        throw std::invalid_argument(std::string("the plan has ") + what + " " +
                                    std::to_string(value) + ", which must be from " +
                                    std::to_string(least) + " to " + std::to_string(stop - 1));
    }

    void rank(int value, int least = 0) const { within("rank", value, least, ranks_); }
    void ranks(const Ranks& all) const {
        const int step = all.table ? 1 : std::max(all.count - 1, 1);
        for (int i = 0; i < all.count; i += step) rank(all[i]);
    }
    void transfers(const Transfers& all) const {
        ranks(all.peers);
        if (all.data.size() != 1)
            within("data for", all.data.size(), all.peers.count, all.peers.count + 1);
        for (const Data& each : all.data) data(each);
    }
    void operand(int value, int least = 0) const {
        within("operand", value, least, program_.operands.size());
    }
    void cut(Index value, int least = 0) const { within("cut", value, least, program_.cuts); }
    void target(std::size_t value) const {
        within("a jump to", value, 0, program_.instructions.size() + 1);
    }
    static void channel(int value) { within("channel", value, 0, tags::agreement_channel); }
    static void optional_field(std::optional<int> value) {
        within("optional field", value.value_or(0), 0, Header::claim);
    }
    void task(int after = none) { within("a wait for task", after, none, tasks_++); }

    void data(const Data& data) const {
        within("share", data.to, data.from, data.of + 1);
        for (const Part& part : data.parts) {
            if (part.operand >= 0) {
                operand(part.operand);
                // The number of arrays that come from a peer is not known.
                if (const Index count = program_.operands[part.operand].elements.size())
                    within("array", std::max(part.first, part.last), 0, count + 1);
            }
            cut(part.cut, part.operand == Part::lengths || part.routed ? 0 : none);
            rank(part.owner, each_peer);
            if (part.owners) ranks(*part.owners);
            if (part.blocks) within("blocks for", part.blocks->ranks, ranks_, ranks_ + 1);
        }
    }

    const Program& program_;
    const int ranks_;
    int tasks_ = 0;  // Of the current round.
};

}  // namespace

void validate(const Program& program, int ranks) {
    Validator validator(program, ranks);
    for (const Program::Instruction& each : program.instructions) std::visit(validator, each);
    validator.finish();
}

}  // namespace mpicoll

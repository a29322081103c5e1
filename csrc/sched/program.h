// A plan in the form that the executor runs: instructions on operands whose shapes it reads anew
// in every call. mpicoll/_schedule/instructions.py has their counterparts in Python.
//
// An operand is all the arrays of one argument, so a dict needs no more instructions than an array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/copy/format.h"
#include "kernels/reduce/reducer.h"
#include "kernels/rows/list.h"
#include "transport/shm/board.h"

namespace mpicoll {

// What a plan knows of an operand.
struct OperandType {
    struct Element {
        std::size_t itemsize;
        std::shared_ptr<const Format> format;  // Null if it is plain.
    };

    std::vector<Element> elements;  // One for each array. None if they come from a peer.
    std::uint32_t fit = 0;          // A digest of its keys and dtypes, which an `out` must share.
    bool device = false;            // It is on a GPU, where only a callback can touch it.
    // For a peer that has to make its like: bytes that only Python reads, and a digest of them.
    std::string form;
    std::uint64_t form_digest = 0;
};

// Some numbers, as a rule ranks: consecutive ones, or a table that the plan's source keeps alive.
struct Ranks {
    int operator[](int index) const { return table ? table[index] : first + index; }

    const std::int32_t* table;
    int first, count;
};

// In the place of a rank: whichever peer an instruction has come to. So a plan need not grow with
// the number of ranks.
inline constexpr int each_peer = -1;

// A selection from each of an operand's arrays.
struct Part {
    // Negative operands are the lengths of one piece of a cut, and the scratch buffers.
    static constexpr int lengths = -1, first_scratch = -2;
    // For each rank, a start and a stop on each of the last axes. The plan's source keeps it alive.
    struct Blocks {
        const Index* table;
        int ranks, axes;
    };

    int operand;
    int first, last;  // The arrays. A `last` of -1 is their end.
    // A cut, unless it is -1, or `blocks` give each rank a piece. It selects that of `owner`, or
    // else those of `owners`, end to end.
    int cut;
    std::optional<Blocks> blocks;
    int owner;
    std::optional<Ranks> owners;
    std::vector<std::pair<Index, Index>> box;  // A start and a stop on each of the last axes.
    std::optional<RowList> rows;               // Only these, on the first axis.
    bool routed;  // Its cut comes from `Partition`, and so its piece is a list of rows.
};

// Parts end to end. Within `Segments` that is limited to the current segment, and then to shares
// `from` to `to` of `of`, whose edges are multiples of `unit` bytes. Unless `peers` is 1, that in
// turn has so many shares, one for each peer.
struct Data {
    std::vector<Part> parts;
    std::size_t from, to, of, unit, peers;
    int whole = -1;       // The operand, if this is all of some of its arrays.
    int sliced = -1;      // The operand, if this is one piece of a cut of some of its arrays.
    bool listed = false;  // Some part has a list of rows.
};

// Data for, or from, some ranks. They are taken in a circle, from number `start` in steps of
// `step`.
struct Transfers {
    int peer(int turn) const { return peers[place(turn)]; }
    const Data& data_at(int turn) const { return data[data.size() == 1 ? 0 : place(turn)]; }
    int place(int turn) const { return (start + step * turn + peers.count) % peers.count; }

    Ranks peers;
    std::vector<Data> data;  // For each of them, or one for all.
    int start, step;
};

namespace instruction {

// These run when the call is made or after the agreement, and need no other rank.

// Cuts an operand along an axis: by the call's `sizes`, or else evenly.
struct Cut {
    int cut, operand, axis;
};
// Takes the call's `sizes` from an operand of 64-bit words, from word `first` on.
struct ReadSizes {
    int operand, first;
};
// Cuts an operand's rows into lists, by the operands `dest` and `rows`, which may be -1. It notes
// the lengths that are not 0, or if there are more than `most_noted` makes the call uneven.
struct Partition {
    int cut, operand, dest, rows;
    bool signed_dest, signed_rows;
    std::size_t most_noted;
};
// Makes an operand of shapes alone, like another but for the lengths on some axes.
struct Shape {
    struct Change {
        enum Kind { constant, piece, total };
        int axis;
        Kind kind;
        Index value;  // The length, or else the cut.
    };
    int operand, like;
    std::vector<Change> changes;
};
// Checks the shapes of a given `out`, or allocates the result.
struct Provide {
    int out, like;
};
// Adds an operand's shapes to the signature or makes them an optional field, leaving out one axis
// or none.
struct Sign {
    int operand;
    std::optional<int> except, field;
};
// Adds a cut to the signature, or makes it an optional field. A cut of -1 is the call's `sizes`.
struct SignCut {
    int cut;
    std::optional<int> field;
};
// For a caller that digests its own arguments: of an operand's 64-bit words, the first is added to
// the signature, and the second is the header's balance.
struct SignDigest {
    int operand;
};
// Tells the other ranks whether this one has an `out`, and which, or will allocate.
struct Claim {
    int out;
};
// Puts an operand's lengths on an axis in the notes, or its description and perhaps a cut. A
// result may be `growth` times its size.
struct NoteLengths {
    int operand, axis, growth;
};
struct Describe {
    int operand, cut;
};
// Their counterparts. `ReadLengths` makes a cut of all ranks' lengths. `Adopt` makes an operand of
// shapes, and if `cut` is not -1 cuts it as its owner has.
struct ReadLengths {
    int cut, operand, axis;
};
// The cut of the rows that the ranks' `Partition` has noted for this one.
struct ReadCounts {
    int cut, operand;
};
struct Adopt {
    int operand, rank, cut, axis;
};
// Replaces each length of a cut by this rank's even share of it, or else by 0, so that they
// can be received.
struct Divide {
    int cut;
    bool evenly;
};
// Replaces inputs by copies where `out` would overwrite them. An input is left in place if
// `own_input` and `own_output` are the same elements.
struct Detach {
    int operand, out;
    std::optional<std::pair<Data, Data>> own;
};
// Repeats one element, given as the bytes that would travel.
struct Fill {
    Data data;
    std::string element;
};

// Branches. But for `differing`, the conditions are the same on all ranks.

struct JumpUnless {
    enum Condition { never, inlined, uneven, device, shorter, differing, suits_mpi, no_greetings };
    Condition condition;
    std::size_t target;
    std::optional<Data> data;  // For `shorter`: whether this has fewer than `bytes`.
    std::size_t bytes;
};
// Notes which algorithm has been chosen, for a trace.
struct Choose {
    int algorithm;
};
// The instructions up to `NextSegment` run once for each stretch of `bytes` of the data.
struct Segments {
    Data data;
    std::size_t bytes, end;
};
struct NextSegment {
    std::size_t start;
};

// Agreements.

struct Section {
    Data data;
    std::shared_ptr<const Reducer> reducer;
    int divisor;  // Of its result, for a mean.
};
// If `data` has at most `limit` bytes it goes inline, and may be reduced on the way by `sections`.
// In its stead there may be `early` pieces, of which those of at most `early_limit` bytes are sent
// if they fit in a packet.
struct Agree {
    std::optional<Data> data;
    std::size_t limit;
    std::vector<Section> sections;
    std::optional<Transfers> early;
    std::size_t early_limit;
};
// `Provide` for a result whose shapes came from peers. Unless the agreement proves that it works on
// all ranks, they agree again. `out` may be -1. Unless `alike`, the ranks' results differ in shape.
struct Confirm {
    int out, like;
    bool alike;
};
// Copies the inline data of one rank, or of each.
struct Unpack {
    Data into;
    int rank;
};
// Reduces the inline data of the first `ranks` ranks.
struct Combine {
    std::vector<Section> into;
    int ranks;
};

// The tasks of a round, which advance side by side until `Await`. `after` is an earlier task of the
// round, which this one stays behind byte for byte, or -1.

struct Send {
    enum Hazard { none, if_in_place, overwritten };  // By a task that stays behind it.

    Data data;
    std::vector<int> peers;
    int after, channel;
    Hazard hazard;
    bool reduced;   // The receiver reduces it.
    bool answered;  // The round also receives from that peer.
    int streams;    // How many sends share the round's memory.
};
struct Receive {
    Data data;
    int peer, channel;
};
// Sends and receives for many peers, but not this rank itself, with at most `window` of each under
// way. Unless all ranks take their peers by rising distance, that could deadlock.
struct Pairwise {
    Transfers sends, receives;
    int channel, window;
    std::size_t sent_early;  // The limit of the `Agree` that has sent the short ones, or 0.
    bool answered;           // All that it sends to also send to it.
    bool reduced;            // They reduce what they are sent.
};
// Short pieces for all ranks, in three hops through `groups` of them. sched/relay.h says how. With
// a `source` or a `dest` other than `each_peer`, only that rank sends, or receives.
struct Relay {
    Data leaving, arriving;
    Ranks order, groups;  // Where each group starts in that order of all ranks, and then its end.
    int position;         // In that order: of this rank, of `source`, and of `dest`.
    int source, dest;
    int channel;
    bool sparse;  // A piece that is all zeros does not travel, and leaves its room as it was.
};
struct Copy {
    Data into, from;
    int after;
};
struct Reduce {
    Data into;
    std::vector<std::variant<int, Data>> sources;  // Peers, and this rank's own data.
    std::shared_ptr<const Reducer> reducer;
    int divisor, after;
    bool followed;  // A task stays behind it, and reads its result.
};
// A message to the call's `dest`, and one from its `source`. That goes to `out` if there is one and
// it fits, and otherwise to a new `result`. A `result` of -1 only looks.
struct Post {
    enum Progress : std::int64_t { pending, ready, failed };
    int operand;
    bool object;
    int progress;  // -1, or an operand by which another thread tells when it has written the data.
};
struct Take {
    int out, result;
    bool object;
};
// The whole of a call that involves only neighbours. Each of them gets a message, perhaps empty,
// that carries the signature. Nothing is written unless all their signatures are this rank's; those
// that differ go into `differing`. With `ordered`, one neighbour's data is written after the
// other's, and is reduced if there are `reducers`: one or null for each array of an operand.
struct Exchange {
    struct Neighbor {
        int peer;  // It may be this rank.
        Data leaving, arriving;
    };
    std::vector<Neighbor> neighbors;
    bool ordered;
    std::vector<std::shared_ptr<const Reducer>> reducers;
};
struct Await {};

// MPI's own collectives. sched/handover.cpp says how they keep the promises of ours.

// Has Python make the communicators, unless it has tried before.
struct ConnectMpi {};
struct EnterMpi {};
struct LeaveMpi {};
// Where a collective has a block for each rank, its data is one for `each_peer`, and `peers` are
// what that stands for.
struct MpiCollective {
    enum Kind {
        broadcast,
        reduce,
        allreduce,
        reduce_scatter,
        allgather,
        gather,
        scatter,
        alltoall
    };

    Kind kind;
    bool on_lane;  // It is among the ranks that have this place on their nodes, and not among all.
    std::optional<Data> input, output;
    Ranks peers;
    int rank, root;  // On that communicator.
    int datatype, op;
    std::size_t itemsize;
};

// Leaves the rest of the call to Python.
struct Call {
    int callback;
};

}  // namespace instruction

struct Program {
    using Instruction = std::variant<
        instruction::Cut, instruction::Shape, instruction::Provide, instruction::Sign,
        instruction::SignCut, instruction::Claim, instruction::NoteLengths, instruction::Describe,
        instruction::ReadLengths, instruction::Adopt, instruction::Divide, instruction::Detach,
        instruction::Fill, instruction::JumpUnless, instruction::Segments, instruction::NextSegment,
        instruction::Agree, instruction::Confirm, instruction::Unpack, instruction::Combine,
        instruction::Send, instruction::Receive, instruction::Copy, instruction::Reduce,
        instruction::Post, instruction::Take, instruction::Await, instruction::Call,
        instruction::Partition, instruction::ReadCounts, instruction::Exchange,
        instruction::ReadSizes, instruction::SignDigest, instruction::Choose, instruction::Pairwise,
        instruction::Relay, instruction::ConnectMpi, instruction::EnterMpi, instruction::LeaveMpi,
        instruction::MpiCollective>;

    std::vector<Instruction> instructions;
    std::size_t local = 0;  // How many of them run when the call is made.
    std::vector<OperandType> operands;
    int cuts = 0;
    Header header{};
    bool collective = true;
    // It queues with the collectives, but meets only neighbours, in an `Exchange`. It counts as a
    // collective only if it comes to an `Agree`.
    bool greets = false;
    bool may_enter_mpi = false;
    std::size_t most_for_mpi = SIZE_MAX;  // Bytes of an operand, where no branch looks at them.
};

}  // namespace mpicoll

#include "sched/request.h"

#include <algorithm>
#include <cstring>

#include "sched/early.h"

namespace mpicoll {
namespace {

// A result from this size on may not find memory, which all ranks should then hear of.
constexpr std::size_t large_result = 16 << 20;

// What `Partition` notes for each rank that gets rows.
struct Count {
    Index rank, rows;
};

std::uint32_t optional_field(std::uint64_t digest) {
    return static_cast<std::uint32_t>(digest >> 32) | 1;
}

}  // namespace

using namespace instruction;

void Request::begin(const Program& its_program, Group& its_group) {
    program = &its_program, group = &its_group;
    operands.begin(its_program, group->rank, group->size);
    round_.bind({group, this});
    first_ = at_ = program->instructions.data(), end_ = first_ + program->instructions.size();
    header_ = program->header, notes_ = {}, agreeing_ = false;
    committed_ = in_mpi_ = false, extra_agreements_ = 0, algorithm = -1;
    callback = no_callback, number = -1, flags = 0, fault = {}, match.outcome = Match::none,
    match.bytes = 0;
    provided = Operands::Provided::yes, lent = enlisted = false, moves = 0, unsent = 0, met = {};
    meets_ = false, late = stalled_on_ = nobody;
    state_.store(State::running, std::memory_order_relaxed);
}

// Unlike `std::visit`, this compiles to one switch, into which the short instructions are inlined.
template <std::size_t... kinds>
inline Request::Next Request::dispatch(const Program::Instruction& instruction,
                                       std::index_sequence<kinds...>) {
    Next next = Next::wait;
    const std::size_t kind = instruction.index();
    (void)((kind == kinds && (next = run(*std::get_if<kinds>(&instruction)), true)) || ...);
    return next;
}

void Request::run_until(const Program::Instruction* end) {
    constexpr std::make_index_sequence<std::variant_size_v<Program::Instruction>> kinds;
    for (; at_ < end; moved_ = true) {
        const Next next = dispatch(*at_, kinds);
        if (next == Next::wait) return;
        at_ += next == Next::go_on;
    }
}

bool Request::blocked() const { return at_ == end_ || (!agreeing_ && round_.blocked()); }

std::vector<int> Request::awaited() const {
    if (agreeing_) return group->agreement->awaited();
    if (in_mpi_) return group->agreement->neighbors();
    if (at_ < end_) return round_.awaited();
    std::vector<int> ranks;
    for (int rank = 0; rank < group->size; ++rank)
        if (group->endpoint->has_unsent(group->topology->members[rank], *this))
            ranks.push_back(rank);
    return ranks;
}

[[gnu::noinline]] void Request::time_stall(bool over) {
    const Clock::time_point now = Clock::now();
    if (stalled_on_ != nobody && (moved_ || over) && entered + (now - stalled_at_) > met) {
        met = entered + (now - stalled_at_);
        late = stalled_on_ == any_source ? match.source : stalled_on_;
    }
    if (over) return;
    if (moved_ || stalled_on_ == nobody) stalled_at_ = now;
    if (source == any_source && match.outcome == Match::none) return void(stalled_on_ = any_source);
    const std::vector<int> peers = awaited();  // Those that it receives from come last.
    stalled_on_ = peers.empty() ? nobody : peers.back();
}

void Request::abandon() {
    if (std::exchange(agreeing_, false)) group->agreement->cancel();
    lent |= round_.abandon() || in_mpi_;
    committed_ = false;
    if (std::exchange(unsent, 0)) group->endpoint->forget(*this);
}

void Request::rewind() {
    at_ = first_ + program->local, callback = no_callback, flags = 0;
    state_.store(State::running, std::memory_order_release);
}

void Request::resume() {
    at_ = called_at_, callback = no_callback;
    state_.store(State::running, std::memory_order_release);
}

// Before the agreement.

Request::Next Request::run(const Cut& step) {
    operands.run(step);
    if (operands.sizes.lengths) header_.flags |= Header::uneven;
    return Next::go_on;
}

[[gnu::noinline]] Request::Next Request::run(const Partition& step) {
    operands.run(step);
    const RowList* lists = operands.cut(step.cut).lists;
    Count* counts = operands.bump.take<Count>(std::min<std::size_t>(step.most_noted, group->size));
    std::size_t noted = 0, rows = 0, row_bytes = 0;
    for (int rank = 0; rank < group->size; rows += lists[rank++].count) {
        if (!lists[rank].count) continue;
        if (noted < step.most_noted) counts[noted++] = {rank, lists[rank].count};
        else header_.flags |= Header::uneven;
    }
    if (!(header_.flags & Header::uneven))
        notes_ = {reinterpret_cast<const char*>(counts), noted * sizeof(Count)};
    for (const Array& array : operands[step.operand])
        row_bytes += rows ? array.wire_bytes() / array.shape[0] : 0;
    if (rows * row_bytes >= large_result / group->size) header_.flags |= Header::large;
    return Next::go_on;
}

Request::Next Request::run(const Provide& step) {
    const Operands::Provided outcome = operands.provide(step.out, step.like);
    if (outcome == Operands::Provided::misfit) throw Misfit{};
    if (outcome == Operands::Provided::no_memory)
        throw Fault{Fault::memory, static_cast<std::int64_t>(operands[step.out].wire_bytes())};
    return Next::go_on;
}

Request::Next Request::run(const Sign& step) {
    const std::uint64_t digest = operands.shapes_digest(operands[step.operand], step.except);
    if (step.field) header_.optional_fields[*step.field] = optional_field(mix(digest, 0));
    else header_.signature = mix(header_.signature, digest);
    return Next::go_on;
}

Request::Next Request::run(const SignCut& step) {
    const std::uint64_t digest = operands.cut_digest(step.cut);
    if (step.field) header_.optional_fields[*step.field] = optional_field(digest);
    else header_.signature = mix(header_.signature, digest);
    return Next::go_on;
}

Request::Next Request::run(const SignDigest& step) {
    const Index* words = operands.words(step.operand, 0, 2);
    sign(words[0]), header_.balance = static_cast<std::uint32_t>(words[1]);
    return Next::go_on;
}

std::uint32_t Request::claim_for(const Operand& operand) const {
    return optional_field(mix(operand.fit, operands.shapes_digest(operand)));
}

Request::Next Request::run(const Claim& step) {
    if (operands[step.out].given)
        header_.optional_fields[Header::claim] = claim_for(operands[step.out]);
    else header_.flags |= Header::allocates;
    return Next::go_on;
}

void Request::note_size(int operand, int growth) {
    if (operands[operand].wire_bytes() >= large_result / growth) header_.flags |= Header::large;
}

Request::Next Request::run(const NoteLengths& step) {
    const Operand& operand = operands[step.operand];
    Index *lengths = operands.bump.take<Index>(operand.count), *next = lengths;
    for (const Array& array : operand) *next++ = array.shape[array.axis(step.axis)];
    notes_ = {reinterpret_cast<const char*>(lengths), operand.count * sizeof(Index)};
    note_size(step.operand, step.growth);
    return Next::go_on;
}

Request::Next Request::run(const Describe& step) {
    notes_ = operands.describe(step.operand, step.cut);
    note_size(step.operand, 1);
    return Next::go_on;
}

// Agreements.

// Gives the room for the inline data.
inline char* Request::prepare_body(std::size_t data_bytes) {
    const std::size_t notes_at = round_up(data_bytes, 16);
    header_.set_lengths(data_bytes, notes_.bytes ? notes_at + notes_.bytes : data_bytes);
    char* body = group->agreement->prepare(header_.body_bytes);
    if (notes_.bytes) std::memcpy(body + notes_at, notes_.data, notes_.bytes);
    return body;
}

[[gnu::noinline]] void Request::dispatch_early(const Agree& step) {
    EarlyPieces pieces({group, this}, *step.early, step.early_limit, operands);
    if (pieces.any()) header_.flags |= Header::not_for_mpi;
    if (pieces.any() && pieces.inline_bytes() <= step.limit && !group->agreement->in_tree()) {
        header_.flags |= Header::has_pieces;
        return pieces.write(prepare_body(pieces.inline_bytes()));
    }
    pieces.send();
    prepare_body(0);
}

// One collective more than was numbered at submission: those in the queue move up by one.
[[gnu::noinline]] void Request::insert_collective() {
    group->collectives.for_each([](Request& each) { each.number += each.number >= 0; });
    ++group->issued;
}

Request::Next Request::run(const Agree& step) {
    if (agreeing_) return await_agreement();
    Agreement& agreement = *group->agreement;
    if (program->greets && number < 0) insert_collective(), number = group->settled + 1;
    group->greetings = 0;
    if (program->may_enter_mpi)
        header_.flags |= (may_block ? 0u : Header::started) |
                         (operands.suit_mpi() ? 0u : Header::not_for_mpi) |
                         (operands.overlap() ? Header::aliased : 0u);
    if (!step.early) {
        Cursor data = step.data ? operands.cursor(*step.data) : Cursor();
        if (data.size() > step.limit) data = {}, header_.flags |= Header::not_inline;
        char* body = prepare_body(data.size());
        if (data.size()) data.read(body, data.size());
    } else {
        dispatch_early(step);
    }

    const int count = static_cast<int>(step.sections.size());
    auto* sections = count ? operands.bump.take<Agreement::Section>(count) : nullptr;
    for (int i = 0; i < count; ++i)
        sections[i] = {step.sections[i].reducer.get(),
                       operands.cursor(step.sections[i].data).size()};
    agreement.begin(header_, sections, count, *this);
    agreed_ = agreement.number(), agreeing_ = meets_ = true;
    return await_agreement();
}

Request::Next Request::await_agreement() {
    Agreement& agreement = *group->agreement;
    if (!agreement.advance(moved_)) return Next::wait;
    agreeing_ = false;
    if (timed && met == Clock::time_point()) met = Clock::now();
    flags |= agreement.outcome().flags | (agreement.outcome().balance ? Header::disagreed : 0u);
    if (flags & (Header::disagreed | Header::refused | Header::irregular))
        return call(disagreement);
    if (agreement.outcome().flags & Header::has_pieces) EarlyPieces::receive(*group);
    return Next::go_on;
}

Request::Next Request::run(const Confirm& step) {
    if (agreeing_) return await_agreement();
    const Operand& like = operands[shaped = step.like];
    if (step.out >= 0) provided = operands.provide(step.out, step.like);

    Agreement& agreement = *group->agreement;
    const std::uint32_t claim = agreement.outcome().optional_fields[Header::claim];
    const bool may_lack =
        flags & Header::allocates && flags & Header::large && !(flags & Header::device);
    const bool all_fit = !claim || (step.alike && operands.alike &&
                                    !(flags & Header::claims_differ) && claim == claim_for(like));
    if (all_fit && !may_lack) {
        if (provided == Operands::Provided::yes) return Next::go_on;
        if (provided == Operands::Provided::misfit) throw Fault{Fault::garbled};
        throw Fault{Fault::memory, static_cast<std::int64_t>(like.wire_bytes())};
    }
    flags |= Header::not_inline;  // Peers may overwrite it once they have confirmed.
    return agree_again(provided == Operands::Provided::yes ? 0u : Header::refused);
}

Request::Next Request::agree_again(std::uint32_t own_flags) {
    Header again{};
    again.flags = own_flags;
    group->agreement->begin(again, nullptr, 0, *this);
    agreeing_ = true;
    return await_agreement();
}

// After the agreement.

Request::Next Request::run(const ReadLengths& step) {
    const int count = operands[step.operand].count;
    const CutTable& cut = operands.new_cut(step.cut, step.axis, count);
    for (int rank = 0; rank < group->size && count; ++rank) {
        const Span notes = group->agreement->record(rank).notes;
        if (notes.bytes != count * sizeof(Index)) throw Fault{Fault::garbled};
        std::copy_n(reinterpret_cast<const Index*>(notes.data), count, &cut.length(rank, 0));
    }
    return Next::go_on;
}

[[gnu::noinline]] Request::Next Request::run(const ReadCounts& step) {
    const CutTable& cut = operands.new_cut(step.cut, 0, operands[step.operand].count);
    operands.alike = false;
    for (int rank = 0; rank < group->size; ++rank) {
        const Span notes = group->agreement->record(rank).notes;
        const auto *first = reinterpret_cast<const Count*>(notes.data),
                   *last = first + notes.bytes / sizeof(Count);
        const Count* own =
            std::partition_point(first, last, [&](Count each) { return each.rank < group->rank; });
        const bool sent = own != last && own->rank == group->rank;
        std::fill_n(&cut.length(rank, 0), cut.count, sent ? own->rows : 0);
    }
    return Next::go_on;
}

Request::Next Request::run(const Adopt& step) {
    operands.adopt(step.operand, group->agreement->record(step.rank).notes);
    if (step.cut < 0) return Next::go_on;
    const Description& description = *operands.adopted;
    operands.sizes = {};
    operands.run(Cut{step.cut, step.operand, step.axis});
    if (description.has_cut)
        std::memcpy(operands.cut(step.cut).lengths,
                    reinterpret_cast<const char*>(&description) + description.bytes(),
                    group->size * description.count * sizeof(Index));
    return Next::go_on;
}

Request::Next Request::run(const Unpack& step) {
    const bool all = step.rank == each_peer;
    for (int rank = all ? 0 : step.rank; rank < (all ? group->size : step.rank + 1); ++rank) {
        const Span data = group->agreement->record(rank).data;
        Cursor into = operands.cursor(step.into, rank);
        if (into.size() != data.bytes) throw Fault{Fault::garbled};
        if (data.bytes) into.write(data.data, data.bytes);
    }
    return Next::go_on;
}

Request::Next Request::run(const Combine& step) {
    const Agreement& agreement = *group->agreement;
    const int count = agreement.reduced() ? 1 : step.ranks;
    const char** sources = operands.bump.take<const char*>(count);
    for (int rank = 0; rank < count; ++rank) {
        const Span data = agreement.record(rank).data;
        if (data.bytes != header_.data_bytes) throw Fault{Fault::garbled};
        sources[rank] = data.data;
    }
    for (const auto& [data, reducer, divisor] : step.into) {
        Cursor into = operands.cursor(data);
        if (!into.flat()) {
            combine_strided(*reducer, into, sources, count, divisor);
            continue;
        }
        (*reducer)(into.flat(), sources, count, into.size());
        if (divisor != 1) reducer->divide(into.flat(), into.size(), divisor);
        if (&data == &step.into.back().data) break;
        for (int rank = 0; rank < count; ++rank) sources[rank] += into.size();
    }
    return Next::go_on;
}

[[gnu::noinline]] void Request::combine_strided(const Reducer& reducer, Cursor& into,
                                                const char** sources, int count, int divisor) {
    alignas(line) char bounce[8 << 10];
    for (std::size_t bytes; (bytes = std::min(into.left(), sizeof bounce));) {
        reducer(bounce, sources, count, bytes);
        if (divisor != 1) reducer.divide(bounce, bytes, divisor);
        into.write(bounce, bytes);
        for (int rank = 0; rank < count; ++rank) sources[rank] += bytes;
    }
}

Request::Next Request::run(const JumpUnless& step) {
    bool holds = false;
    switch (step.condition) {
        case JumpUnless::never: break;
        case JumpUnless::inlined: holds = !(flags & Header::not_inline); break;
        case JumpUnless::uneven: holds = flags & Header::uneven; break;
        case JumpUnless::device: holds = flags & Header::device; break;
        case JumpUnless::differing: holds = !differing.empty(); break;
        case JumpUnless::shorter: holds = operands.bytes(*step.data) < step.bytes; break;
        case JumpUnless::suits_mpi: holds = group->mpi && !(flags & Header::not_for_mpi); break;
        case JumpUnless::no_greetings: holds = !group->may_greet; break;
    }
    return holds ? Next::go_on : jump(step.target);
}

Request::Next Request::run(const Segments& step) {
    if (!operands.first_segment(step.data, step.bytes)) return jump(step.end);
    segment_start_ = operands.bump.mark();
    return Next::go_on;
}

Request::Next Request::run(const NextSegment& step) {
    operands.bump.rewind(segment_start_);
    return operands.next_segment() ? jump(step.start) : Next::go_on;
}

Request::Next Request::run(const Choose& step) { return algorithm = step.algorithm, Next::go_on; }

Request::Next Request::run(const Call& step) { return call(step.callback); }

// Rounds.

Request::Next Request::run(const Send& step) {
    return round_.add(step, tag_of(step.channel)), Next::go_on;
}

Request::Next Request::run(const Receive& step) {
    return round_.add(step, tag_of(step.channel)), Next::go_on;
}

Request::Next Request::run(const Pairwise& step) {
    return round_.add(step, tag_of(step.channel)), Next::go_on;
}

Request::Next Request::run(const Relay& step) {
    return round_.add(step, tag_of(step.channel)), Next::go_on;
}

Request::Next Request::run(const Copy& step) { return round_.add(step), Next::go_on; }

Request::Next Request::run(const Reduce& step) { return round_.add(step, tag_of(0)), Next::go_on; }

Request::Next Request::run(const Post& step) {
    return round_.add(step, dest, tag, dest == source, stamp), Next::go_on;
}

Request::Next Request::run(const Take& step) {
    return round_.add(step, source, tag, match), Next::go_on;
}

[[gnu::noinline]] Request::Next Request::run(const Exchange& step) {
    differing.clear();
    if (program->greets) tag = tags::greeting, sign(++group->greetings);
    const bool refused = header_.flags & Header::refused;
    return round_.add(step, tag, {header_.signature, refused}, stamp, differing), Next::go_on;
}

Request::Next Request::run(const Await&) {
    bool moved = false;
    const bool over = round_.advance(moved);
    moves += moved, moved_ |= moved;
    if (collective() || nested) group->moves += moved;
    return over ? Next::go_on : Next::wait;
}

}  // namespace mpicoll

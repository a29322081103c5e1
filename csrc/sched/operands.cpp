#include "sched/operands.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "base/fault.h"
#include "kernels/rows/partition.h"
#include "sched/selection.h"

namespace mpicoll {
namespace {

Index even_share(Index length, int rank, int size) {
    return length / size + (rank < length % size);
}

// For a shape that came from peers, whose product may be beyond any memory.
std::size_t saturated_product(std::size_t a, std::size_t b) {
    std::size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

}  // namespace

std::size_t Operand::wire_bytes() const {
    std::size_t bytes = 0;
    for (const Array& array : *this) bytes += array.wire_bytes();
    return bytes;
}

void Operands::begin(const Program& program, int rank, int size) {
    program_ = &program, rank_ = rank, size_ = size;
    operands_ = bump.take<Operand>(program.operands.size());
    Operand* operand = operands_;
    for (const OperandType& type : program.operands)
        *operand++ = {nullptr, 0, type.fit, false, false, type.device};
    cuts_ = bump.take<CutTable>(program.cuts);
    sizes = {}, adopted = nullptr, alike = true, in_place = false, segment_bytes_ = 0;
}

void Operands::free_memory() {
    for (std::size_t i = 0; i < program_->operands.size(); ++i)
        if (operands_[i].owned)
            for (const Array& array : operands_[i])
                if (array.data) std::free(array.data);
    scratch_.clear(), copies_.clear();
    owns_memory_ = false;
}

Index Operands::edge(CutTable& cut, int rank, int array) {
    if (!cut.edges) {
        cut.edges = bump.take<Index>((size_ + 1) * cut.count);
        for (int i = 0; i < cut.count; ++i) {
            Index sum = cut.edges[i] = 0;
            for (int each = 0; each < size_; ++each)
                cut.edges[(each + 1) * cut.count + i] = sum += cut.length(each, i);
        }
    }
    return cut.edges[rank * cut.count + array];
}

std::optional<Span> Operands::rows_of(const Array& flat, const Part& part) {
    CutTable& cut = cuts_[part.cut];
    if (flat.axis(cut.axis)) return {};
    std::size_t row = flat.itemsize;
    for (int axis = 1; axis < flat.ndim; ++axis) row *= flat.shape[axis];
    const Index start = edge(cut, owner_of(part), 0), stop = edge(cut, owner_of(part) + 1, 0);
    return Span{flat.data + start * row, (stop - start) * row};
}

void Operands::select(const Part& part, Array*& next) {
    const auto flat = [&](void* data, std::size_t bytes) {
        const Index* shape = bump.make<Index>(bytes);
        *next++ = {static_cast<char*>(data), shape, nullptr, 1, bytes, 1, nullptr};
    };
    if (part.operand == Part::lengths) {
        const CutTable& cut = cuts_[part.cut];
        return flat(&cut.length(owner_of(part), 0), cut.count * sizeof(Index));
    }
    if (part.operand < 0) {
        const std::size_t index = Part::first_scratch - part.operand;
        owns_memory_ = true;
        if (scratch_.size() <= index) scratch_.resize(index + 1);
        if (!scratch_[index].data()) scratch_[index] = Scratch(segment_most_);
        return flat(scratch_[index].data(), segment_bytes_);
    }
    if (!part.owners) return select(part, owner_of(part), owner_of(part) + 1, next);
    const Ranks& owners = *part.owners;
    for (int first = 0, last = 1; first < owners.count; first = last++) {
        while (part.cut >= 0 && last < owners.count && owners[last] == owners[last - 1] + 1) ++last;
        select(part, owners[first], owners[last - 1] + 1, next);
    }
}

// The pieces of ranks `from` to `to`, which can be several only in a cut.
void Operands::select(const Part& part, int from, int to, Array*& next) {
    const Operand& operand = operands_[part.operand];
    for (int i = part.first; i < (part.last < 0 ? operand.count : part.last); ++i) {
        Array array = operand.arrays[i];
        if (part.cut >= 0 && !part.routed) {
            CutTable& cut = cuts_[part.cut];
            array = array.sliced(array.axis(cut.axis), edge(cut, from, i), edge(cut, to, i), bump);
        }
        for (int left = part.blocks ? part.blocks->axes : 0; left; --left) {
            const Index* range = part.blocks->table + 2 * ((from + 1) * part.blocks->axes - left);
            array = array.sliced(array.ndim - left, range[0], range[1], bump);
        }
        int axis = array.ndim - static_cast<int>(part.box.size());
        for (const auto& [start, stop] : part.box) array = array.sliced(axis++, start, stop, bump);
        *next++ = array;
    }
}

std::size_t Operands::bytes(const Data& data) {
    if (data.whole >= 0 && data.parts[0].last < 0 && !segment_bytes_)
        return operands_[data.whole].wire_bytes();
    return cursor(data).size();
}

bool Operands::suit_mpi() const {
    return std::all_of(operands_, operands_ + program_->operands.size(), [&](const Operand& each) {
        if (each.count != 1) return each.count == 0;
        const Array& array = *each.arrays;
        const std::size_t alignment = std::gcd(array.itemsize, sizeof(double));
        return array.flat() && array.wire_bytes() <= program_->most_for_mpi &&
               reinterpret_cast<std::uintptr_t>(array.data) % alignment == 0;
    });
}

bool Operands::overlap() const {
    const auto is_given = [](const Operand& each) { return each.given && each.count == 1; };
    for (const Operand* one = operands_; one < operands_ + program_->operands.size(); ++one)
        for (const Operand* other = operands_; other < one; ++other)
            if (is_given(*one) && is_given(*other) && may_overlap(*one->arrays, *other->arrays))
                return true;
    return false;
}

Operand Operands::select(const Data& data) {
    std::size_t most = 0;
    for (const Part& part : data.parts)
        most += (part.operand < 0 ? 1 : operands_[part.operand].count) *
                (part.owners ? part.owners->count : 1);
    Operand selected{};
    Array* next = selected.arrays = bump.take<Array>(most);
    for (const Part& part : data.parts) select(part, next);
    selected.count = static_cast<int>(next - selected.arrays);
    return selected;
}

Cursor Operands::cursor(const Data& data, const std::shared_ptr<const Reducer>* reducers) {
    const Operand selected = select(data);
    Selection::Piece *pieces = bump.take<Selection::Piece>(selected.count), *next = pieces;
    const Array* array = selected.arrays;
    std::size_t bytes = 0;
    for (const Part& part : data.parts) {
        const RowList* rows = part.routed ? cuts_[part.cut].lists + owner_of(part)
                              : part.rows ? &*part.rows
                                          : nullptr;
        const int last = part.last < 0 ? operands_[part.operand].count : part.last;
        for (int i = part.first; i < last; ++i) {
            *next = {*array++, rows, reducers ? reducers[i].get() : nullptr};
            if (rows && rows->kind == RowList::run) {
                if (!rows->count) continue;
                next->array = next->array.sliced(0, rows->first, rows->first + rows->count, bump);
                next->rows = nullptr;
            }
            const std::size_t own = next->unit() * next->units();
            bytes += own, next += own != 0;
        }
    }
    if (!bytes) return {};
    if (next == pieces + 1 && !pieces->rows && !pieces->reducer)
        return {&pieces->array, 1, 0, bytes, bump};
    return {*bump.make<Selection>(pieces, bump), bytes};
}

[[gnu::noinline]] Cursor Operands::general_cursor(const Data& data) {
    if (data.listed) {
        const Part& part = data.parts[0];
        const bool no_rows = part.routed && !cuts_[part.cut].lists[owner_of(part)].count;
        return no_rows ? Cursor() : cursor(data, nullptr);
    }
    const Operand selected = select(data);
    std::size_t start = 0, bytes = selected.wire_bytes();
    if (segment_bytes_ && data.parts[0].operand >= 0)
        start = segment_start_, bytes = segment_bytes_;
    if (const std::size_t shares = data.of * data.peers; shares != 1) {
        const std::size_t units = (bytes + data.unit - 1) / data.unit, width = data.to - data.from;
        const std::size_t first = data.from * data.peers + (data.peers == 1 ? 0 : peer_ * width);
        const auto at = [&](std::size_t share) {
            return std::min(units * share / shares * data.unit, bytes);
        };
        start += at(first), bytes = at(first + width) - at(first);
    }
    return {selected.arrays, std::size_t(selected.count), start, bytes, bump};
}

bool Operands::first_segment(const Data& data, std::size_t bytes) {
    segmented_ = select(data).wire_bytes();
    segment_start_ = 0;
    segment_bytes_ = segment_most_ = std::min(bytes, segmented_);
    scratch_.clear();
    return segment_bytes_;
}

bool Operands::next_segment() {
    segment_start_ += segment_bytes_;
    segment_bytes_ = std::min(segment_most_, segmented_ - segment_start_);
    return segment_bytes_;
}

CutTable& Operands::new_cut(int index, int axis, int count) {
    return cuts_[index] = {axis, count, bump.take<Index>(size_ * count), nullptr, nullptr};
}

const Index* Operands::words(int operand, int first, int count) const {
    const Array& array = *operands_[operand].arrays;
    if (!array.flat() || array.wire_bytes() < (first + count) * sizeof(Index)) throw Misfit{};
    return reinterpret_cast<const Index*>(array.data) + first;
}

void Operands::run(const instruction::ReadSizes& step) {
    sizes = {words(step.operand, step.first, size_), 1};
}

void Operands::run(const instruction::Cut& step) {
    const Operand& operand = operands_[step.operand];
    const CutTable& cut = new_cut(step.cut, step.axis, operand.count);
    for (int i = 0; i < operand.count; ++i) {
        Index left = operand.arrays[i].shape[operand.arrays[i].axis(step.axis)];
        if (!sizes.lengths) {
            const Index least = left / size_, longer = left - least * size_;
            for (int rank = 0; rank < size_; ++rank) cut.length(rank, i) = least + (rank < longer);
            continue;
        }
        const Index* given = sizes.lengths + (sizes.rows > 1 ? i * size_ : 0);
        for (int rank = 0; rank < size_; left -= given[rank++]) {
            if (given[rank] < 0 || given[rank] > left) throw Misfit{};
            cut.length(rank, i) = given[rank];
        }
        if (left) throw Misfit{};
    }
}

void Operands::run(const instruction::Partition& step) {
    const Operand& operand = operands_[step.operand];
    const Integers dest{operands_[step.dest].arrays, step.signed_dest};
    const Integers rows{step.rows < 0 ? nullptr : operands_[step.rows].arrays, step.signed_rows};
    // An empty dict has whatever rows are asked of it.
    const Index length = operand.count ? operand.arrays->shape[0]
                         : rows.array  ? INT64_MAX
                                       : dest.array->count;
    for (const Array& array : operand)
        if (array.shape[0] != length) throw Misfit{};
    RowList* lists = bump.take<RowList>(size_);
    owns_memory_ = true;
    copies_.resize(copies_.size() + 2);
    if (!partition(dest, rows, length, rank_, size_, lists, bump, copies_.end()[-2],
                   copies_.back()))
        throw Misfit{};
    CutTable& cut = new_cut(step.cut, 0, operand.count);
    cut.lists = lists;
    for (int rank = 0; rank < size_; ++rank)
        std::fill_n(&cut.length(rank, 0), cut.count, lists[rank].count);
}

void Operands::run(const instruction::Divide& step) {
    CutTable& cut = cuts_[step.cut];
    cut.edges = nullptr;
    alike &= step.evenly;
    if (!step.evenly) std::fill_n(cut.lengths, size_ * cut.count, 0);
    for (int i = 0; step.evenly && i < size_ * cut.count; ++i) {
        const Index share = even_share(cut.lengths[i], rank_, size_);
        alike &= share * size_ == std::exchange(cut.lengths[i], share);
    }
}

void Operands::run(const instruction::Shape& step) {
    using Change = instruction::Shape::Change;
    const Operand& like = operands_[step.like];
    Operand& made = operands_[step.operand];
    made = {bump.take<Array>(like.count), like.count, like.fit, false, false, like.device};
    for (int i = 0; i < like.count; ++i) {
        const Array& model = like.arrays[i];
        Index* shape = bump.take<Index>(model.ndim);
        std::copy_n(model.shape, model.ndim, shape);
        for (const Change& change : step.changes) {
            const int axis = model.axis(change.axis);
            if (axis < 0 || axis >= model.ndim) throw Fault{Fault::garbled};
            if (change.kind == Change::constant) {
                shape[axis] = change.value;
                continue;
            }
            CutTable& cut = cuts_[change.value];
            shape[axis] = change.kind == Change::total ? edge(cut, size_, i) : cut.length(rank_, i);
            for (int rank = 0; change.kind == Change::piece && rank < size_; ++rank)
                alike &= cut.length(rank, i) == shape[axis];
        }
        std::size_t count = 1;
        for (int axis = 0; axis < model.ndim; ++axis) count = saturated_product(count, shape[axis]);
        made.arrays[i] = {nullptr, shape, nullptr, model.ndim, count, model.wire_size(), nullptr};
    }
}

Operands::Provided Operands::provide(int index, int like_index) {
    Operand& out = operands_[index];
    const Operand& like = operands_[like_index];
    if (out.given) {
        if (out.count != like.count || (out.fit && out.fit != like.fit)) return Provided::misfit;
        for (int i = 0; i < out.count; ++i) {
            const Array &ours = out.arrays[i], &theirs = like.arrays[i];
            if (ours.ndim != theirs.ndim) return Provided::misfit;
            for (int axis = 0; axis < ours.ndim; ++axis)
                if (ours.shape[axis] != theirs.shape[axis]) return Provided::misfit;
        }
        return Provided::yes;
    }
    return allocate(index, like);
}

[[gnu::noinline]] Operands::Provided Operands::allocate(int index, const Operand& like) {
    Operand& out = operands_[index];
    const auto& elements = program_->operands[index].elements;
    const Operand model = like;  // It may be `out` itself.
    out.arrays = bump.take<Array>(model.count), out.count = 0;
    out.owned = owns_memory_ = true;
    for (const Array& shaped : model) {
        Array& made = out.arrays[out.count] = shaped;
        made.strides = nullptr, made.format = nullptr, made.data = nullptr, made.chain = nullptr;
        made.itemsize = elements.empty() ? shaped.wire_size() : elements[out.count].itemsize;
        if (!elements.empty()) made.format = elements[out.count].format.get();
        ++out.count;
    }
    for (Array& made : out)
        if (!model.device &&
            !(made.data = allocate_result(saturated_product(made.count, made.itemsize))))
            return Provided::no_memory;
    return Provided::yes;
}

std::uint64_t Operands::shapes_digest(const Operand& operand, std::optional<int> except) const {
    std::uint64_t digest = 0;
    for (const Array& array : operand) {
        const int skipped = except ? array.axis(*except) : -1;
        digest += array.ndim;
        for (int axis = 0; axis < array.ndim; ++axis)
            digest = mix(digest, axis == skipped ? -1 : array.shape[axis]);
    }
    return digest;
}

std::uint64_t Operands::cut_digest(int index) const {
    const Index* lengths = index < 0 ? sizes.lengths : cuts_[index].lengths;
    std::uint64_t digest = 0;
    for (int i = 0; i < size_ * (index < 0 ? sizes.rows : cuts_[index].count); ++i)
        digest = mix(digest, lengths[i]);
    return digest;
}

Span Operands::describe(int index, int cut) {
    const Operand& operand = operands_[index];
    const OperandType& type = program_->operands[index];
    Description head{type.form_digest, type.fit, 0, std::uint32_t(type.form.size()), 0, 0, 0};
    head.count = operand.count, head.device = type.device, head.has_cut = cut >= 0 && sizes.lengths;
    for (const Array& array : operand) head.word_count += 2 + array.ndim;
    const std::size_t table = head.has_cut ? size_ * operand.count * sizeof(Index) : 0;
    char* start = bump.take<char>(head.bytes() + table);
    std::memset(start + head.bytes() - 16, 0, 16);
    auto* word = reinterpret_cast<Index*>(new (start) Description(head) + 1);
    for (const Array& array : operand) {
        *word++ = array.wire_size(), *word++ = array.ndim;
        word = std::copy_n(array.shape, array.ndim, word);
    }
    std::memcpy(word, type.form.data(), type.form.size());
    if (table) std::memcpy(start + head.bytes(), cuts_[cut].lengths, table);
    return {start, head.bytes() + table};
}

void Operands::adopt(int index, Span description) {
    if (description.bytes < sizeof(Description)) throw Fault{Fault::garbled};
    char* copy = bump.take<char>(description.bytes);
    std::memcpy(copy, description.data, description.bytes);
    adopted = reinterpret_cast<const Description*>(copy);
    Operand& made = operands_[index];
    const int count = adopted->count;
    made = {bump.take<Array>(count), count, adopted->fit, false, false, adopted->device != 0};
    const Index* word = adopted->words();
    for (Array& array : made) {
        array = {nullptr, word + 2, nullptr, int(word[1]), 1, std::size_t(word[0]), nullptr};
        for (int axis = 0; axis < array.ndim; ++axis) array.count *= array.shape[axis];
        word += 2 + array.ndim;
    }
}

void Operands::run(const instruction::Fill& step) {
    Cursor into = cursor(step.data);
    char block[4096];
    const std::size_t size = step.element.size();
    const std::size_t most = std::min(into.size(), sizeof block / size * size);
    for (std::size_t at = 0; at < most; at += size)
        std::memcpy(block + at, step.element.data(), size);
    while (into.left()) into.write(block, std::min(into.left(), most));
}

void Operands::copy_away(Array& array) {
    owns_memory_ = true;
    Array stored = array;
    stored.format = nullptr;
    const std::size_t bytes = stored.wire_bytes();
    array.data = copies_.emplace_back(bytes).data(), array.strides = nullptr;
    Cursor(&stored, 1, 0, bytes, bump).read(array.data, bytes);
}

void Operands::run(const instruction::Detach& step) {
    const Operand &inputs = operands_[step.operand], &outputs = operands_[step.out];
    if (!outputs.given) return;
    if (inputs.count == 1 && outputs.count == 1 && !may_overlap(*inputs.arrays, *outputs.arrays))
        return;
    struct Reach {
        Bounds bounds;
        const char* highest;  // Of this output and those that start below it.
        int index;
    };
    Reach *first = bump.take<Reach>(outputs.count), *last = first;
    for (int i = 0; i < outputs.count; ++i)
        if (outputs.arrays[i].count) *last++ = {Bounds(outputs.arrays[i]), nullptr, i};
    std::sort(first, last, [](auto& a, auto& b) { return a.bounds.low < b.bounds.low; });
    for (Reach* each = first; each < last; ++each)
        each->highest = std::max(each->bounds.high, each == first ? nullptr : each[-1].highest);

    Operand own_input{}, own_output{};
    const auto is_own = [&](int i) {
        if (!step.own) return false;
        if (!own_input.arrays)
            own_input = select(step.own->first), own_output = select(step.own->second);
        return same_elements(own_input.arrays[i], own_output.arrays[i]);
    };
    for (int i = 0; i < inputs.count; ++i) {
        Array& input = inputs.arrays[i];
        if (!input.count) continue;
        const Bounds bounds(input);
        const auto below = [&](const Reach& each) { return each.highest <= bounds.low; };
        for (Reach* near = std::partition_point(first, last, below);
             near < last && near->bounds.low < bounds.high; ++near) {
            if (!may_overlap(input, outputs.arrays[near->index])) continue;
            if (near->index == i && is_own(i)) {
                in_place = true;
            } else {
                copy_away(input);
                break;
            }
        }
    }
}

}  // namespace mpicoll

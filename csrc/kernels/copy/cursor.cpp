#include "kernels/copy/cursor.h"

#include <algorithm>
#include <cstring>

namespace mpicoll {
namespace {

constexpr std::size_t converted_block = 8 << 10;

// Calls `visit` with the array, or with each of its runs if it is a chain.
template <class Visit>
void for_each_link(const Array& array, Visit visit) {
    if (!array.chain) return visit(array);
    const auto& [runs, starts, count, first] = *array.chain;
    const std::size_t last = first + array.count;
    for (auto* at = std::upper_bound(starts, starts + count, first) - 1; *at < last; ++at) {
        const std::size_t from = std::max(*at, first), to = std::min(at[1], last);
        visit({runs[at - starts] + (from - *at), nullptr, nullptr, 1, to - from, 1, nullptr});
    }
}

}  // namespace

Cursor::View::View(const Array& array, Bump& bump)
    : data(array.data), wire_bytes(array.wire_bytes()), run(array.itemsize), ndim(0) {
    format = array.format;
    if (format) element = bump.take<char>(round_up(format->wire, 16) + format->stored);
    if (!array.strides) {
        run *= array.count;
        return;
    }
    // Filled from the back.
    shape = bump.take<Index>(2 * array.ndim) + array.ndim;
    strides = shape + array.ndim;
    for (int axis = array.ndim - 1; axis >= 0; --axis) {
        const Index extent = array.shape[axis], step = array.strides[axis];
        if (extent == 1) continue;
        if (!ndim && step == static_cast<Index>(run)) run *= extent;
        else if (ndim && step == *shape * *strides) *shape *= extent;
        else *--shape = extent, *--strides = step, ++ndim;
    }
}

// Copies stored bytes, from byte `at` of the view, to or from flat memory.
void Cursor::View::move(std::size_t at, char* flat, std::size_t bytes, bool writing,
                        Stores stores) const {
    for (std::size_t moved; bytes; at += moved, flat += moved, bytes -= moved)
        moved = move_box(at, flat, bytes, writing, stores);
}

// Copies the largest box that starts there, and gives its length. Any range is covered by
// 2 * ndim + 1 such boxes.
std::size_t Cursor::View::move_box(std::size_t at, char* flat, std::size_t bytes, bool writing,
                                   Stores stores) const {
    Index extents[most_axes], flat_strides[most_axes];
    const std::size_t within = at < run ? at : at % run;
    std::size_t index = at < run ? 0 : at / run, length = run;
    char* start = data;
    int first = ndim;
    bool growing = within == 0 && bytes >= run;
    for (int axis = ndim - 1; axis >= 0; --axis) {
        const std::size_t extent = shape[axis], position = index ? index % extent : 0;
        if (index) index /= extent;
        start += static_cast<Index>(position) * strides[axis];
        if (!growing) continue;
        const std::size_t rest = extent - position;
        const std::size_t count = rest * length <= bytes ? rest : bytes / length;
        first = axis;
        extents[axis] = count;
        flat_strides[axis] = length;
        length *= count;
        growing = count == extent;
    }
    if (first == ndim) {
        length = std::min(bytes, run - within);
        if (writing) copy_run(start + within, flat, length, stores);
        else copy_run(flat, start + within, length, stores);
        return length;
    }
    const Index *ours = strides + first, *theirs = flat_strides + first;
    if (writing) copy_box({start, flat, ours, theirs, extents + first, ndim - first, run}, stores);
    else copy_box({flat, start, theirs, ours, extents + first, ndim - first, run}, stores);
    return length;
}

// Both convert whole elements through `stored`, which is `wire` itself unless there is a cast.
void Cursor::View::load(std::size_t first, std::size_t count, char* stored, char* wire) const {
    move(first * format->stored, stored, count * format->stored, false, Stores::cached);
    format->swap(stored, count);
    if (format->widen) format->widen(stored, wire, count);
}

void Cursor::View::store(std::size_t first, std::size_t count, char* stored, char* wire) const {
    const std::size_t size = format->stored;
    if (format->narrow) format->narrow(wire, stored, count);
    format->swap(stored, count);
    if (format->fields.empty())
        return move(first * size, stored, count * size, true, Stores::cached);
    for (std::size_t i = 0; i < count; ++i)
        for (const Format::Span& field : format->fields)
            move((first + i) * size + field.offset, stored + i * size + field.offset,
                 field.unit * field.count, true, Stores::cached);
}

void Cursor::View::convert(std::size_t at, char* flat, std::size_t bytes, bool writing) const {
    alignas(line) char wire_block[converted_block], stored_block[converted_block];
    const std::size_t size = format->wire, most = converted_block / std::max(size, format->stored);
    const bool cast = format->widen || format->narrow;
    for (std::size_t length; bytes; at += length, flat += length, bytes -= length) {
        const std::size_t first = at / size, within = at - first * size;
        const std::size_t whole = within ? 0 : std::min(bytes / size, most);
        char* wire = whole ? wire_block : element;
        char* stored = !cast ? wire : whole ? stored_block : element + round_up(size, 16);
        length = whole ? whole * size : std::min(bytes, size - within);
        if (writing) {
            std::memcpy(wire + within, flat, length);
            if (within + length >= size)
                store(first, std::max<std::size_t>(whole, 1), stored, wire);
        } else {
            load(first, std::max<std::size_t>(whole, 1), stored, wire);
            std::memcpy(flat, wire + within, length);
        }
    }
}

Cursor::Cursor(const Array* arrays, std::size_t count, std::size_t skipped, std::size_t bytes,
               Bump& bump)
    : size_(bytes) {
    if (!bytes) return;
    while (skipped >= arrays->wire_bytes()) skipped -= arrays++->wire_bytes(), --count;
    if (arrays->flat() && skipped + bytes <= arrays->wire_bytes()) {
        flat_ = arrays->data + skipped;
        return;
    }
    const auto for_each_view = [&](auto visit) {
        std::size_t covered = 0;
        for (const Array* array = arrays; covered < skipped + bytes; ++array)
            for_each_link(*array, [&](const Array& link) {
                if (link.wire_bytes()) visit(link), covered += link.wire_bytes();
            });
    };
    if (std::any_of(arrays, arrays + count, [](const Array& array) { return array.chain; }))
        count = 0, for_each_view([&](const Array&) { ++count; });
    View* next = bump.take<View>(count);
    view_ = next, in_view_ = skipped;
    for_each_view([&](const Array& array) { new (next++) View(array, bump); });
    while (in_view_ >= view_->wire_bytes) in_view_ -= view_++->wire_bytes;
}

std::size_t Cursor::written() const {
    return view_ && view_->format ? at_ - in_view_ % view_->format->wire : at_;
}

char* Cursor::take_from_view(std::size_t bytes) {
    if (!bytes || source_) return nullptr;
    if (in_view_ == view_->wire_bytes) ++view_, in_view_ = 0;
    if (view_->ndim || view_->format || view_->wire_bytes - in_view_ < bytes) return nullptr;
    at_ += bytes;
    return view_->data + std::exchange(in_view_, in_view_ + bytes);
}

void Cursor::transfer(char* flat, std::size_t bytes, bool writing, Stores stores) {
    at_ += bytes;
    if (source_) return source_->transfer(flat, bytes, writing, stores);
    for (std::size_t length; bytes; in_view_ += length, flat += length, bytes -= length) {
        if (in_view_ == view_->wire_bytes) ++view_, in_view_ = 0;
        length = std::min(bytes, view_->wire_bytes - in_view_);
        if (view_->format) view_->convert(in_view_, flat, length, writing);
        else view_->move(in_view_, flat, length, writing, stores);
    }
}

}  // namespace mpicoll

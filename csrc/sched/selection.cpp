#include "sched/selection.h"

#include <algorithm>
#include <cstring>

namespace mpicoll {
namespace {

// Both cursors are at the same place of the same elements.
[[gnu::noinline]] void reduce_into(Cursor& reader, Cursor& writer, const Reducer& reducer,
                                   const char* terms, std::size_t bytes) {
    alignas(line) char block[8 << 10];
    for (std::size_t length; bytes; terms += length, bytes -= length) {
        length = reader.flat() ? bytes : std::min(bytes, sizeof block);
        char* sums = reader.flat() ? reader.take(length) : block;
        if (sums == block) reader.read(block, length);
        const char* sources[] = {sums, terms};
        reducer(sums, sources, 2, length);
        if (sums == block) writer.write(block, length);
    }
}

}  // namespace

std::size_t Selection::Piece::unit() const {
    std::size_t bytes = array.wire_size();
    for (int axis = 1; rows && axis < array.ndim; ++axis) bytes *= array.shape[axis];
    return bytes;
}

void Selection::begin(const Piece& piece) {
    const Array& array = (piece_ = &piece)->array;
    unit_ = piece.unit(), left_ = unit_ * piece.units(), cut_unit_ = nullptr;
    if (!piece.rows) {
        reader_ = {&array, 1, 0, left_, bump_}, writer_ = {&array, 1, 0, left_, bump_};
        return;
    }
    rows_ = RowReader(*piece.rows);
    runs_ = !array.format, row_stride_ = array.strides ? *array.strides : unit_;
    Index run = array.itemsize;
    for (int axis = array.ndim - 1; array.strides && runs_ && axis > 0; --axis) {
        if (array.shape[axis] == 1) continue;
        if (runs_ > 1) runs_ = 0;
        else if (array.strides[axis] == run) run *= array.shape[axis];
        else runs_ = array.shape[axis], run_stride_ = array.strides[axis];
    }
}

// Rows are too short for streaming stores, so they are first put together in the cache.
void Selection::transfer(char* flat, std::size_t bytes, bool writing, Stores stores) {
    if (writing || stores == Stores::cached) return pass(flat, bytes, writing);
    alignas(line) char block[4 << 10];
    for (std::size_t length; bytes; flat += length, bytes -= length) {
        pass(block, length = std::min(bytes, sizeof block), false);
        copy_piece(flat, block, length, stores);
    }
    order_stores(stores);
}

void Selection::pass(char* flat, std::size_t bytes, bool writing) {
    for (std::size_t length; bytes; flat += length, bytes -= length, left_ -= length) {
        if (!left_) begin(*next_++);
        if (!within_ && bytes >= unit_) {
            const std::size_t units = bytes >= left_ && left_ == unit_ * piece_->units()
                                          ? piece_->units()
                                          : std::min(bytes, left_) / unit_;
            move(flat, units, writing), length = units * unit_;
            continue;
        }
        if (!cut_unit_) cut_unit_ = bump_.take<char>(unit_);
        if (!writing && !within_) move(cut_unit_, 1, false);
        length = std::min(bytes, unit_ - within_);
        if (writing) std::memcpy(cut_unit_ + within_, flat, length);
        else std::memcpy(flat, cut_unit_ + within_, length);
        if ((within_ += length) < unit_) continue;
        if (writing) move(cut_unit_, 1, true);
        within_ = 0;
    }
}

void Selection::move(char* flat, std::size_t units, bool writing) {
    if (!piece_->rows) {
        const std::size_t bytes = units * unit_;
        if (!writing) reader_.read(flat, bytes);
        else if (!piece_->reducer) writer_.write(flat, bytes);
        else reduce_into(reader_, writer_, *piece_->reducer, flat, bytes);
        return;
    }
    Index buffer[RowReader::batch + RowReader::lead];
    for (std::size_t count; units; units -= count, flat += count * unit_) {
        const Index* rows = rows_.next(count = std::min(units, RowReader::batch), buffer);
        if (runs_) move_by_kernel(flat, rows, count, writing);
        else move_by_cursors(flat, rows, count, writing);
    }
}

void Selection::move_by_kernel(char* flat, const Index* rows, std::size_t count,
                               bool writing) const {
    const std::size_t bytes = runs_ == 1 ? unit_ : unit_ / runs_;
    PickedRows picked{piece_->array.data, row_stride_, rows, count, bytes, flat, unit_,
                      rows_.leads()};
    for (std::size_t run = 0; run < runs_; ++run) {
        if (!writing) gather_rows(picked);
        else if (piece_->reducer) piece_->reducer->reduce_at(picked);
        else scatter_rows(picked);
        picked.base += run_stride_, picked.packed += bytes;
    }
}

[[gnu::noinline]] void Selection::move_by_cursors(char* flat, const Index* rows, std::size_t count,
                                                  bool writing) const {
    const Array& array = piece_->array;
    Array row = array;
    row.ndim -= 1, row.shape += 1, row.count = unit_ / array.wire_size();
    if (array.strides) row.strides += 1;
    const Index stride = array.strides ? *array.strides : row.count * array.itemsize;
    for (std::size_t i = 0; i < count; ++i, flat += unit_) {
        const Bump::Mark mark = bump_.mark();
        row.data = array.data + rows[i] * stride;
        Cursor cursor(&row, 1, 0, unit_, bump_);
        if (!writing) {
            cursor.read(flat, unit_);
        } else if (piece_->reducer) {
            Cursor writer = cursor;
            reduce_into(cursor, writer, *piece_->reducer, flat, unit_);
        } else {
            cursor.write(flat, unit_);
        }
        bump_.rewind(mark);
    }
}

}  // namespace mpicoll

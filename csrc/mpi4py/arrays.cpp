// Collectives of buffers, which the engine moves if all ranks have plain arrays.
#include <cstring>

#include "mpi4py/collective.h"

namespace mpicoll::mpi4py {
namespace {

constexpr int calls_in_steps = 64;

// To make an array takes as long as a short collective, so the latest are kept. They own no memory,
// and are used again only for the very same.
Ref cached_view(char* data, npy_intp length, PyObject* dtype) {
    struct Kept {
        char* data;
        npy_intp length;
        PyObject *dtype, *array;
    };
    static Kept kept[1024];
    if (!data) return view(data, length, dtype);
    Kept& found = kept[mix(reinterpret_cast<std::uintptr_t>(data), length) >> 54];
    if (found.data != data || found.length != length || found.dtype != dtype) {
        PyObject* made = view(data, length, dtype).release();
        Py_XDECREF(std::exchange(found, {data, length, dtype, made}).array);
    }
    return borrow(found.array);
}

// MPI's own barrier takes in what peers sent before it, such as the end of a one-sided epoch, and
// programs have come to expect that. A probe that finds nothing does the same.
void let_mpi_progress(const Link& link) {
    constexpr int polls = 3, unlikely_tag = 32767;
    alignas(16) char status[128];
    PyThreadState* thread = PyEval_SaveThread();
    for (int i = 0, found; i < polls; ++i)
        library.iprobe(link.rank, unlikely_tag, link.handle, &found, status);
    PyEval_RestoreThread(thread);
}

}  // namespace

bool is_balanced(PyObject* sums) {
    const std::uint64_t* sum = words_in(sums);
    return !sum[of_bytes] && (!sum[of_elements] || sum[untyped]);
}

Sums Collective::sums(bool for_engine) const {
    Sums sum{};
    sum[not_for_engine] = !for_engine;
    for_each_block([&](bool outgoing, std::uint64_t peer, const Block& block) {
        const std::uint64_t rank = link_.rank, sign = outgoing ? 1 : -1;
        const std::uint64_t pair = mix(1, outgoing ? rank << 32 | peer : peer << 32 | rank);
        sum[of_bytes] += sign * mix(mix(pair, block.bytes), pair);
        sum[of_elements] += sign * mix(mix(pair, block.element), pair);
        sum[untyped] += block.bytes && !block.element;
    });
    return sum;
}

Ref Collective::array_of_sums(bool for_engine) const {
    Ref made = words(sum_count);
    std::memcpy(words_in(made), sums(for_engine).data(), sizeof(Sums));
    return made;
}

// Between nodes a site's MPI is tuned for its network, but only the engine keeps a NaN.
bool Collective::is_better_in_mpi() const {
    constexpr int min_op = 2, max_op = 3;
    if (link_.most_spread < 0 || entry_.pattern == Pattern::none) return false;
    const Buffer& own = sends_ ? send_ : receive_;
    if ((op_ == min_op || op_ == max_op) && own.type.dtype &&
        PyDataType_ISFLOAT(reinterpret_cast<PyArray_Descr*>(own.type.dtype)))
        return false;
    if (varies()) return true;
    const Index bytes = own.block(0).bytes;
    switch (entry_.pattern) {
        case Pattern::broadcast:
        case Pattern::reduce: return bytes > link_.most_spread;
        case Pattern::allgather: return bytes > link_.most_collected;
        default: return bytes > link_.most_single;
    }
}

bool Collective::suits_engine() const {
    if (is_better_in_mpi()) return false;
    if (!entry_.helpers[run] || (sends_ && !send_.data)) return false;
    if (receives_ && !(receive_.data && receive_.writable)) return false;
    if (entry_.pattern == Pattern::scatter && in_place_ && !send_.writable) return false;
    if (!call_.has(Role::op)) return true;
    if (sends_ && receives_ && send_.type.element != receive_.type.element) return false;
    if (entry_.pattern == Pattern::reduce_scatter && shares_.empty()) return false;
    return op_ >= 0 && (sends_ ? send_ : receive_).type.ops >> op_ & 1;
}

Operands Collective::operands() const {
    const bool reduces = call_.has(Role::op);
    const Type& type = (sends_ ? send_ : receive_).type;
    PyObject* dtype = reduces ? type.dtype : dtype_of(NPY_UINT8);
    const auto whole = [&](const Buffer& buffer) {
        const Index length = reduces ? buffer.bytes / type.size : buffer.bytes;
        return cached_view(buffer.data, length, dtype);
    };
    const auto own_block = [&](const Buffer& buffer) {
        Index before = 0;
        for (int rank = 0; rank < link_.rank; ++rank) before += buffer.block(rank).bytes;
        return cached_view(buffer.data + before, buffer.block(link_.rank).bytes, dtype);
    };

    Operands made;
    if (sends_) made.x = whole(send_);
    if (receives_) made.out = whole(receive_);
    const Pattern pattern = entry_.pattern;
    const bool gathers = pattern == Pattern::gather || pattern == Pattern::allgather;
    if (in_place_ && pattern == Pattern::scatter) made.out = own_block(send_);
    else if (in_place_ && gathers) made.x = own_block(receive_);
    else if (in_place_) made.x = made.out;
    if (in_place_ && pattern >= Pattern::reduce_scatter_block)
        made.out =
            view(receive_.data, shares_.empty() ? receive_.count : shares_[link_.rank], dtype);

    if (reduces) made.op = PyTuple_GET_ITEM(library.op_names, op_);
    if (!shares_.empty())
        std::copy(shares_.begin(), shares_.end(), words_in(made.sizes = words(link_.size)));
    const auto note_lengths = [&](const Buffer& buffer, int first) {
        std::uint64_t* lengths = words_in(link_.words) + first;
        for (int rank = 0; rank < link_.size; ++rank) lengths[rank] = buffer.block(rank).bytes;
    };
    if (pattern == Pattern::alltoall || (pattern == Pattern::scatter && sends_))
        note_lengths(sends_ ? send_ : receive_, first_length);
    if (pattern == Pattern::alltoall || (gathers && receives_))
        note_lengths(receive_, first_length + link_.size);
    return made;
}

Ref Collective::run_buffers() {
    const Index bytes = (sends_ ? send_ : receive_).bytes;
    Ref result;
    if (Block block; is_short_and_rooted(block)) {
        result = run_short_and_rooted(block);
    } else if (entry_.kind == Kind::collective && entry_.pattern >= Pattern::neighbor_allgather) {
        check_with_neighbors();
        result = call_.original();
    } else {
        begin(varies() || !(sends_ || receives_) ? Block{} : (sends_ ? send_ : receive_).block(0));
        if (entry_.kind == Kind::started_collective)
            return result = start(), timing_.record(entry_, -1, bytes), result;
        // A trace needs the moment at which the ranks met, and so an agreement of its own.
        const bool in_steps = link_.traced || link_.in_steps[int(entry_.pattern)];
        result = in_steps ? run_in_steps(suits_engine()) : run_at_once(suits_engine());
    }
    return timing_.record(entry_, summary_.number, bytes), result;
}

// Ranks nearly always find the engine equally suited. If not, Python has to compare their calls.
Ref Collective::run_at_once(bool on_engine) {
    Operands given = on_engine ? operands() : Operands{};
    if (varies()) {
        const Sums sum = sums(on_engine);
        given.balance = sum[of_bytes] + sum[of_elements];
    }
    if (submit(on_engine ? run : check, link_.caller, signature(), given) == library.in_mpi)
        link_.in_steps[int(entry_.pattern)] = calls_in_steps, on_engine = false;
    if (entry_.pattern == Pattern::none) let_mpi_progress(link_);
    return on_engine ? borrow(Py_None) : call_.original();
}

Ref Collective::run_in_steps(bool on_engine) {
    const std::uint64_t digest = signature();
    Operands checked;
    checked.x = checked.out = array_of_sums(on_engine);
    on_engine &= submit(check, link_.caller, digest, checked) != library.in_mpi;
    timing_.meet();
    if (varies() && !is_balanced(checked.x)) {
        submit(check, link_.quiet, mix(digest, link_.rank), {});  // So that Python looks at it.
        on_engine = false;
    }
    on_engine = on_engine && !words_in(checked.x)[not_for_engine] &&
                submit(run, link_.quiet, 0, operands()) != library.in_mpi;
    std::uint8_t& left = link_.in_steps[int(entry_.pattern)];
    if (left) left = on_engine ? left - 1 : calls_in_steps;
    if (entry_.pattern == Pattern::none) let_mpi_progress(link_);
    return on_engine ? borrow(Py_None) : call_.original();
}

}  // namespace mpicoll::mpi4py

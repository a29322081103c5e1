// The lane's reductions: of arrays, of scalars, and of dicts of both.
#include <cstring>

#include "engine/python/across.h"

namespace mpicoll {
namespace {

constexpr int mean = op_count;
constexpr std::size_t most_packed = 1 << 20;

int op_in(PyObject* argument) { return argument ? op_of(argument) : static_cast<int>(Op::sum); }

int kernel_for(int op, char kind, std::size_t itemsize) {
    if (op < 0 || (op == mean && kind != 'f')) return -1;
    return find_kernel(op == mean ? Op::sum : static_cast<Op>(op), kind, itemsize);
}

// One value to reduce, and the place for its result.
class Operand {
  public:
    // False unless the lane can reduce `x` into `out`. Not `wanted`: another rank gets the result.
    bool read(const Lane& lane, int op, PyObject* x_object, PyObject* out, bool wanted = true) {
        if (!x.read(x_object)) return !given(out) && read_scalar(lane, op, x_object);
        kernel = kernel_for(op, kind = x.dtype->kind, PyDataType_ELSIZE(x.dtype));
        digest = x.row_digest() + x.rows;
        if (kernel < 0 || !wanted) return kernel >= 0;
        return result.adopt(out, x) && result.provide(x, x.rows) &&
               (result.data == x.data || !result.overlaps(x));
    }

    const char* input() const { return origin_ == Origin::array ? x.data : value_; }
    char* output() { return origin_ == Origin::array ? result.data : value_; }

    Owned take_result() {
        switch (origin_) {
            case Origin::array: return std::move(result.object);
            case Origin::floating: return owned(PyFloat_FromDouble(get<double>()));
            case Origin::integer: return owned(PyLong_FromLongLong(get<long long>()));
            case Origin::boolean: return owned(PyBool_FromLong(get<bool>()));
            default: return owned(PyArray_Scalar(value_, x.dtype, nullptr));
        }
    }

    Plain x;
    Result result;
    char kind = 0;  // As in a dtype.
    int kernel = -1;
    std::uint64_t digest = 0;
    std::size_t packed_at = 0;

  private:
    enum class Origin { array, floating, integer, boolean, numpy };

    bool read_scalar(const Lane& lane, int op, PyObject* object) {
        if (PyFloat_CheckExact(object)) {
            origin_ = Origin::floating, kind = 'f', set(PyFloat_AS_DOUBLE(object));
        } else if (PyBool_Check(object)) {
            origin_ = Origin::boolean, kind = 'b', set(object == Py_True);
            if (op == static_cast<int>(Op::prod)) return false;
        } else if (PyLong_CheckExact(object)) {
            // Only where no result can overflow, which Python's ints must never do unnoticed.
            int overflow;
            const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
            const long long most = INT64_MAX / lane.world;
            if (overflow || value > most || value < -most || op == static_cast<int>(Op::prod))
                return false;
            origin_ = Origin::integer, kind = 'i', set(value);
        } else if (PyArray_IsScalar(object, Number) || PyArray_IsScalar(object, Bool)) {
            x.dtype = PyArray_DescrFromScalar(object);
            dtype_ = owned(reinterpret_cast<PyObject*>(x.dtype));
            x.bytes = PyDataType_ELSIZE(x.dtype);
            if (x.dtype->type_num >= NPY_OBJECT || x.bytes > sizeof value_) return false;
            PyArray_ScalarAsCtype(object, value_);
            origin_ = Origin::numpy, kind = x.dtype->kind;
        } else {
            return false;
        }
        digest = kind | x.bytes << 8 | (origin_ == Origin::integer) << 16;
        kernel = kernel_for(op, kind, x.bytes);
        return kernel >= 0;
    }

    template <class T>
    void set(T value) {
        std::memcpy(value_, &value, x.bytes = sizeof value);
    }
    template <class T>
    T get() const {
        T value;
        std::memcpy(&value, value_, sizeof value);
        return value;
    }

    Origin origin_ = Origin::array;
    Owned dtype_;
    alignas(16) char value_[16];
};

Reducer reducer_for(const Lane& lane, int op, int kernel) {
    return Reducer(kernel, op == mean ? lane.world : 1);
}

// Folds part of what rode in the slots of the first `count` ranks.
void fold_slots(Lane& lane, const Reducer& reducer, char* out, std::size_t start, std::size_t bytes,
                int count) {
    if (count == 2) {
        const char* pair[] = {lane.input(0) + start, lane.input(1) + start};
        reducer(out, pair, 2, bytes);
    } else {
        reducer(out, lane.arrays(start).inputs.data(), count, bytes);
    }
}

// Folds the first `count` of the pieces that lie end to end from `first`.
void fold_pieces(const Reducer& reducer, char* out, const char* first, std::size_t bytes,
                 int count) {
    std::vector<const char*> pieces(count);
    for (int p = 0; p < count; ++p) pieces[p] = first + p * bytes;
    reducer(out, pieces.data(), count, bytes);
}

// A stretch of a rank's input that has one kernel.
struct Section {
    int kernel;
    std::size_t start, bytes;
};

// Follows `open` where there are other nodes. False, with `out` untouched, if they do not agree.
template <class Sections>
bool reduce_sections(Lane& lane, const Digest& digest, int op, const Sections& sections, Span x,
                     char* out) {
    const bool rides = x.bytes <= lane.riding;
    alignas(line) char body[payload_bytes];
    for (const Section& each : sections)
        if (rides && lane.rank == 0)
            fold_slots(lane, Reducer(each.kernel), body + each.start, each.start, each.bytes,
                       lane.size);
    const auto merge = [&](char* into, const char* low, const char* high) {
        for (const Section& each : sections) {
            const char* pair[] = {low + each.start, high + each.start};
            if (rides) Reducer(each.kernel)(into + each.start, pair, 2, each.bytes);
        }
    };
    if (!lane.open_across(digest, body, rides ? x.bytes : 0, std::cref(merge))) return false;
    for (const auto& [kernel, start, bytes] : sections) {
        if (!rides) allreduce_across(lane, Reducer(kernel), {x.data + start, bytes}, out + start);
        const char* total = (rides ? body : out) + start;
        reducer_for(lane, op, kernel)(out + start, &total, 1, bytes);
    }
    return true;
}

Owned reduce(Lane& lane, PyObject* x_object, int op, PyObject* out, int root,
             Call call = reduce_call) {
    const bool wanted = root == everyone || root == lane.world_rank;
    const bool computed = wanted || lane.network;
    Operand operand;
    if (!operand.read(lane, op, x_object, wanted ? out : nullptr, computed)) return nullptr;
    const Span x{operand.input(), operand.x.bytes};
    char* output = computed ? operand.output() : nullptr;
    if (x.bytes > lane.longest || (lane.network && root != everyone && x.bytes > most_merged))
        return nullptr;
    lane.offer(x, !lane.network, root == everyone ? output : nullptr);
    const Digest digest = Digest(call) << (op | root * 16LL) << operand.digest;
    if (!lane.open(digest)) return nullptr;

    const Reducer reducer = reducer_for(lane, op, operand.kernel);
    if (lane.network) {
        const Section whole[] = {{operand.kernel, 0, x.bytes}};
        const Loan loan(operand.x.array, operand.result.array);
        if (!reduce_sections(lane, digest, op, whole, x, output)) return nullptr;
        lane.count();
    } else if (x.bytes <= lane.riding) {
        if (wanted) fold_slots(lane, reducer, output, 0, x.bytes, lane.size);
        lane.count();
    } else {
        plan_reduce(lane.node, lane.job, reducer, x, output, root, lane.arrays());
        lane.finish();
    }
    return wanted ? operand.take_result() : none();
}

bool digest_key(Digest& digest, PyObject* key) {
    if (!PyUnicode_CheckExact(key) || !PyUnicode_IS_COMPACT_ASCII(key)) return false;
    const auto* text = static_cast<const char*>(PyUnicode_DATA(key));
    const Py_ssize_t length = PyUnicode_GET_LENGTH(key);
    Digest own(length);  // Its own, so that the keys' multiplications can overlap.
    std::uint64_t word = 0;
    Py_ssize_t at = 0;
    for (; at + 8 <= length; at += 8) std::memcpy(&word, text + at, 8), own << word;
    for (word = 0; at < length; ++at) word = word << 8 | text[at];
    digest << (own << word).value();
    return true;
}

// The value for `key`. Dicts that were built alike have it next, which saves a search.
PyObject* value_in(PyObject* dict, Py_ssize_t& position, PyObject* key) {
    PyObject *next, *value;
    if (PyDict_Next(dict, &position, &next, &value) && next == key) return value;
    return PyDict_GetItem(dict, key);
}

// The values are packed into one section for each kernel, and each section is reduced in place.
Owned allreduce_dict(Lane& lane, PyObject* dict, int op, PyObject* outs) {
    if (given(outs) && (!PyDict_CheckExact(outs) || PyDict_GET_SIZE(outs) != PyDict_GET_SIZE(dict)))
        return nullptr;
    std::vector<Section> sections;
    const auto section_of = [&](int kernel) -> Section& {
        for (Section& section : sections)
            if (section.kernel == kernel) return section;
        return sections.emplace_back(Section{kernel, 0, 0});
    };
    // A copy has the keys in order, and is out of reach of other threads while this one waits.
    Owned results = given(outs) ? Owned(Py_NewRef(outs)) : owned(PyDict_Copy(dict));
    const auto count = static_cast<std::size_t>(PyDict_GET_SIZE(dict));
    const std::unique_ptr<Operand[]> operands(new Operand[count]);
    Digest digest = Digest(reduce_dict_call) << op;
    PyObject *key, *value;
    std::size_t total = 0;
    Operand* operand = operands.get();
    for (Py_ssize_t at = 0, out_at = 0; PyDict_Next(dict, &at, &key, &value); ++operand) {
        if (!digest_key(digest, key)) return nullptr;
        PyObject* out = given(outs) ? value_in(outs, out_at, key) : nullptr;
        if (given(outs) && !given(out)) return nullptr;
        if (!operand->read(lane, op, value, out) || (total += operand->x.bytes) > most_packed)
            return nullptr;
        digest << operand->digest;
        Section& section = section_of(operand->kernel);
        operand->packed_at = std::exchange(section.bytes, section.bytes + operand->x.bytes);
    }
    total = 0;
    for (Section& section : sections)
        section.start = std::exchange(total, total + round_up(section.bytes, 16));
    if (lane.packed.size() <= total) lane.packed.resize(total + 1);
    char* packed = lane.packed.data();
    for (std::size_t i = 0; i < count; ++i) {
        operands[i].packed_at += section_of(operands[i].kernel).start;
        copy_bytes(packed + operands[i].packed_at, operands[i].input(), operands[i].x.bytes);
    }

    if (total > lane.longest) return nullptr;
    lane.offer({packed, total});
    if (!lane.open(digest)) return nullptr;
    if (lane.network && !reduce_sections(lane, digest, op, sections, {packed, total}, packed))
        return nullptr;
    for (const auto& [kernel, start, bytes] : sections) {
        if (lane.network) break;
        const Reducer reducer = reducer_for(lane, op, kernel);
        if (total <= lane.riding) {
            fold_slots(lane, reducer, packed + start, start, bytes, lane.size);
        } else {
            plan_reduce(lane.node, lane.job, reducer, {packed + start, bytes}, packed + start,
                        everyone);
            lane.run_job();
        }
    }
    lane.count();

    for (std::size_t i = 0; i < count; ++i)
        copy_bytes(operands[i].output(), packed + operands[i].packed_at, operands[i].x.bytes);
    operand = operands.get();
    for (Py_ssize_t at = 0; !given(outs) && PyDict_Next(results.get(), &at, &key, nullptr);
         ++operand)
        if (PyDict_SetItem(results.get(), key, operand->take_result().get())) throw Raised{};
    return results;
}

// NumPy's own routine picks among a rank's elements, and then among the ranks' best.
Owned extreme(Lane& lane, PyObject* x_object, Call call) {
    constexpr std::size_t release_gil_from = 64 << 10;
    Plain x;
    if (!x_object || !x.read(x_object) || !PyArray_ISALIGNED(array_of(x_object))) return nullptr;
    const PyArray_ArrFuncs& functions = *PyDataType_GetArrFuncs(x.dtype);
    const auto pick = call == argmax_call ? functions.argmax : functions.argmin;
    const std::size_t itemsize = PyDataType_ELSIZE(x.dtype);
    npy_intp index = -1;
    if (x.bytes) {
        WithoutGil released(x.bytes >= release_gil_from);
        pick(x.data, x.bytes / itemsize, &index, x_object);
    }
    // A rank tells one more than the index of its best element, or 0 if it has none, and then that.
    struct {
        std::uint64_t position;
        char value[sizeof(npy_clongdouble)];
    } note{static_cast<std::uint64_t>(index + 1), {}};
    const std::size_t length = sizeof note.position + itemsize;
    if (x.bytes) std::memcpy(note.value, x.data + index * itemsize, itemsize);
    const Digest digest = Digest(call) << x.dtype->kind << itemsize;
    const char* notes = nullptr;
    if (lane.network) {
        if (!notes_fit(lane, length)) return nullptr;
        if (!(notes = gather_notes(lane, digest, {reinterpret_cast<char*>(&note), length})))
            return nullptr;
    } else {
        lane.offer({note.value, itemsize});
        if (!lane.open(digest, note.position)) return nullptr;
    }
    const auto position = [&](int p) {
        std::uint64_t told;
        if (notes) std::memcpy(&told, notes + p * length, sizeof told);
        return notes ? told : lane.length(p);
    };

    char* best = lane.scratch(lane.world * itemsize);
    npy_intp count = 0, winner = 0;
    for (int p = 0; p < lane.world; ++p) {
        const char* value = notes ? notes + p * length + sizeof note.position : lane.input(p);
        if (position(p)) std::memcpy(best + count++ * itemsize, value, itemsize);
    }
    if (!count) return nullptr;
    pick(best, count, &winner, x_object);
    lane.count();
    const Owned value = owned(PyArray_Scalar(best + winner * itemsize, x.dtype, nullptr));
    int rank = 0;
    while (!position(rank) || winner--) ++rank;
    const auto found = static_cast<Py_ssize_t>(position(rank) - 1);
    return owned(Py_BuildValue("Oin", value.get(), rank, found));
}

// Across nodes the general path folds double-precision scalars in rank order, and all else by
// doubling. Whatever the order cannot change may ride in the meeting as those scalars do.
bool scan_far(Lane& lane, const Digest& digest, Operand& operand, bool exclusive) {
    const Reducer reducer(operand.kernel);
    const Span x{operand.input(), operand.x.bytes};
    const bool rounds = operand.kind == 'f' || operand.kind == 'c';
    const bool in_order = !operand.x.ndim && (!rounds || x.bytes == 8u << (operand.kind == 'c'));
    // A scalar lies on the stack, which MPI cannot borrow.
    if (in_order ? !notes_fit(lane, x.bytes) : !operand.x.array) return false;
    if (in_order || (!rounds && x.bytes * lane.world <= lane.riding)) {
        const char* all = gather_notes(lane, digest, x);
        const int count = lane.world_rank + !exclusive;
        if (all && count) fold_pieces(reducer, operand.output(), all, x.bytes, count);
        return all != nullptr;
    }
    if (!lane.agree(digest)) return false;
    const Loan loan(operand.x.array, operand.result.array);
    scan_across(lane, reducer, x, operand.output(), exclusive);
    return true;
}

}  // namespace

bool merge_bits(Lane& lane, const Digest& digest, char* data, std::size_t bytes) {
    const Section whole[] = {{find_kernel(Op::bit_or, 'u', 1), 0, bytes}};
    lane.offer({data, bytes}, false);
    return lane.open(digest) &&
           reduce_sections(lane, digest, static_cast<int>(Op::bit_or), whole, {data, bytes}, data);
}

Owned lane_argmax(Lane& lane, Arguments arguments) {
    return extreme(lane, arguments[0], argmax_call);
}

Owned lane_argmin(Lane& lane, Arguments arguments) {
    return extreme(lane, arguments[0], argmin_call);
}

Owned lane_allreduce(Lane& lane, Arguments arguments) {
    PyObject *x = arguments[0], *out = arguments[2];
    const int op = op_in(arguments[1]);
    if (!x || op < 0) return nullptr;
    return PyDict_CheckExact(x) ? allreduce_dict(lane, x, op, out)
                                : reduce(lane, x, op, out, everyone);
}

Owned lane_reduce(Lane& lane, Arguments arguments) {
    const int root = index_of(arguments[3]);
    if (!arguments[0] || root < 0 || root >= lane.world) return nullptr;
    return reduce(lane, arguments[0], op_in(arguments[1]), arguments[2], root);
}

Owned lane_add_limbs(Lane& lane, PyObject* limbs, Call call) {
    return limbs ? reduce(lane, limbs, static_cast<int>(Op::sum), limbs, everyone, call) : nullptr;
}

Owned lane_scan(Lane& lane, Arguments arguments) {
    const int op = op_in(arguments[1]);
    const bool exclusive = arguments[3] == Py_True;
    if (!arguments[0] || op == mean || (arguments[3] && !PyBool_Check(arguments[3])))
        return nullptr;
    if (exclusive && op != static_cast<int>(Op::sum)) return nullptr;
    Operand operand;
    if (!operand.read(lane, op, arguments[0], arguments[2])) return nullptr;
    const Span x{operand.input(), operand.x.bytes};
    const Digest digest = Digest(scan_call) << (op | exclusive << 4) << operand.digest;
    const int count = lane.world_rank + !exclusive;
    if (lane.network) {
        if (!scan_far(lane, digest, operand, exclusive)) return nullptr;
    } else {
        lane.offer(x, false);
        if (!lane.open(digest)) return nullptr;
        const Reducer reducer(operand.kernel);
        if (x.bytes > lane.riding)
            plan_scan(lane.node, lane.job, reducer, x, operand.output(), exclusive);
        else if (count) fold_slots(lane, reducer, operand.output(), 0, x.bytes, count);
    }
    lane.finish();
    if (!count) std::memset(operand.output(), 0, x.bytes);
    return operand.take_result();
}

Owned lane_reduce_scatter(Lane& lane, Arguments arguments) {
    const int op = op_in(arguments[1]);
    Plain x;
    Result result;
    if (!arguments[0] || !x.read(arguments[0]) || !x.ndim) return nullptr;
    const int kernel = kernel_for(op, x.dtype->kind, PyDataType_ELSIZE(x.dtype));
    if (kernel < 0 || index_of(arguments[3]) || given(arguments[4])) return nullptr;
    const Piece own = even_piece(x.rows, lane.world_rank, lane.world);
    const std::size_t start = own.start * x.row_bytes;
    if (!result.adopt(arguments[2], x) || !result.provide(x, own.rows)) return nullptr;
    if (result.overlaps(x) && result.data != x.data + start) return nullptr;
    const Digest digest = Digest(reduce_scatter_call) << op << x.row_digest() << x.rows;
    const Reducer reducer = reducer_for(lane, op, kernel);
    if (lane.network) {
        if (even_piece(x.rows, 0, lane.world).rows * x.row_bytes * lane.world > segment)
            return nullptr;
        char* pieces = lane.scratch(result.bytes * lane.world);
        const Loan loan(x.array, nullptr);
        if (!swap_pieces(lane, digest, x.data, x.rows, x.row_bytes, pieces)) return nullptr;
        fold_pieces(reducer, result.data, pieces, result.bytes, lane.world);
        lane.count();
        return std::move(result.object);
    }
    lane.offer({x.data, x.bytes});
    if (!lane.open(digest)) return nullptr;

    if (x.bytes <= lane.riding) {
        fold_slots(lane, reducer, result.data, start, result.bytes, lane.size);
    } else {
        lane.pieces.clear();
        for (int p = 0; p < lane.size; ++p) {
            const Piece piece = even_piece(x.rows, p, lane.size);
            lane.pieces.push_back({x.data + piece.start * x.row_bytes, piece.rows * x.row_bytes});
        }
        plan_reduce_scatter(lane.node, lane.job, reducer, lane.pieces, result.data,
                            lane.arrays(start).inputs);
    }
    lane.finish();
    return std::move(result.object);
}

}  // namespace mpicoll

// Collectives of Python objects.
//
// A rank pickles its object before it communicates, as in mpi4py. So one that has no pickle raises
// on that rank alone, which may then pass another.
#include <algorithm>

#include "mpi4py/collective.h"
#include "mpi4py/packets.h"

namespace mpicoll::mpi4py {
namespace {

constexpr int most_folded = 64;  // Ranks whose numbers each rank reduces by itself.
constexpr Index longest_pickle = 16 << 10, least_pickle = 256, all_pickles = 256 << 10;

// Holds mpi4py's own lock for a collective of objects.
class Locked {
  public:
    Locked(Link& link, const Entry& entry) {
        static PyObject* acquire = PyUnicode_InternFromString("acquire");
        for (const auto& [name, lock] : link.locks)
            if (name == entry.name) lock_ = lock;
        if (!lock_) {
            lock_ = Ref(PyObject_CallMethod(link.owner, "lock", "O", entry.name));
            link.locks.emplace_back(entry.name, lock_);
        }
        Ref(PyObject_CallMethodNoArgs(lock_, acquire));
    }
    ~Locked() {
        static PyObject* release = PyUnicode_InternFromString("release");
        clean_up(lock_, release);
    }

  private:
    Ref lock_;
};

// An object on its way: a plain number, or the length of a pickle. A short one follows it directly.
struct Item {
    enum Kind : std::uint64_t { short_pickle, long_pickle, real, numpy_real, whole, truth };

    static Item of_number(PyObject* object) {
        Item made{short_pickle, 0};
        if (PyFloat_CheckExact(object) || Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
            const double value = PyFloat_AS_DOUBLE(object);
            std::memcpy(&made.bits, &value, sizeof value);
            made.kind = PyFloat_CheckExact(object) ? real : numpy_real;
        } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
            int overflow;
            made.bits = PyLong_AsLongLongAndOverflow(object, &overflow);
            made.kind = overflow ? short_pickle : PyBool_Check(object) ? truth : whole;
        }
        return made;
    }
    bool is_number() const { return kind >= real; }
    Ref number() const {
        double value;
        std::memcpy(&value, &bits, sizeof value);
        switch (kind) {
            case real: return Ref(PyFloat_FromDouble(value));
            case whole: return integer(bits);
            case truth: return Ref(PyBool_FromLong(bits));
            default:
                return Ref(PyArray_Scalar(&value, (PyArray_Descr*)dtype_of(NPY_DOUBLE), nullptr));
        }
    }

    Kind kind;
    std::int64_t bits;
};

Ref dump(PyObject* object) { return Ref(PyBytes_FromObject(call(library.dumps, object))); }
// A program's own `loads` is given what mpi4py would give it.
Ref load(PyObject* pickle) { return call(library.loads, call(library.buffer, pickle)); }

// A list of each rank's pickle.
Ref dump_each(PyObject* objects, int size) {
    const Ref items = objects == Py_None ? Ref() : Ref(PySequence_Tuple(objects));
    if (items && PyTuple_Size(items) != size)
        Ref(PyErr_Format(PyExc_ValueError, "expecting %d items, got %zd", size,
                         PyTuple_Size(items)));
    Ref made(PyList_New(0));
    for (int i = 0; i < size; ++i) append(made, dump(items ? PyTuple_GetItem(items, i) : Py_None));
    return made;
}

Ref load_each(const Ref& pickles) {
    for (Py_ssize_t i = 0; i < PyList_Size(pickles); ++i)
        PyList_SetItem(pickles, i, load(PyList_GetItem(pickles, i)).release());
    return pickles;
}

// For an object that mpi4py will pickle itself, after the agreement.
void try_to_dump(PyObject* object) {
    const bool is_sure = PyArray_CheckExact(object)
                             ? PyArray_ISNUMBER(reinterpret_cast<PyArrayObject*>(object))
                             : Item::of_number(object).is_number();
    if (!is_sure) call(library.dumps, object);
}

// True if it is short, and so is in the packet.
bool put(Packets& packets, PyObject* pickle, Index limit) {
    const Index length = PyBytes_GET_SIZE(pickle);
    const Item item{length <= limit ? Item::short_pickle : Item::long_pickle, length};
    packets.append(&item, sizeof item);
    if (length <= limit) packets.append(PyBytes_AS_STRING(pickle), length);
    return length <= limit;
}

// Reads the next item of a packet, and moves past it and its pickle.
Item next(const char*& at) {
    Item item;
    std::memcpy(&item, at, sizeof item);
    at += sizeof item + (item.kind == Item::short_pickle ? item.bits : 0);
    return item;
}

// A long pickle follows in a message of the engine's.
void send_long(const Link& link, PyObject* pickle, int dest) {
    const Ref data = view(PyBytes_AS_STRING(pickle), PyBytes_GET_SIZE(pickle), dtype_of(NPY_UINT8));
    Ref(PyObject_CallMethod(link.owner, "send_pickle", "Oi", (PyObject*)data, dest));
}

// Of an item that `next` has read, up to `end`.
Ref pickle_of(const Link& link, Item item, const char* end, int source) {
    if (item.kind == Item::short_pickle)
        return Ref(PyBytes_FromStringAndSize(end - item.bits, item.bits));
    Ref pickle(PyBytes_FromStringAndSize(nullptr, item.bits));
    const Ref room = view(PyBytes_AsString(pickle), item.bits, dtype_of(NPY_UINT8));
    Ref(PyObject_CallMethod(link.owner, "receive_pickle", "Oi", (PyObject*)room, source));
    return pickle;
}

}  // namespace

// Python's and NumPy's plain numbers come with the agreement, and are reduced in mpi4py's order.
// Gives null if some rank has another object.
Ref Collective::fold_numbers() {
    constexpr npy_intp item_words = sizeof(Item) / sizeof(std::uint64_t);
    const Operands operands{words(item_words), words(item_words * link_.size)};
    *reinterpret_cast<Item*>(words_in(operands.x)) = Item::of_number(call_[sent]);
    if (submit(run, link_.caller, signature(), operands) == library.in_mpi) return {};
    const Item* all = reinterpret_cast<Item*>(words_in(operands.out));
    if (!std::all_of(all, all + link_.size, [](Item each) { return each.is_number(); })) return {};

    const auto fold = [&](const auto& fold, int rank, int span) -> Ref {
        const int half = span / 2;
        if (!half) return all[rank].number();
        Ref left = fold(fold, rank, half);
        if (rank + half >= link_.size) return left;
        return call(call_[Role::op], left, fold(fold, rank + half, half));
    };
    if (entry_.kind == Kind::object_reduction) return fold(fold, 0, 1 << log2_up(link_.size));
    Ref prefix = entry_.kind == Kind::object_scan ? fold(fold, link_.rank, 1) : Ref();
    for (int span = 1; span <= link_.rank; span *= 2) {
        if (!(link_.rank & span)) continue;
        const Ref before = fold(fold, link_.rank & -2 * span, span);
        prefix = prefix ? call(call_[Role::op], before, prefix) : before;
    }
    return prefix ? prefix : borrow(Py_None);
}

// `pickles` is one, or a list with one for each rank, and so is the result.
Ref Collective::move_on_engine(PyObject* pickles) {
    Ref given = borrow(pickles);
    if (PyList_Check(pickles)) {
        const Ref lengths = words(link_.size), nothing(PyBytes_FromString(""));
        for (int rank = 0; rank < link_.size; ++rank)
            words_in(lengths)[rank] = PyBytes_GET_SIZE(PyList_GET_ITEM(pickles, rank));
        static PyObject* join = PyUnicode_InternFromString("join");
        const Ref joined(PyObject_CallMethodOneArg(nothing, join, pickles));
        given = Ref(PyTuple_Pack(2, (PyObject*)joined, (PyObject*)lengths));
    }
    Operands operands;
    operands.object = given;
    // A trace needs the moment at which the ranks met, and so an agreement of its own.
    const bool met = link_.last_agreed == summary_.number;
    if (link_.traced && !met) {
        if (submit(check, link_.caller, signature(), {}) == library.in_mpi) return {};
        timing_.meet();
    }
    Ref result = submit(run, link_.traced || met ? link_.quiet : link_.caller, 0, operands);
    return result == library.in_mpi ? Ref() : result;
}

// bcast and scatter. Short pickles all go down the tree. Otherwise an empty packet does, and calls
// the ranks to an agreement.
Ref Collective::spread_objects() {
    const bool scatters = entry_.pattern == Pattern::scatter;
    const Ref pickles = !at_root() ? borrow(Py_None)
                        : scatters ? dump_each(call_[sent], link_.size)
                                   : dump(call_[sent]);
    const Locked locked(link_, entry_);
    begin();
    if (!agree_unless_repeat()) return {};
    const Tree tree(link_, root_);
    Packets packets(call_, summary_);
    if (at_root()) {
        bool fits = scatters || put(packets, pickles, longest_pickle);
        for (int rank = 0; scatters && fits && rank < link_.size; ++rank)
            fits = put(packets, PyList_GetItem(pickles, rank), longest_pickle - packets.size());
        if (!fits) packets.clear();
    } else {
        const Bytes body = packets.take(tree.parent());
        packets.append(body.data, body.size);
    }
    tree.for_each_child([&](int child, Index, Index) { packets.send(child); });
    if (!packets.size()) return move_on_engine(pickles);
    const char* at = packets.body();
    for (int rank = 0; scatters && rank < link_.rank; ++rank) next(at);
    const Item own = next(at);
    return pickle_of(link_, own, at, root_);
}

// Gives the root a list of pickles.
Ref Collective::gather_objects() {
    const Ref own = dump(call_[sent]);
    const Locked locked(link_, entry_);
    begin();
    if (!agree_unless_repeat()) return {};
    const Tree tree(link_, root_);
    Packets packets(call_, summary_);
    const Index limit = std::clamp(all_pickles / link_.size, least_pickle, longest_pickle);
    const bool is_short = at_root() || put(packets, own, limit);
    tree.for_each_child([&](int child, Index, Index) {
        const Bytes body = packets.take(child);
        packets.append(body.data, body.size);
    });
    if (!at_root()) {
        packets.send(tree.parent());
        if (!is_short) send_long(link_, own, root_);
        return borrow(Py_None);
    }
    Ref all(PyList_New(link_.size));
    PyList_SetItem(all, root_, Py_NewRef(own));
    const char* at = packets.body();
    for (int position = 1; position < link_.size; ++position) {
        const Item item = next(at);
        const int rank = tree.rank_at(position);
        PyList_SetItem(all, rank, pickle_of(link_, item, at, rank).release());
    }
    return all;
}

// In mpi4py's order: by a binomial tree to rank 0, and from there to the root.
Ref Collective::reduce_objects() {
    Ref total = borrow(call_[sent]);
    if (!Item::of_number(total).is_number()) total = load(dump(total));  // The op may change it.
    begin();
    if (!agree_unless_repeat()) return call_.original();
    Packets packets(call_, summary_);
    const auto send = [&](int dest) {
        packets.clear();
        const Item item = Item::of_number(total);
        const Ref pickle = item.is_number() ? Ref() : dump(total);
        if (!pickle) packets.append(&item, sizeof item);
        const bool is_short = !pickle || put(packets, pickle, longest_pickle);
        packets.send(dest);
        if (!is_short) send_long(link_, pickle, dest);
    };
    const auto receive = [&](int source) {
        const char* at = packets.take(source).data;
        const Item item = next(at);
        return item.is_number() ? item.number() : load(pickle_of(link_, item, at, source));
    };
    const Tree tree(link_, 0, 2);
    tree.for_each_child(
        [&](int child, Index, Index) { total = call(call_[Role::op], total, receive(child)); });
    if (!tree.is_root()) send(tree.parent());
    else if (root_) send(root_);
    return !at_root() ? borrow(Py_None) : root_ ? receive(0) : total;
}

Ref Collective::run_objects() {
    const Pattern pattern = entry_.pattern;
    Ref result;
    if (pattern == Pattern::broadcast || pattern == Pattern::scatter) {
        if ((result = spread_objects())) result = load(result);
    } else if (pattern == Pattern::gather) {
        if ((result = gather_objects()) && at_root()) result = load_each(result);
    } else if (pattern == Pattern::allgather || pattern == Pattern::alltoall) {
        const bool each = pattern == Pattern::alltoall;
        const Ref pickles = each ? dump_each(call_[sent], link_.size) : dump(call_[sent]);
        if (const Locked locked(link_, entry_); true) begin(), result = move_on_engine(pickles);
        if (result) result = load_each(result);
    } else if (root_ >= 0) {
        result = reduce_objects();
    } else if (try_to_dump(call_[sent]); pattern >= Pattern::neighbor_allgather) {
        const Locked locked(link_, entry_);
        check_with_neighbors();
    } else if (op_ >= 0 && link_.size <= most_folded) {
        begin(), result = fold_numbers(), timing_.meet();
    } else {
        const Locked locked(link_, entry_);
        begin(), submit(check, link_.caller, signature(), {}), timing_.meet();
    }
    if (!result) result = call_.original();
    return timing_.record(entry_, summary_.number, 0), result;
}

}  // namespace mpicoll::mpi4py

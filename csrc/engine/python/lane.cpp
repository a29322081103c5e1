// What all calls on the lane have in common, and the type engine.Lane.
#include "engine/python/lane.h"

#include <cstring>

namespace mpicoll {
namespace {

enum Flag : std::uint32_t {
    input_rides = 1,
    input_in_arena = 2,
    output_in_arena = 4,
    in_place = 8,
    // Not all peers have mapped the arena yet. This call uses the rings, and they map it meanwhile.
    arena_offered = 16,
    input_is_brief = 32,
};

// The payload of a rank whose input lies in its arena.
struct InArena {
    std::uint64_t input, output;
    ArenaOffer offer;
};

InArena in_arena(const Slot& slot) {
    InArena place;
    std::memcpy(&place, slot.payload, sizeof place);
    return place;
}

}  // namespace

bool Result::adopt(PyObject* out, const Plain& like) {
    if (!given(out)) return true;
    if (!read_output(out) || ndim != like.ndim ||
        !std::equal(shape + (ndim > 0), shape + ndim, like.shape + (ndim > 0)))
        return false;
    if (dtype != like.dtype && row_digest() != like.row_digest()) return false;
    object.reset(Py_NewRef(out));
    return true;
}

bool Result::provide(const Plain& like, std::size_t count) {
    if (object) return rows == count;
    npy_intp extents[NPY_MAXDIMS];
    std::copy_n(like.shape, like.ndim, extents);
    extents[0] = count;
    Py_INCREF(like.dtype);
    object.reset(PyArray_NewFromDescr(&PyArray_Type, like.dtype, like.ndim, extents, nullptr,
                                      nullptr, 0, nullptr));
    if (object) return read(object.get());
    PyErr_Clear();
    return false;
}

Lane::Lane(NodeObject::State& state, const LaneObject& owner)
    : node(state.node),
      job(state.job),
      rank(node.rank),
      size(node.size),
      world(size),
      world_rank(rank),
      riding(riding_limit(size)),
      owner_(owner) {}

void Lane::offer(Span x, bool shareable, const char* out) {
    Slot& slot = node.next_slot();
    offered_ = x.data;
    if (x.bytes <= sizeof slot.brief) {
        std::memcpy(brief_, x.data, x.bytes);
        own_flags_ = input_rides | input_is_brief;
    } else if (x.bytes <= riding) {
        copy_bytes(node.next_tray(), x.data, rode_ = x.bytes);
        own_flags_ = input_rides;
    } else if (shareable && size > 1 && own_arena.holds(x.data, x.bytes)) {
        const InArena place{own_arena.offset(x.data), own_arena.offset(out), own_arena.offer};
        std::memcpy(slot.payload, &place, sizeof place);
        const bool output = own_arena.holds(out, x.bytes);
        if (!node.arena_mapped(std::max(place.input, output ? place.output : 0) + x.bytes))
            own_flags_ = arena_offered;
        else own_flags_ = input_in_arena | output * output_in_arena | (out == x.data) * in_place;
    }
}

bool Lane::open(const Digest& digest, std::uint64_t length, std::uint64_t expected) {
    any_flags_ = all_flags_ = std::exchange(own_flags_, 0);
    own_input_ = any_flags_ & (input_rides | input_in_arena) ? offered_ : nullptr;
    own_length_ = length;
    own_expected_ = expected;
    opened = true;
    // In one burst, because a peer that is polling takes the line away between two stores.
    Slot& slot = node.next_slot();
    std::memcpy(slot.brief, brief_, sizeof brief_);
    slot.flags = any_flags_;
    slot.digest = digest.value();
    slot.length = length;
    slot.expected = expected;
    meet();
    for (int p = 0; p < size; ++p) {
        if (p == rank) continue;
        const Slot& theirs = node.slot(p);
        if (theirs.digest != digest.value()) return false;
        any_flags_ |= theirs.flags;
        all_flags_ &= theirs.flags;
        if (theirs.flags & arena_offered) node.accept_arena(p, in_arena(theirs).offer);
    }
    return true;
}

bool Lane::agree(const Digest& digest) {
    char nothing = 0;
    return open(digest) &&
           (!network || open_across(digest, &nothing, 0, [](char*, const char*, const char*) {}));
}

const char* Lane::input(int peer) const {
    if (peer == rank) return own_input_;
    const Slot& slot = node.slot(peer);
    if (slot.flags & input_rides) return slot.flags & input_is_brief ? slot.brief : node.tray(peer);
    if (!(slot.flags & input_in_arena)) return nullptr;
    return node.arena(peer) + in_arena(slot).input;
}

const InArenas& Lane::arrays(std::size_t start) {
    arrays_.inputs.clear();
    arrays_.outputs.clear();
    arrays_.any_in_place = any_flags_ & in_place;
    for (int p = 0; p < size && all_flags_ & (input_rides | input_in_arena); ++p)
        arrays_.inputs.push_back(input(p) + start);
    for (int p = 0; p < size && all_flags_ & output_in_arena; ++p)
        arrays_.outputs.push_back(p == rank ? nullptr
                                            : node.arena(p) + in_arena(node.slot(p)).output);
    return arrays_;
}

void Lane::run(Awaiting what) {
    if (job.finished()) return;
    {
        WithoutGil released;
        job.run();
    }
    if (!job.finished()) wait(what);
}

void Lane::run_mail(int dest, int source) {
    dest_ = dest, source_ = source;
    opened = true;
    run(Awaiting::mail);
}

std::vector<int> Lane::correspondents() const {
    if (network) return network->correspondents();
    std::vector<int> ranks;
    if (job.sending()) ranks.push_back(dest_);
    if (job.receiving()) ranks.push_back(source_);
    return ranks;
}

void Lane::finish() {
    run_job();
    if (any_flags_ & input_in_arena) meet_to_close();
    count();
}

// A rank that gives up here may then change an input that slower peers are still reading, so it
// takes its arrival back, and each rank makes sure that none has.
void Lane::meet_to_close() {
    node.next_slot().digest = Digest(closing_call).value();
    try {
        meet();
        if (!node.all_stayed()) wait(Awaiting::node);
    } catch (const Raised&) {
        node.withdraw();
        throw;
    }
}

// Peers have finished with the other slot, and the next call is likely to be like this one. So the
// cache lines that it will write are fetched now, while Python runs.
void Lane::count() {
    prefetch_to_write(reinterpret_cast<const char*>(&node.next_slot()));
    const std::size_t end = std::exchange(rode_, 0);
    for (std::size_t at = 0; at < end; at += line) prefetch_to_write(node.next_tray() + at);
    ++completed;
}

void Lane::meet() {
    node.arrive();
    if (!soon([this] { return node.all_arrived(); })) wait(Awaiting::node);
}

bool Lane::mail_is_clear() const {
    return !PyList_GET_SIZE(owner_.started) && !PyList_GET_SIZE(owner_.unclaimed) &&
           !(strays && PyList_GET_SIZE(strays.get()));
}

void Lane::wait(Awaiting what) {
    owned(PyObject_CallFunction(owner_.wait, "i", static_cast<int>(what)));
}

Owned lane_barrier(Lane& lane, Arguments) {
    if (!lane.agree(Digest(barrier_call))) return nullptr;
    lane.count();
    return none();
}

namespace {

Lane& lane_of(PyObject* self) { return *reinterpret_cast<LaneObject*>(self)->lane; }

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    return guarded([&] {
        PyObject *node, *wait, *fail, *started, *unclaimed;
        parse(args, "O!OOO!O!", node_type, &node, &wait, &fail, &PyList_Type, &started,
              &PyList_Type, &unclaimed);
        Owned self = owned(type->tp_alloc(type, 0));
        auto* object = reinterpret_cast<LaneObject*>(self.get());
        object->node = Py_NewRef(node);
        object->wait = Py_NewRef(wait);
        object->fail = Py_NewRef(fail);
        object->started = Py_NewRef(started);
        object->unclaimed = Py_NewRef(unclaimed);
        object->lane = new Lane(*reinterpret_cast<NodeObject*>(node)->state, *object);
        return self.release();
    });
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    auto* object = reinterpret_cast<LaneObject*>(self);
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(object->wait);
    Py_VISIT(object->fail);
    Py_VISIT(object->started);
    return 0;
}

void destroy(PyObject* self) {
    auto* object = reinterpret_cast<LaneObject*>(self);
    PyObject_GC_UnTrack(self);
    delete object->lane;
    Py_XDECREF(object->node);
    Py_XDECREF(object->wait);
    Py_XDECREF(object->fail);
    Py_XDECREF(object->started);
    Py_XDECREF(object->unclaimed);
    PyTypeObject* type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

PyObject* hold(PyObject* self, PyObject*) {
    ++lane_of(self).holds;
    return PyBool_FromLong(lane_of(self).serving != nullptr);
}

PyObject* release(PyObject* self, PyObject*) {
    --lane_of(self).holds;
    Py_RETURN_NONE;
}

PyObject* connect(PyObject* self, PyObject* args) {
    lane_of(self).connect(args);
    Py_RETURN_NONE;
}

PyObject* poll(PyObject* self, PyObject* patient) {
    Lane& lane = lane_of(self);
    if (!lane.serving || !lane.awaited) raise(PyExc_RuntimeError, "the lane is not waiting");
    const bool ready = patient == Py_True ? lane.soon(*lane.awaited) : (*lane.awaited)();
    if (ready) lane.awaited = nullptr;
    return PyBool_FromLong(ready);
}

PyObject* correspondents(PyObject* self, PyObject*) {
    return list_of(lane_of(self).correspondents());
}

PyObject* completed(PyObject* self, void*) {
    return PyLong_FromUnsignedLongLong(lane_of(self).completed);
}

PyObject* serving(PyObject* self, void*) { return Py_BuildValue("z", lane_of(self).serving); }

PyMethodDef methods[] = {
    {"connect", entry<connect>, METH_VARARGS, nullptr},
    {"poll", entry<poll>, METH_O, nullptr},
    {"correspondents", entry<correspondents>, METH_NOARGS, nullptr},
    {"hold", hold, METH_NOARGS, nullptr},
    {"release", release, METH_NOARGS, nullptr},
    {},
};

PyGetSetDef attributes[] = {
    {"completed", completed, nullptr, nullptr, nullptr},
    {"serving", serving, nullptr, nullptr, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {},
};

}  // namespace

PyType_Spec lane_spec = {"mpicoll._core.engine.Lane", sizeof(LaneObject), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace mpicoll

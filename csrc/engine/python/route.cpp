// Routes, and engine.Route: one that is kept, so that the lane can follow it with other arrays.
#include "engine/python/across.h"

namespace mpicoll {
namespace {

LocalCopy local_copy(PyArrayObject* dst, PyArrayObject* src) {
    if (!PyArray_SAMESHAPE(dst, src) || PyArray_ITEMSIZE(dst) != PyArray_ITEMSIZE(src))
        raise(PyExc_ValueError, "a rank's parts for itself differ in shape or dtype");
    LocalCopy copy{PyArray_BYTES(dst), PyArray_BYTES(src), 0, {}, {}, {}};
    if (PyArray_IS_C_CONTIGUOUS(dst) && PyArray_IS_C_CONTIGUOUS(src)) {
        copy.itemsize = PyArray_NBYTES(dst);
        return copy;
    }
    copy.itemsize = PyArray_ITEMSIZE(dst);
    for (int axis = 0; axis < PyArray_NDIM(dst); ++axis) {
        if (PyArray_DIM(dst, axis) == 1) continue;
        copy.shape.push_back(PyArray_DIM(dst, axis));
        copy.dst_strides.push_back(PyArray_STRIDE(dst, axis));
        copy.src_strides.push_back(PyArray_STRIDE(src, axis));
    }
    return copy;
}

// Fills `legs` from a dict of parts by peer, and gives this rank's own parts, if it has any.
PyObject* read_legs(PyObject* parts, int rank, int size, std::vector<Route::Leg>& legs) {
    PyObject *key, *value, *own = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(parts, &position, &key, &value);) {
        const long peer = PyLong_AsLong(key);
        if (peer < 0 || peer >= size) raise(PyExc_ValueError, "no such rank");
        if (peer == rank) own = value;
        else legs.push_back({static_cast<int>(peer), views_of(value)});
    }
    return own;
}

void pair_up(std::vector<Route::Leg>& sends, std::vector<Route::Leg>& receives, int size) {
    std::vector<Route::Leg*> to(size);
    for (Route::Leg& leg : sends) to[leg.peer] = &leg;
    for (Route::Leg& leg : receives) {
        if (to[leg.peer] && Stream(to[leg.peer]->views).bytes() == Stream(leg.views).bytes())
            leg.swapping = to[leg.peer]->swapping = true;
    }
}

// In order of how far ahead the receiver is, on which both of its ends agree.
void sort_legs(std::vector<Route::Leg>& legs, const Lane& lane, int direction) {
    const auto distance = [&](const Route::Leg& leg) {
        return ((leg.peer - lane.world_rank) * direction + lane.world) % lane.world;
    };
    std::sort(legs.begin(), legs.end(),
              [&](const Route::Leg& a, const Route::Leg& b) { return distance(a) < distance(b); });
}

// The bytes of a route that MPI cannot move where they lie.
std::size_t staged_bytes(const Route& route) {
    std::size_t bytes = 0;
    for (const auto* legs : {&route.sends, &route.receives})
        for (const Route::Leg& leg : *legs)
            if (const Stream stream(leg.views); stream.strided()) bytes += stream.bytes();
    return bytes;
}

void follow_across(Lane& lane, const Route& route, char* stage, std::ptrdiff_t read_shift,
                   std::ptrdiff_t write_shift) {
    const auto place = [&](Stream& stream) {
        return stream.strided() ? std::exchange(stage, stage + stream.bytes()) : stream.take(0);
    };
    for (const Route::Leg& leg : route.sends) {
        Stream from(leg.views, read_shift);
        char* data = place(from);
        if (from.strided()) from.read(data, from.bytes());
        lane.network->send(leg.peer, data, from.bytes());
    }
    char* arrivals = stage;
    for (const Route::Leg& leg : route.receives) {
        Stream into(leg.views, write_shift);
        lane.network->receive(leg.peer, place(into), into.bytes());
    }
    lane.network->post();
    lane.job.begin(route.written);
    for (const LocalCopy& copy : route.copies) lane.job.copy(copy, write_shift, read_shift);
    lane.run_job();
    lane.network->flush();
    stage = arrivals;
    for (const Route::Leg& leg : route.receives)
        if (Stream into(leg.views, write_shift); into.strided())
            into.write(place(into), into.bytes(), Stores::cached);
}

struct RouteObject {
    PyObject_HEAD
    Route* route;
    std::uint64_t digest;
    std::size_t staged;  // 0 on one node.
    // Where the arrays lay from which the route was made.
    const char *read, *written;
};

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    return guarded([&] {
        PyObject *owner, *x, *out, *sends, *receives;
        unsigned long long digest;
        parse(args, "O!KOOO!O!", lane_type, &owner, &digest, &x, &out, &PyDict_Type, &sends,
              &PyDict_Type, &receives);
        Owned self = owned(type->tp_alloc(type, 0));
        auto* object = reinterpret_cast<RouteObject*>(self.get());
        object->digest = digest;
        object->read = PyArray_BYTES(array_of(x));
        object->written = PyArray_BYTES(array_of(out));
        const Lane& lane = *reinterpret_cast<LaneObject*>(owner)->lane;
        object->route = new Route(sends, receives, false, lane.world_rank, lane.world);
        if (lane.network) {
            sort_legs(object->route->sends, lane, 1);
            sort_legs(object->route->receives, lane, -1);
            object->staged = staged_bytes(*object->route);
        }
        return self.release();
    });
}

void destroy(PyObject* self) {
    delete reinterpret_cast<RouteObject*>(self)->route;
    PyTypeObject* type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {},
};

}  // namespace

PyType_Spec route_spec = {"mpicoll._core.engine.Route", sizeof(RouteObject), 0, Py_TPFLAGS_DEFAULT,
                          slots};

Route::Route(PyObject* send_parts, PyObject* receive_parts, bool casting, int rank, int size)
    : cast(casting && size > 2) {
    PyObject* own_sends = read_legs(send_parts, rank, size, sends);
    PyObject* own_receives = read_legs(receive_parts, rank, size, receives);
    for (const Leg& leg : receives) written += Stream(leg.views).bytes();
    if (casting && own_sends && size > 1)
        sends.push_back({cast ? rank : 1 - rank, views_of(own_sends)});
    if (!cast) pair_up(sends, receives, size);
    if (!own_sends || !own_receives) return;
    Py_ssize_t index = 0;
    for_each(own_receives, [&](PyObject* item) {
        const Owned source = owned(PySequence_GetItem(own_sends, index++));
        PyArrayObject* dst = array_of(item);
        if (PyArray_NBYTES(dst)) copies.push_back(local_copy(dst, array_of(source.get())));
        written += PyArray_NBYTES(dst);
    });
}

void Route::plan(Node& node, Job& job, std::ptrdiff_t read_shift,
                 std::ptrdiff_t write_shift) const {
    job.begin(written);
    for (const Leg& leg : sends)
        job.send(cast ? node.cast() : node.to(leg.peer, leg.swapping),
                 Stream(leg.views, read_shift));
    for (const Leg& leg : receives)
        job.receive(cast ? node.cast_of(leg.peer) : node.from(leg.peer, leg.swapping),
                    Stream(leg.views, write_shift));
    for (const LocalCopy& copy : copies) job.copy(copy, write_shift, read_shift);
}

// The caller has seen to it that the arrays have the geometry of those that the route was made
// from.
Owned lane_follow(Lane& lane, Arguments arguments) {
    if (!arguments[2] || !Py_IS_TYPE(arguments[0], route_type)) return nullptr;
    const auto& kept = *reinterpret_cast<RouteObject*>(arguments[0]);
    PyArrayObject *x = array_of(arguments[1]), *out = array_of(arguments[2]);
    if (!PyArray_ISWRITEABLE(out) || kept.staged > segment) return nullptr;
    char* stage = lane.scratch(kept.staged);
    if (!lane.agree(Digest(route_call) << kept.digest)) return nullptr;
    const auto read_shift = PyArray_BYTES(x) - kept.read;
    const auto write_shift = PyArray_BYTES(out) - kept.written;
    if (lane.network) {
        const Loan loan(arguments[1], arguments[2]);
        follow_across(lane, *kept.route, stage, read_shift, write_shift);
    } else {
        kept.route->plan(lane.node, lane.job, read_shift, write_shift);
    }
    lane.finish();
    return Owned(Py_NewRef(arguments[2]));
}

}  // namespace mpicoll

// Routes, and engine.Route: one that is kept, so that the lane can follow it with other arrays.
#include "engine/python/lane.h"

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
PyObject* read_legs(PyObject* parts, const Node& node, std::vector<Route::Leg>& legs) {
    PyObject *key, *value, *own = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(parts, &position, &key, &value);) {
        const long peer = PyLong_AsLong(key);
        if (peer < 0 || peer >= node.size) raise(PyExc_ValueError, "no such rank on this node");
        if (peer == node.rank) own = value;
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

struct RouteObject {
    PyObject_HEAD
    Route* route;
    std::uint64_t digest;
    // Where the arrays lay from which the route was made.
    const char *read, *written;
};

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    return guarded([&] {
        PyObject *node, *x, *out, *sends, *receives;
        unsigned long long digest;
        parse(args, "O!KOOO!O!", node_type, &node, &digest, &x, &out, &PyDict_Type, &sends,
              &PyDict_Type, &receives);
        Owned self = owned(type->tp_alloc(type, 0));
        auto* object = reinterpret_cast<RouteObject*>(self.get());
        object->digest = digest;
        object->read = PyArray_BYTES(array_of(x));
        object->written = PyArray_BYTES(array_of(out));
        const Node& own = reinterpret_cast<NodeObject*>(node)->state->node;
        object->route = new Route(sends, receives, false, own);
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

Route::Route(PyObject* send_parts, PyObject* receive_parts, bool casting, const Node& node)
    : cast(casting && node.size > 2) {
    PyObject* own_sends = read_legs(send_parts, node, sends);
    PyObject* own_receives = read_legs(receive_parts, node, receives);
    for (const Leg& leg : receives) written += Stream(leg.views).bytes();
    if (casting && own_sends && node.size > 1)
        sends.push_back({cast ? node.rank : 1 - node.rank, views_of(own_sends)});
    if (!cast) pair_up(sends, receives, node.size);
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
    if (!PyArray_ISWRITEABLE(out) || !lane.open(Digest(route_call) << kept.digest)) return nullptr;
    kept.route->plan(lane.node, lane.job, PyArray_BYTES(x) - kept.read,
                     PyArray_BYTES(out) - kept.written);
    lane.finish();
    return Owned(Py_NewRef(arguments[2]));
}

}  // namespace mpicoll

// engine.Node: meetings and jobs for the general path, which starts them and then polls.
#include <cstring>

#include "engine/python/api.h"
#include "engine/spin.h"

namespace mpicoll {
namespace {

NodeObject::State& state_of(PyObject* self) { return *reinterpret_cast<NodeObject*>(self)->state; }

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

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    return guarded([&] {
        Owned self = owned(type->tp_alloc(type, 0));
        auto* object = reinterpret_cast<NodeObject*>(self.get());
        Node::Shape shape{};
        int rank, crowded;
        parse(args, "w*iinip", &object->memory, &rank, &shape.size, &shape.ring, &shape.group,
              &crowded);
        const bool sound = rank >= 0 && rank < shape.size && shape.group > 0 &&
                           shape.ring >= 4 * line && !(shape.ring & (shape.ring - 1));
        if (!sound || static_cast<std::size_t>(object->memory.len) < shape.size * shape.region_bytes())
            raise(PyExc_ValueError, "the segment does not suit this node");
        object->state = new NodeObject::State{
            {static_cast<char*>(object->memory.buf), rank, shape, crowded != 0}, Job(crowded), {}};
        return self.release();
    });
}

void destroy(PyObject* self) {
    auto* object = reinterpret_cast<NodeObject*>(self);
    delete object->state;
    PyBuffer_Release(&object->memory);
    PyTypeObject* type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

void post(Node& node, std::uint64_t digest, const char* body, std::size_t bytes) {
    Slot& slot = node.next_slot();
    if (bytes <= payload_bytes) std::memcpy(slot.payload, body, bytes);
    slot.digest = digest;
    slot.length = bytes;
    node.arrive();
}

// Ranks on the lane that meet one on the general path leave the lane and come again, so then the
// general path has to come again too.
bool met(Node& node) {
    if (!node.all_arrived()) return false;
    const Slot& mine = node.slot(node.rank);
    for (int p = 0; p < node.size && !(mine.digest & lane_bit); ++p) {
        if (node.slot(p).digest & lane_bit) {
            post(node, mine.digest, mine.payload, mine.length);
            return false;
        }
    }
    return true;
}

PyObject* arrive(PyObject* self, PyObject* args) {
    unsigned long long digest;
    const char* body;
    Py_ssize_t bytes;
    parse(args, "Ky#", &digest, &body, &bytes);
    post(state_of(self).node, digest & ~lane_bit, body, bytes);
    Py_RETURN_NONE;
}

PyObject* arrived(PyObject* self, PyObject* args) {
    int patient;
    parse(args, "p", &patient);
    Node& node = state_of(self).node;
    bool all = met(node);
    if (!all && patient) {
        WithoutGil released;
        all = spin(node.crowded, [&] { return met(node); });
    }
    return PyBool_FromLong(all);
}

PyObject* absent(PyObject* self, PyObject*) {
    Owned list = owned(PyList_New(0));
    for (int rank : state_of(self).node.absent())
        if (PyList_Append(list.get(), owned(PyLong_FromLong(rank)).get())) throw Raised{};
    return list.release();
}

PyObject* bodies(PyObject* self, PyObject*) {
    const Node& node = state_of(self).node;
    const std::uint64_t digest = node.slot(node.rank).digest;
    for (int p = 0; p < node.size; ++p)
        if (!digest || node.slot(p).digest != digest) Py_RETURN_NONE;
    Owned list = owned(PyList_New(node.size));
    for (int p = 0; p < node.size; ++p) {
        const Slot& slot = node.slot(p);
        Owned body = owned(slot.length <= payload_bytes
                               ? PyBytes_FromStringAndSize(slot.payload, slot.length)
                               : PyLong_FromUnsignedLongLong(slot.length));
        PyList_SET_ITEM(list.get(), p, body.release());
    }
    return list.release();
}

PyObject* move(PyObject* self, PyObject* args) {
    PyObject *sends, *receives;
    int cast;
    parse(args, "O!O!p", &PyDict_Type, &sends, &PyDict_Type, &receives, &cast);
    auto& [node, job, route] = state_of(self);
    route = Route(sends, receives, cast, node);
    route.plan(node, job, 0, 0);
    Py_RETURN_NONE;
}

PyObject* reduce(PyObject* self, PyObject* args) {
    long kernel;
    PyObject *x, *out;
    int root;
    parse(args, "lOOi", &kernel, &x, &out, &root);
    auto& [node, job, route] = state_of(self);
    if (root < everyone || root >= node.size) raise(PyExc_ValueError, "no such rank on this node");
    const Span input = span_of(x);
    char* output = root == everyone || root == node.rank ? output_of(out, input.bytes) : nullptr;
    plan_reduce(node, job, reducer_of(kernel), input, output, root);
    Py_RETURN_NONE;
}

PyObject* reduce_scatter(PyObject* self, PyObject* args) {
    long kernel;
    PyObject *pieces, *out;
    parse(args, "lOO", &kernel, &pieces, &out);
    auto& [node, job, route] = state_of(self);
    std::vector<Span> spans;
    for_each(pieces, [&](PyObject* piece) { spans.push_back(span_of(piece)); });
    if (static_cast<int>(spans.size()) != node.size) raise(PyExc_ValueError, "one piece per rank");
    plan_reduce_scatter(node, job, reducer_of(kernel), spans, output_of(out, spans[node.rank].bytes));
    Py_RETURN_NONE;
}

PyObject* scan(PyObject* self, PyObject* args) {
    long kernel;
    PyObject *x, *out;
    int exclusive;
    parse(args, "lOOp", &kernel, &x, &out, &exclusive);
    auto& [node, job, route] = state_of(self);
    const Span input = span_of(x);
    plan_scan(node, job, reducer_of(kernel), input, output_of(out, input.bytes), exclusive);
    Py_RETURN_NONE;
}

PyObject* advance(PyObject* self, PyObject*) {
    Job& job = state_of(self).job;
    Job::State state;
    {
        WithoutGil released(!job.finished());
        state = job.run();
    }
    return PyLong_FromLong(static_cast<long>(state));
}

PyMethodDef methods[] = {
    {"arrive", entry<arrive>, METH_VARARGS, nullptr},
    {"arrived", entry<arrived>, METH_VARARGS, nullptr},
    {"absent", entry<absent>, METH_NOARGS, nullptr},
    {"bodies", entry<bodies>, METH_NOARGS, nullptr},
    {"move", entry<move>, METH_VARARGS, nullptr},
    {"reduce", entry<reduce>, METH_VARARGS, nullptr},
    {"reduce_scatter", entry<reduce_scatter>, METH_VARARGS, nullptr},
    {"scan", entry<scan>, METH_VARARGS, nullptr},
    {"advance", entry<advance>, METH_NOARGS, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {},
};

}  // namespace

PyType_Spec node_spec = {"mpicoll._core.engine.Node", sizeof(NodeObject), 0, Py_TPFLAGS_DEFAULT,
                         slots};

Route::Route(PyObject* send_parts, PyObject* receive_parts, bool cast, const Node& node)
    : cast(cast) {
    PyObject* own_sends = read_legs(send_parts, node, sends);
    PyObject* own_receives = read_legs(receive_parts, node, receives);
    for (const Leg& leg : receives) written += Stream(leg.views).bytes();
    if (cast && own_sends && node.size > 1) sends.push_back({node.rank, views_of(own_sends)});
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
        job.send(cast ? node.cast() : node.to(leg.peer), Stream(leg.views, read_shift));
    for (const Leg& leg : receives)
        job.receive(cast ? node.cast_of(leg.peer) : node.from(leg.peer),
                    Stream(leg.views, write_shift));
    for (const LocalCopy& copy : copies) job.copy(copy, write_shift, read_shift);
}

}  // namespace mpicoll

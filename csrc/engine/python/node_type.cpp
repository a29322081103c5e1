// engine.Node: meetings and jobs for the general path, which starts them and then polls.
#include <cstring>

#include "engine/python/api.h"
#include "engine/spin.h"

namespace mpicoll {
namespace {

NodeObject::State& state_of(PyObject* self) { return *reinterpret_cast<NodeObject*>(self)->state; }

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    return guarded([&] {
        Owned self = owned(type->tp_alloc(type, 0));
        auto* object = reinterpret_cast<NodeObject*>(self.get());
        Node::Shape shape{};
        int rank, crowded;
        float handicap;
        parse(args, "w*iinipf", &object->memory, &rank, &shape.size, &shape.ring, &shape.group,
              &crowded, &handicap);
        const bool sound = rank >= 0 && rank < shape.size && shape.group > 0 &&
                           shape.ring >= 4 * line && !(shape.ring & (shape.ring - 1));
        if (!sound || static_cast<std::size_t>(object->memory.len) < shape.segment_bytes())
            raise(PyExc_ValueError, "the segment does not suit this node");
        object->state = new NodeObject::State{
            {static_cast<char*>(object->memory.buf), rank, shape, crowded != 0, handicap},
            Job(shape.size, crowded),
            {}};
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

void come(Node& node, std::uint64_t digest, const char* body, std::size_t bytes) {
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
            come(node, mine.digest, mine.payload, mine.length);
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
    come(state_of(self).node, digest & ~lane_bit, body, bytes);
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

PyObject* absent(PyObject* self, PyObject*) { return list_of(state_of(self).node.absent()); }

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
    route = Route(sends, receives, cast, node.rank, node.size);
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
    plan_reduce_scatter(node, job, reducer_of(kernel), spans,
                        output_of(out, spans[node.rank].bytes));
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

PyObject* read_directly(PyObject* self, PyObject*) {
    Node& node = state_of(self).node;
    std::uint64_t bytes = 0;
    for (int p = 0; p < node.size; ++p)
        if (p != node.rank) bytes += node.from(p, true).direct->bytes_read;
    return PyLong_FromUnsignedLongLong(bytes);
}

PyObject* post(PyObject* self, PyObject* args) { return post_bytes(state_of(self).node, args); }

PyObject* collect(PyObject* self, PyObject*) { return collect_mail(state_of(self).node); }

PyMethodDef methods[] = {
    {"post", entry<post>, METH_VARARGS, nullptr},
    {"collect", entry<collect>, METH_NOARGS, nullptr},
    {"arrive", entry<arrive>, METH_VARARGS, nullptr},
    {"arrived", entry<arrived>, METH_VARARGS, nullptr},
    {"absent", entry<absent>, METH_NOARGS, nullptr},
    {"bodies", entry<bodies>, METH_NOARGS, nullptr},
    {"move", entry<move>, METH_VARARGS, nullptr},
    {"reduce", entry<reduce>, METH_VARARGS, nullptr},
    {"reduce_scatter", entry<reduce_scatter>, METH_VARARGS, nullptr},
    {"scan", entry<scan>, METH_VARARGS, nullptr},
    {"advance", entry<advance>, METH_NOARGS, nullptr},
    {"read_directly", entry<read_directly>, METH_NOARGS, nullptr},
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

}  // namespace mpicoll

#include "mpi4py/collective.h"

#include <numeric>

namespace mpicoll::mpi4py {

Collective::Collective(Invocation& call)
    : call_(call), link_(*call.link), entry_(call.entry), timing_(link_) {
    if (call.has(Role::root)) {
        const Index given = read_index(call[Role::root]);
        if (given < 0 || given >= link_.size) throw Unreadable{};
        root_ = given;
    }
    for (Py_ssize_t i = 0; call.has(Role::op) && i < PyTuple_GET_SIZE(library.ops); ++i) {
        if (PyTuple_GET_ITEM(library.ops, i) != call[Role::op]) continue;
        op_ = i;
        break;
    }
    if (!entry_.pickles) read_buffers();
}

void Collective::read_buffers() {
    const auto is_in_place = [&](Role role) {
        return in_place_ = call_[role] == library.in_place || call_[role] == Py_None;
    };
    const auto read = [&](Role role, bool each, int blocks = 0) {
        (role == sent ? sends_ : receives_) = true;
        (role == sent ? send_ : receive_)
            .read(call_[role], each ? entry_.form : Buffer::regular, each ? blocks : 1);
    };
    // Raw bytes may be `unsigned char` to mpi4py. It alone can tell whether it takes them.
    const auto types_differ = [&] {
        const std::uint64_t one = send_.type.element, other = receive_.type.element;
        return one && other && one != other;
    };
    const int size = link_.size, sources = link_.sources.size();
    switch (entry_.pattern) {
        case Pattern::none: return;
        case Pattern::broadcast: return read(at_root() ? sent : received, false);
        case Pattern::gather:
            if (at_root()) read(received, true, size);
            if (!at_root() || !is_in_place(sent)) read(sent, false);
            return;
        case Pattern::scatter:
            if (at_root()) read(sent, true, size);
            if (!at_root() || !is_in_place(received)) read(received, false);
            return;
        case Pattern::allgather:
        case Pattern::alltoall:
            read(received, true, size);
            if (!is_in_place(sent)) read(sent, entry_.pattern == Pattern::alltoall, size);
            return;
        case Pattern::neighbor_allgather: return read(sent, false), read(received, true, sources);
        case Pattern::neighbor_alltoall:
            return read(sent, true, link_.destinations.size()), read(received, true, sources);
        case Pattern::reduce:
            if (root_ >= 0 && !at_root()) return read(sent, false);
            read(received, false);
            if (!is_in_place(sent)) read(sent, false);
            break;
        case Pattern::reduce_scatter_block:
            read(received, is_in_place(sent), size);
            if (!in_place_) read(sent, true, size);
            break;
        case Pattern::reduce_scatter: {
            read(received, false);
            if (!is_in_place(sent)) read(sent, false);
            if (call_[counts] == Py_None) return;
            shares_ = read_indices(call_[counts], size);
            const Index total = std::accumulate(shares_.begin(), shares_.end(), Index{0});
            if (total != (in_place_ ? receive_ : send_).count ||
                (!in_place_ && (receive_.count != shares_[link_.rank] || types_differ())))
                throw Unreadable{};
            return;
        }
    }
    if (sends_ && (send_.count != receive_.count || types_differ())) throw Unreadable{};
}

std::uint64_t Collective::signature() const {
    std::uint64_t digest = mix(root_ + 1, std::uint64_t(op_ + 1) << 32), first = 0;
    for (const Index share : shares_) digest = mix(digest, share);
    if (varies()) return digest;
    for_each_block([&](bool, int, const Block& block) {
        const std::uint64_t own = mix(mix(1, block.bytes), block.element);
        if (!first) digest = mix(digest, first = own);
        else if (own != first) digest = mix(digest, link_.rank);  // So that Python looks at it.
    });
    return digest;
}

// The entry, its object and its arguments, from which Python describes the call.
Ref Collective::arguments() const {
    const Py_ssize_t count = PyTuple_GET_SIZE(entry_.names);
    Ref made(PyTuple_New(count + 2));
    PyObject* tuple = made;
    PyTuple_SET_ITEM(tuple, 0, Py_NewRef((PyObject*)&entry_));
    PyTuple_SET_ITEM(tuple, 1, Py_NewRef(call_.self()));
    for (Py_ssize_t i = 0; i < count; ++i)
        PyTuple_SET_ITEM(tuple, i + 2, Py_NewRef(call_.bound[i]));
    return made;
}

void Collective::begin(Block block, std::uint64_t terms) {
    const std::uint64_t kind = mix(mix(mix(0, entry_.index), root_ + 1), terms);
    summary_ = {++link_.number, kind, block.element, block.bytes, op_};
    link_.note(summary_, entry_, root_, PyEval_GetFrame());
}

Ref agree(Link& link, PyObject* method, PyObject* caller, std::uint64_t digest, PyObject* arguments,
          const Operands& given, int root) {
    const auto or_none = [](PyObject* object) { return object ? object : Py_None; };
    words_in(link.words)[digest_word] = digest + link.unagreed;
    words_in(link.words)[balance_word] = given.balance;
    link.note_agreement();
    return call(method, caller, link.words, arguments, or_none(given.x), or_none(given.out),
                or_none(given.op), or_none(root < 0 ? Ref() : integer(root)), or_none(given.sizes),
                or_none(given.object));
}

Ref Collective::submit(Helper helper, PyObject* caller, std::uint64_t digest,
                       const Operands& given) {
    return agree(link_, entry_.helpers[helper], caller, digest, arguments(), given,
                 helper == run ? root_ : -1);
}

// (root, op, shares, [(outgoing, peer, bytes, element), ...])
Ref Collective::describe() const {
    const Ref blocks(PyList_New(0)), shares(PyList_New(0));
    if (!entry_.pickles)
        for_each_block([&](bool outgoing, int peer, const Block& block) {
            append(blocks, Ref(Py_BuildValue("iinK", outgoing, peer, block.bytes,
                                             (unsigned long long)block.element)));
        });
    for (const Index share : shares_) append(shares, integer(share));
    return Ref(Py_BuildValue("iiOO", root_, op_, (PyObject*)shares, (PyObject*)blocks));
}

Ref run_collective(Invocation& call) {
    verify_forgotten();
    Collective collective(call);
    return call.entry.pickles ? collective.run_objects() : collective.run_buffers();
}

Ref describe_collective(Invocation& call) { return Collective(call).describe(); }

}  // namespace mpicoll::mpi4py

// Collectives that let a rank go on before all have come. packets.h tells how they are checked.
#include <algorithm>
#include <map>

#include "mpi4py/collective.h"
#include "mpi4py/packets.h"

namespace mpicoll::mpi4py {
namespace {

constexpr Index short_block = 4 << 10, short_whole = 256 << 10;  // Bytes.
constexpr std::int64_t most_ahead = 1024;                        // Calls between agreements.
constexpr std::size_t most_kinds = 4096;                         // Of calls that have agreed.

bool types_differ(std::uint64_t one, std::uint64_t other) { return one && other && one != other; }

// A buffer's blocks end to end: where they lie, or else in a copy that MPI has packed.
class Packed {
  public:
    Packed(const Buffer& buffer, bool used, bool is_read) : data(buffer.data), buffer_(buffer) {
        if (!used || data || !buffer.bytes) return;
        copy_ = Ref(PyByteArray_FromStringAndSize(nullptr, buffer.bytes));
        data = PyByteArray_AsString(copy_);
        if (is_read) transfer(true);
    }
    void write_back() const {
        if (copy_) transfer(false);
    }

    char* data;

  private:
    void transfer(bool packs) const {
        Ref(PyObject_CallFunction(
            library.repack, "OnnKOi", buffer_.memory, buffer_.bytes / buffer_.type.size,
            buffer_.skipped, (unsigned long long)buffer_.type.handle, (PyObject*)copy_, packs));
    }

    const Buffer& buffer_;
    Ref copy_;
};

PyObject* reducer_for(int op, PyObject* dtype) {
    static PyObject* known[NPY_OBJECT][16];
    PyObject*& found = known[reinterpret_cast<PyArray_Descr*>(dtype)->type_num][op];
    if (!found)
        found = call(library.reducer, PyTuple_GET_ITEM(library.op_names, op), dtype).release();
    return found;
}

void copy(char* into, const char* from, Index bytes) {
    if (bytes) std::memmove(into, from, bytes);
}

}  // namespace

// The buffers are the link's, so that a call allocates nothing.
Packets::Packets(const Invocation& call, Summary& summary)
    : call_(call),
      link_(*call.link),
      summary_(summary),
      outgoing_(std::move(link_.outgoing)),
      incoming_(std::move(link_.incoming)) {
    clear();
}

Packets::~Packets() {
    link_.outgoing = std::move(outgoing_), link_.incoming = std::move(incoming_);
}

// A wait that raises leaves the ranks out of step, and so closes the communicator.
template <class Again>
void Packets::await(PacketCalls::Outcome outcome, int dest, int source, Again again) {
    if (outcome == PacketCalls::done) return;
    try {
        Pending pending{{}, call_.link, &call_.entry, dest, source, collective_tag, 0};
        pending.number = -1;
        for (Watch watch(link_, call_.entry, summary_.number); outcome == PacketCalls::waiting;) {
            watch.look(pending);
            outcome = again();
        }
        if (outcome == PacketCalls::closed)
            Ref(PyObject_CallMethod(link_.owner, "refuse", "O", call_.entry.name));
        if (outcome == PacketCalls::raised) throw Raised{};
    } catch (const Raised&) {
        static PyObject* break_off = PyUnicode_InternFromString("break_off");
        tell_of_error(link_.owner, break_off);
        throw;
    }
}

void Packets::send(int peer) {
    const PacketCalls& calls = *library.packets;
    const auto flush = [&] { return calls.flush(link_.context, peer); };
    std::memcpy(outgoing_.data(), &summary_, sizeof summary_);
    const auto outcome = calls.send(link_.context, peer, outgoing_.data(), outgoing_.size());
    await(outcome == PacketCalls::waiting ? flush() : outcome, peer, nobody, flush);
}

Bytes Packets::take(int peer) {
    const auto look = [&] { return library.packets->take(link_.context, peer, incoming_); };
    await(look(), nobody, peer, look);
    Summary theirs;
    std::memcpy(&theirs, incoming_.data(), sizeof theirs);
    const char* term = theirs.number != summary_.number || theirs.kind != summary_.kind ? "call"
                       : types_differ(theirs.element, summary_.element)                 ? "datatype"
                       : theirs.bytes != summary_.bytes                                 ? "count"
                       : types_differ(theirs.op + 1, summary_.op + 1)                   ? "op"
                                                                                        : nullptr;
    if (term)
        Ref(PyObject_CallMethod(link_.owner, "refuse_packet", "iLs", peer,
                                (long long)std::min(theirs.number, summary_.number), term));
    if (!summary_.element) summary_.element = theirs.element;
    return {incoming_.data() + sizeof theirs, incoming_.size() - sizeof theirs};
}

// All ranks of a correct program decide alike.
bool Collective::is_repeat() {
    if (!link_.runs_ahead || summary_.number - link_.last_agreed > most_ahead ||
        !link_.agreed.count(summary_.kind))
        return false;
    link_.note_unagreed(summary_);
    library.note_call(entry_.name, link_.id, nobody, nobody, 0);
    return true;
}

// False if the ranks' calls are legal but unlike, so that the rest is left to MPI.
bool Collective::agree_unless_repeat() {
    if (is_repeat()) return true;
    constexpr std::uint64_t by_packets = 1;
    Operands given;
    if (!entry_.pickles && varies()) {
        const Sums sum = sums(false);
        given.balance = sum[of_bytes] + sum[of_elements];
    }
    const Ref outcome = submit(check, link_.caller, mix(signature(), by_packets), given);
    timing_.meet();
    if (outcome == library.in_mpi) return false;
    if (link_.agreed.size() >= most_kinds) link_.agreed.clear();
    link_.agreed.insert(summary_.kind);
    return true;
}

// It depends only on what the ranks of a correct program have in common.
bool Collective::is_short_and_rooted(Block& block) const {
    if (root_ < 0 || entry_.kind != Kind::collective || varies()) return false;
    const Buffer& own = sends_ ? send_ : receive_;
    block = own.block(0);
    if (sends_ && receives_) {
        const Block other = receive_.block(0);
        if (other.bytes != block.bytes || types_differ(other.element, block.element)) return false;
        if (!block.element) block.element = other.element;
    }
    if (block.bytes > short_block) return false;
    switch (entry_.pattern) {
        case Pattern::broadcast: return true;
        // Raw bytes are `unsigned char` to some ranks, and have no type for others.
        case Pattern::reduce:
            return op_ >= 0 && own.type.ops >> op_ & 1 && own.type.size > 1 &&
                   (!receives_ || receive_.type.element == own.type.element);
        default: return block.bytes * link_.size <= short_whole;
    }
}

Ref Collective::run_short_and_rooted(Block block) {
    if (receives_ && !receive_.writable) throw Unreadable{};
    const Packed x(send_, sends_, true), out(receive_, receives_, in_place_);
    const Index bytes = block.bytes;
    begin(block, mix(mix(0, bytes), op_ + 1));
    if (!agree_unless_repeat()) return call_.original();

    const Tree tree(link_, root_);
    Packets packets(call_, summary_);
    // The blocks of a whole buffer are in the order of the ranks, and those of the tree start at
    // the root's.
    const Index before = root_ * bytes, after = link_.size * bytes - before;
    switch (entry_.pattern) {
        case Pattern::broadcast: {
            const char* data = at_root() ? x.data : packets.take(tree.parent()).data;
            packets.append(data, bytes);
            tree.for_each_child([&](int child, Index, Index) { packets.send(child); });
            if (!at_root()) copy(out.data, data, bytes);
            break;
        }
        case Pattern::scatter: {
            const char* data = at_root() ? x.data + before : packets.take(tree.parent()).data;
            tree.for_each_child([&](int child, Index first, Index count) {
                packets.clear();
                const Index start = first * bytes, end = start + count * bytes;
                const Index cut = at_root() ? std::clamp(after, start, end) : end;
                if (cut > start) packets.append(data + start, cut - start);
                if (end > cut) packets.append(x.data + (cut - after), end - cut);
                packets.send(child);
            });
            if (receives_) copy(out.data, data, bytes);
            break;
        }
        case Pattern::gather:
            packets.append(sends_ ? x.data : out.data + before, bytes);
            tree.for_each_child([&](int child, Index, Index count) {
                packets.append(packets.take(child).data, count * bytes);
            });
            if (!at_root()) packets.send(tree.parent());
            else copy(out.data + before, packets.body(), after);
            if (at_root()) copy(out.data, packets.body() + after, before);
            break;
        default:
            PyObject* reducer = reducer_for(op_, (sends_ ? send_ : receive_).type.dtype);
            packets.append(sends_ ? x.data : out.data, bytes);
            tree.for_each_child([&](int child, Index, Index) {
                library.packets->reduce(reducer, packets.body(), packets.take(child).data, bytes);
            });
            at_root() ? copy(out.data, packets.body(), bytes) : packets.send(tree.parent());
    }
    out.write_back();
    return borrow(Py_None);
}

// MPI moves the data afterwards, so the packets have only their summaries.
void Collective::check_with_neighbors() {
    begin(entry_.pickles || link_.destinations.empty() ? Block{} : send_.block(0));
    if (!agree_unless_repeat() || link_.last_agreed == summary_.number) return;
    Packets packets(call_, summary_);
    for (const bool outgoing : {true, false}) {
        std::map<Index, Block> totals;  // Neighbours may be joined by several edges.
        const std::vector<Index>& peers = outgoing ? link_.destinations : link_.sources;
        for (std::size_t i = 0; i < peers.size(); ++i) {
            const Block block = entry_.pickles ? Block{} : (outgoing ? send_ : receive_).block(i);
            const auto [total, is_first] = totals.emplace(peers[i], block);
            if (is_first) continue;
            total->second.bytes += block.bytes;
            if (total->second.element != block.element) total->second.element = 0;
        }
        totals.erase(library.proc_null);
        for (const auto& [peer, total] : totals) {
            summary_.bytes = total.bytes, summary_.element = total.element;
            outgoing ? packets.send(peer) : void(packets.take(peer));
        }
    }
}

}  // namespace mpicoll::mpi4py

// Point-to-point messages on a node. All kinds of letter share one ring, and so keep their order.
//
// An array too long for a letter is *offered*. If the receiver comes for it soon, on the lane,
// neither rank is in a collective, and it flows through the rings that those use. Otherwise the
// offer lapses, and the sender starts over on the general path.
#include <cstring>

#include "engine/python/stand_ins.h"
#include "engine/spin.h"

namespace mpicoll {
namespace {

enum class Content : std::int8_t {
    array,   // A plain array or a scalar from the lane.
    offer,   // The description of one, with a ticket in place of its data.
    opaque,  // Bytes that only Python's mailbox understands.
};

// A letter's first cache line, in which its data starts if it has few axes.
struct Header {
    static constexpr int most_axes = 6;

    std::int64_t tag;
    std::uint32_t bytes;
    std::int8_t type_num, ndim;
    Content content;
    Kind kind;
    npy_intp shape[most_axes];

    std::size_t length() const { return offsetof(Header, shape) + ndim * sizeof(npy_intp); }
};
static_assert(sizeof(Header) == line);

// An offer's status is a word in shared memory, which holds its ticket until either rank changes
// it. A receiver that accepts leaves the ticket of its own offer to the sender there, if it has
// one.
using Ticket = std::uint64_t;
constexpr Ticket lapsed = 0, accepted_bit = Ticket{1} << 63;

bool settle(Counter& status, Ticket ticket, Ticket outcome) {
    return status.value.compare_exchange_strong(ticket, outcome);
}

bool post(Writer& ring, const Header& header, const void* data) {
    const std::size_t total = header.length() + header.bytes;
    if (ring.room_in_all(total) < total) return false;
    std::memcpy(ring.cursor(), &header, sizeof header);
    ring.write(header.length(), static_cast<const char*>(data), header.bytes);
    ring.pass(total);
    return true;
}

Header header_of(const Reader& ring) {
    Header header;
    std::memcpy(&header, ring.cursor(), sizeof header);
    return header;
}

void take(Reader& ring, const Header& header, void* into) {
    ring.read(header.length(), static_cast<char*>(into), header.bytes);
    ring.pass(header.length() + header.bytes);
}

// Takes an offer off the ring, and gives its ticket if this rank was the first to settle it.
Ticket answer(Node& node, int source, const Header& header, Ticket outcome) {
    Ticket ticket;
    take(node.mail_from(source), header, &ticket);
    return settle(node.offer_from(source), ticket, outcome) ? ticket : lapsed;
}

PyObject* array_for(const Header& header) {
    return PyArray_SimpleNew(header.ndim, header.shape, header.type_num);
}

// One call: `send`, `receive` or both, in that order, and then `finish`.
class Exchange {
  public:
    Exchange(Lane& lane, int tag) : lane_(lane), node_(lane.node), tag_(tag) {}

    // Each is false unless the lane can serve such arguments.
    bool will_send(PyObject* x, PyObject* dest) {
        return x_.read(x) && x_.ndim <= Header::most_axes && (dest_ = rank_of(dest)) >= 0;
    }
    bool will_receive(PyObject* source, PyObject* out) {
        if (given(out) && !room_.read_output(out_ = out)) return false;
        return (source_ = rank_of(source)) >= 0;
    }

    bool send() {
        Writer& ring = node_.mail_to(dest_);
        Header header{tag_,
                      static_cast<std::uint32_t>(x_.bytes),
                      static_cast<std::int8_t>(x_.dtype->type_num),
                      static_cast<std::int8_t>(x_.ndim),
                      Content::array,
                      x_.kind,
                      {}};
        std::copy_n(x_.shape, x_.ndim, header.shape);
        if (x_.bytes <= longest_letter(ring)) return lane_.sent = post(ring, header, x_.data);
        if (dest_ == node_.rank || (out_ && room_.overlaps(x_))) return false;
        header.content = Content::offer, header.bytes = sizeof offered_;
        node_.offer_to(dest_).value.store(offered_ = ++lane_.tickets, std::memory_order_relaxed);
        return post(ring, header, &offered_);
    }

    // Takes the source's next letter if it comes soon and is just what the caller asks for.
    void receive() {
        Reader& ring = node_.mail_from(source_);
        while (!result_ && lane_.soon([&] { return ring.ready(line) != 0; })) {
            const Header header = header_of(ring);
            if (header.content == Content::opaque || header.tag != tag_) return;
            Owned result = room_for(header);
            if (!result) return;
            if (header.content == Content::array) {
                take(ring, header, room_.data);
            } else {
                const Ticket in_return = source_ == dest_ ? offered_ : lapsed;
                accepted_ = answer(node_, source_, header, accepted_bit | in_return);
                if (!accepted_) continue;
            }
            result_ = std::move(result);
            kind_ = out_ ? Kind::array : header.kind;
        }
    }

    // Moves the long arrays. Gives the call's result, or null if a half is left undone.
    Owned finish() {
        if (offered_ || accepted_) transfer(offered_ ? outcome_of_offer() : lapsed);
        if (result_) result_ = as_kind(std::move(result_), kind_);
        if (dest_ < 0 || lane_.sent) return source_ < 0 ? none() : std::move(result_);
        lane_.received = std::move(result_);
        return nullptr;
    }

  private:
    static std::size_t longest_letter(const Writer& ring) {
        return std::min<std::size_t>(ring.capacity() / 4, 16 << 10);
    }

    int rank_of(PyObject* peer) const {
        return peer && index_of(peer) < node_.size ? index_of(peer) : -1;
    }

    // Never throws, because this rank's own offer may have been accepted by now.
    Owned room_for(const Header& header) {
        if (out_) {
            const bool fits = room_.dtype->type_num == header.type_num &&
                              room_.ndim == header.ndim &&
                              std::equal(room_.shape, room_.shape + room_.ndim, header.shape);
            return Owned(fits ? Py_NewRef(out_) : nullptr);
        }
        Owned array(array_for(header));
        if (array) room_.read(array.get());
        else PyErr_Clear();
        return array;
    }

    Ticket outcome_of_offer() {
        Counter& status = node_.offer_to(dest_);
        if (!lane_.soon([&] { return status.value.load() != offered_; }))
            settle(status, offered_, lapsed);
        return status.value.load();
    }

    void transfer(Ticket outcome) {
        const bool swapping = accepted_ && outcome == (accepted_bit | accepted_) &&
                              source_ == dest_ && x_.bytes == room_.bytes;
        lane_.job.begin(room_.bytes);
        if (outcome) lane_.job.send(node_.to(dest_, swapping), {x_.data, x_.bytes});
        if (accepted_) lane_.job.receive(node_.from(source_, swapping), {room_.data, room_.bytes});
        lane_.run_mail(dest_, source_);
        lane_.sent |= outcome != lapsed;
    }

    Lane& lane_;
    Node& node_;
    const int tag_;
    int dest_ = -1, source_ = -1;
    Input x_;
    Plain room_;
    PyObject* out_ = nullptr;
    Owned result_;
    Kind kind_ = Kind::array;
    Ticket offered_ = lapsed, accepted_ = lapsed;
};

}  // namespace

Owned lane_send(Lane& lane, Arguments arguments) {
    const int tag = index_of(arguments[2]);
    Exchange call(lane, tag);
    if (tag < 0 || !lane.mail_is_clear() || !call.will_send(arguments[0], arguments[1]))
        return nullptr;
    return call.send() ? call.finish() : nullptr;
}

Owned lane_recv(Lane& lane, Arguments arguments) {
    const int tag = index_of(arguments[1]);
    Exchange call(lane, tag);
    if (tag < 0 || !lane.mail_is_clear() || !call.will_receive(arguments[0], arguments[2]))
        return nullptr;
    call.receive();
    return call.finish();
}

Owned lane_sendrecv(Lane& lane, Arguments arguments) {
    const bool sends = arguments[1] != Py_None, receives = arguments[2] != Py_None;
    const int tag = index_of(arguments[3]);
    Exchange call(lane, tag);
    if (!arguments[0] || tag < 0 || !(sends || receives) || !lane.mail_is_clear()) return nullptr;
    if (receives && !call.will_receive(arguments[2], arguments[4])) return nullptr;
    if (sends && !(call.will_send(arguments[0], arguments[1]) && call.send())) return nullptr;
    if (receives) call.receive();
    return call.finish();
}

PyObject* post_bytes(Node& node, PyObject* args) {
    int dest;
    long long tag;
    const char* data;
    Py_ssize_t bytes;
    parse(args, "iLy#", &dest, &tag, &data, &bytes);
    if (dest < 0 || dest >= node.size) raise(PyExc_ValueError, "no such rank on this node");
    const Header header{tag, static_cast<std::uint32_t>(bytes), 0, 0, Content::opaque, {}, {}};
    return PyBool_FromLong(post(node.mail_to(dest), header, data));
}

PyObject* collect_mail(Node& node) {
    Owned letters = owned(PyList_New(0));
    for (int source = 0; source < node.size; ++source) {
        Reader& ring = node.mail_from(source);
        // A fast sender is not let more than a ring ahead.
        for (std::size_t taken = 0; taken < ring.capacity() && ring.ready(line);) {
            const Header header = header_of(ring);
            taken += line + header.bytes;
            if (header.content == Content::offer) {
                answer(node, source, header, lapsed);
                continue;
            }
            const bool bytes = header.content == Content::opaque;
            const Owned content =
                owned(bytes ? PyBytes_FromStringAndSize(nullptr, header.bytes) : array_for(header));
            const Owned letter =
                owned(Py_BuildValue("iLOi", source, static_cast<long long>(header.tag),
                                    content.get(), static_cast<int>(header.kind)));
            if (PyList_Append(letters.get(), letter.get())) throw Raised{};
            take(ring, header,
                 bytes ? PyBytes_AS_STRING(content.get()) : PyArray_BYTES(array_of(content.get())));
        }
    }
    return letters.release();
}

}  // namespace mpicoll

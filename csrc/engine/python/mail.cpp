// Point-to-point messages on a node. All kinds of letter share one ring, and so keep their order.
//
// An array too long for a letter is *offered*. If the receiver comes for it soon, on the lane,
// neither rank is in a collective, and it flows through the rings that those use. Otherwise the
// offer lapses, and the sender starts over on the general path.
#include "engine/python/mail.h"

#include <cstring>

#include "engine/spin.h"

namespace mpicoll {
namespace {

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

// One call: `send`, `receive` or both, in that order, and then `finish`.
class Exchange {
  public:
    Exchange(Lane& lane, Mail& mail) : lane_(lane), node_(lane.node), mail_(mail) {}

    bool send() {
        Writer& ring = node_.mail_to(mail_.dest);
        Header header = mail_.header();
        if (mail_.x.bytes <= longest_letter(ring))
            return lane_.sent = post(ring, header, mail_.x.data);
        if (!mail_.can_offer(lane_)) return false;
        header.content = Content::offer, header.bytes = sizeof offered_;
        offered_ = ++lane_.tickets;
        node_.offer_to(mail_.dest).value.store(offered_, std::memory_order_relaxed);
        return post(ring, header, &offered_);
    }

    // Takes the source's next letter if it comes soon and is just what the caller asks for.
    void receive() {
        Reader& ring = node_.mail_from(mail_.source);
        while (!result_ && lane_.soon([&] { return ring.ready(line) != 0; })) {
            const Header header = header_of(ring);
            Owned result = mail_.room_for(header);
            if (!result) return;
            if (header.content == Content::array) {
                take(ring, header, mail_.room.data);
            } else {
                const Ticket in_return = mail_.source == mail_.dest ? offered_ : lapsed;
                accepted_ = answer(node_, mail_.source, header, accepted_bit | in_return);
                if (!accepted_) continue;
            }
            result_ = std::move(result);
        }
    }

    // Moves the long arrays. Gives the call's result, or null if a half is left undone.
    Owned finish() {
        if (offered_ || accepted_) transfer(offered_ ? outcome_of_offer() : lapsed);
        if (result_) result_ = as_kind(std::move(result_), mail_.kind);
        if (mail_.dest < 0 || lane_.sent) return mail_.source < 0 ? none() : std::move(result_);
        lane_.received = std::move(result_);
        return nullptr;
    }

  private:
    static std::size_t longest_letter(const Writer& ring) {
        return std::min<std::size_t>(ring.capacity() / 4, 16 << 10);
    }

    Ticket outcome_of_offer() {
        Counter& status = node_.offer_to(mail_.dest);
        if (!lane_.soon([&] { return status.value.load() != offered_; }))
            settle(status, offered_, lapsed);
        return status.value.load();
    }

    void transfer(Ticket outcome) {
        const Plain &x = mail_.x, &room = mail_.room;
        const int dest = mail_.dest, source = mail_.source;
        const bool swapping = accepted_ && outcome == (accepted_bit | accepted_) &&
                              source == dest && x.bytes == room.bytes;
        lane_.job.begin(room.bytes);
        if (outcome) lane_.job.send(node_.to(dest, swapping), {x.data, x.bytes});
        if (accepted_) lane_.job.receive(node_.from(source, swapping), {room.data, room.bytes});
        lane_.run_mail(dest, source);
        lane_.sent |= outcome != lapsed;
    }

    Lane& lane_;
    Node& node_;
    Mail& mail_;
    Owned result_;
    Ticket offered_ = lapsed, accepted_ = lapsed;
};

Owned exchange(Lane& lane, Mail& mail) {
    if (mail.tag < 0 || !lane.mail_is_clear()) return nullptr;
    if (lane.network) return exchange_across(lane, mail);
    Exchange call(lane, mail);
    if (mail.dest >= 0 && !call.send()) return nullptr;
    if (mail.source >= 0) call.receive();
    return call.finish();
}

}  // namespace

Owned Mail::room_for(const Header& header) {
    if (header.content == Content::opaque || header.tag != tag) return nullptr;
    if (out) {
        const bool fits = room.dtype->type_num == header.type_num && room.ndim == header.ndim &&
                          std::equal(room.shape, room.shape + room.ndim, header.shape);
        return Owned(fits ? Py_NewRef(out) : nullptr);
    }
    kind = header.kind;
    Owned array(PyArray_SimpleNew(header.ndim, header.shape, header.type_num));
    if (array) room.read(array.get());
    else PyErr_Clear();
    return array;
}

Owned lane_send(Lane& lane, Arguments arguments) {
    Mail mail{index_of(arguments[2])};
    return mail.will_send(lane, arguments[0], arguments[1]) ? exchange(lane, mail) : nullptr;
}

Owned lane_recv(Lane& lane, Arguments arguments) {
    Mail mail{index_of(arguments[1])};
    return mail.will_receive(lane, arguments[0], arguments[2]) ? exchange(lane, mail) : nullptr;
}

Owned lane_sendrecv(Lane& lane, Arguments arguments) {
    const bool sends = arguments[1] != Py_None, receives = arguments[2] != Py_None;
    Mail mail{index_of(arguments[3])};
    if (!arguments[0] || !(sends || receives)) return nullptr;
    if (receives && !mail.will_receive(lane, arguments[2], arguments[4])) return nullptr;
    if (sends && !mail.will_send(lane, arguments[0], arguments[1])) return nullptr;
    return exchange(lane, mail);
}

Owned letter_for_python(const Header& header, Owned data) {
    const Owned shape = owned(PyArray_IntTupleFromIntp(header.ndim, header.shape));
    return owned(Py_BuildValue("LONiO", static_cast<long long>(header.tag), shape.get(),
                               PyArray_DescrFromType(header.type_num),
                               static_cast<int>(header.kind), data.get()));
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
            Owned content = owned(PyBytes_FromStringAndSize(nullptr, header.bytes));
            char* data = PyBytes_AS_STRING(content.get());
            if (header.content == Content::array)
                content = letter_for_python(header, std::move(content));
            const Owned letter = owned(
                Py_BuildValue("iLO", source, static_cast<long long>(header.tag), content.get()));
            if (PyList_Append(letters.get(), letter.get())) throw Raised{};
            take(ring, header, data);
        }
    }
    return letters.release();
}

}  // namespace mpicoll

// Point-to-point messages where there are other nodes.
//
// Letters go as MPI messages with the tag of Python's envelopes, and so keep their order among
// those. They start with a zero byte, which no envelope does. A longer array follows its letter in
// one message, whose tag is the letter's ticket. Either path can receive what the other has sent.
#include <cstring>

#include "engine/python/across.h"
#include "engine/python/mail.h"

namespace mpicoll {
namespace {

constexpr std::size_t longest_enclosed = 3 << 10;  // Which every MPI sends eagerly.

struct Letter {
    explicit Letter(const char* bytes) {
        std::memcpy(&header, bytes + 1, offsetof(Header, shape));
        std::memcpy(&header, bytes + 1, header.length());
        data = bytes + 1 + header.length();
    }
    int ticket() const {
        int value;
        std::memcpy(&value, data, sizeof value);
        return value;
    }

    Header header{};
    const char* data;
};

bool post(Lane& lane, const Mail& mail) {
    Network& network = *lane.network;
    Header header = mail.header();
    const char* data = mail.x.data;
    const bool offered = mail.x.bytes > longest_enclosed;
    if (offered && (mail.x.bytes > network.mpi.longest || !mail.can_offer(lane))) return false;
    const int ticket = offered ? network.mpi.spare_tag(++lane.tickets) : 0;
    if (offered) {
        header.content = Content::offer, header.bytes = sizeof ticket;
        data = reinterpret_cast<const char*>(&ticket);
    }
    const auto* fields = reinterpret_cast<const char*>(&header);
    lane.packed.assign(1, 0);
    lane.packed.insert(lane.packed.end(), fields, fields + header.length());
    lane.packed.insert(lane.packed.end(), data, data + header.bytes);

    lane.opened = lane.sent = true;
    network.send(mail.dest, lane.packed.data(), lane.packed.size(), network.mpi.envelope_tag);
    if (offered) network.send(mail.dest, mail.x.data, mail.x.bytes, ticket);
    network.post();
    return true;
}

// Takes the source's next letter if it comes soon. One that does not suit is left for Python.
Owned collect(Lane& lane, Mail& mail) {
    Network& network = *lane.network;
    if (!lane.soon([&] { return network.probe(mail.source, network.mpi.envelope_tag); }))
        return nullptr;
    lane.opened = true;
    const std::vector<char>& bytes = network.take();
    if (!bytes[0]) {
        const Letter letter(bytes.data());
        if (Owned result = mail.room_for(letter.header)) {
            const Plain& room = mail.room;
            if (letter.header.content == Content::array)
                std::copy_n(letter.data, room.bytes, room.data);
            else network.receive(mail.source, room.data, room.bytes, letter.ticket());
            return result;
        }
    }
    const auto length = static_cast<Py_ssize_t>(bytes.size());
    const Owned stray = owned(Py_BuildValue("iy#", mail.source, bytes.data(), length));
    if (PyList_Append(lane.strays.get(), stray.get())) throw Raised{};
    return nullptr;
}

}  // namespace

// If the receiving half is left undone, the sending half may still be on its way.
Owned exchange_across(Lane& lane, Mail& mail) {
    Owned result;
    const Loan lent(mail.x.array, nullptr);
    if (mail.dest >= 0 && !post(lane, mail)) return nullptr;
    if (mail.source >= 0 && !(result = collect(lane, mail))) return nullptr;
    const Loan borrowed(nullptr, result.get());
    lane.network->flush();
    return result ? as_kind(Owned(Py_NewRef(result.get())), mail.kind) : none();
}

PyObject* read_letter(PyObject*, PyObject* bytes) {
    const char* start = PyBytes_AsString(bytes);
    if (!start) throw Raised{};
    const Letter letter(start);
    Owned data = owned(letter.header.content == Content::offer
                           ? PyLong_FromLong(letter.ticket())
                           : PyBytes_FromStringAndSize(letter.data, letter.header.bytes));
    return letter_for_python(letter.header, std::move(data)).release();
}

}  // namespace mpicoll

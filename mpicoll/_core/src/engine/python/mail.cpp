// Point-to-point messages on a node. A letter is either a plain array that the lane has sent, or
// bytes that only Python's mailbox understands. Both kinds share a ring, and so keep their order.
#include <cstring>

#include "engine/python/lane.h"
#include "engine/spin.h"

namespace mpicoll {
namespace {

constexpr int opaque = -1;

// A letter's first cache line, in which its data starts if it has few axes.
struct Header {
    std::int64_t tag;
    std::uint32_t bytes;
    std::int16_t type_num, ndim;
    npy_intp shape[6];

    std::size_t length() const { return offsetof(Header, shape) + ndim * sizeof(npy_intp); }
};
static_assert(sizeof(Header) == line);

bool post(Writer& ring, const Header& header, const char* data) {
    const std::size_t total = header.length() + header.bytes;
    if (ring.room_in_all(total) < total) return false;
    std::memcpy(ring.cursor(), &header, sizeof header);
    ring.write(header.length(), data, header.bytes);
    ring.pass(total);
    return true;
}

Header header_of(const Reader& ring) {
    Header header;
    std::memcpy(&header, ring.cursor(), sizeof header);
    return header;
}

void take(Reader& ring, const Header& header, char* into) {
    ring.read(header.length(), into, header.bytes);
    ring.pass(header.length() + header.bytes);
}

Owned array_for(const Header& header) {
    return owned(PyArray_SimpleNew(header.ndim, header.shape, header.type_num));
}

bool send(Lane& lane, PyObject* x_object, PyObject* dest_object, PyObject* tag) {
    Plain x;
    const int dest = dest_object ? index_of(dest_object) : -1;
    if (dest < 0 || dest >= lane.size || index_of(tag) < 0 || !x_object || !x.read(x_object))
        return false;
    Writer& ring = lane.node.mail_to(dest);
    Header header{index_of(tag),
                  static_cast<std::uint32_t>(x.bytes),
                  static_cast<std::int16_t>(x.dtype->type_num),
                  static_cast<std::int16_t>(x.ndim),
                  {}};
    if (x.bytes > ring.capacity() / 2 || x.ndim > static_cast<int>(std::size(header.shape)))
        return false;
    std::copy_n(x.shape, x.ndim, header.shape);
    return post(ring, header, x.data);
}

int source_of(const Lane& lane, PyObject* source) {
    return source && index_of(source) < lane.size ? index_of(source) : -1;
}

// Takes the source's next letter if it comes soon and is just what the caller asks for.
Owned receive(Lane& lane, int source, PyObject* tag, PyObject* out) {
    Plain room;
    if (given(out) && !room.read_output(out)) return nullptr;
    Reader& ring = lane.node.mail_from(source);
    if (!lane.soon([&] { return ring.ready(line) != 0; })) return nullptr;
    const Header header = header_of(ring);
    if (header.type_num == opaque || header.tag != index_of(tag)) return nullptr;
    if (given(out) && (room.dtype->type_num != header.type_num || room.ndim != header.ndim ||
                       !std::equal(room.shape, room.shape + room.ndim, header.shape)))
        return nullptr;
    Owned result = given(out) ? Owned(Py_NewRef(out)) : array_for(header);
    take(ring, header, PyArray_BYTES(array_of(result.get())));
    return result;
}

}  // namespace

Owned lane_send(Lane& lane, Arguments arguments) {
    return lane.mail_is_clear() && send(lane, arguments[0], arguments[1], arguments[2]) ? none()
                                                                                        : nullptr;
}

Owned lane_recv(Lane& lane, Arguments arguments) {
    const int source = source_of(lane, arguments[0]);
    if (source < 0 || !lane.mail_is_clear()) return nullptr;
    return receive(lane, source, arguments[1], arguments[2]);
}

Owned lane_sendrecv(Lane& lane, Arguments arguments) {
    const bool sends = arguments[1] != Py_None, receives = arguments[2] != Py_None;
    const int source = source_of(lane, arguments[2]);
    if (!arguments[0] || (receives && source < 0) || !lane.mail_is_clear()) return nullptr;
    if (sends && !send(lane, arguments[0], arguments[1], arguments[3])) return nullptr;
    lane.sent = sends;
    if (receives) return receive(lane, source, arguments[3], arguments[4]);
    return sends ? none() : nullptr;
}

PyObject* post_bytes(Node& node, PyObject* args) {
    int dest;
    long long tag;
    const char* data;
    Py_ssize_t bytes;
    parse(args, "iLy#", &dest, &tag, &data, &bytes);
    if (dest < 0 || dest >= node.size) raise(PyExc_ValueError, "no such rank on this node");
    const Header header{tag, static_cast<std::uint32_t>(bytes), opaque, 0, {}};
    return PyBool_FromLong(post(node.mail_to(dest), header, data));
}

PyObject* collect_mail(Node& node) {
    Owned letters = owned(PyList_New(0));
    for (int source = 0; source < node.size; ++source) {
        Reader& ring = node.mail_from(source);
        // A fast sender is not let more than a ring ahead.
        for (std::size_t taken = 0; taken < ring.capacity() && ring.ready(line);) {
            const Header header = header_of(ring);
            const bool bytes = header.type_num == opaque;
            const Owned content =
                bytes ? owned(PyBytes_FromStringAndSize(nullptr, header.bytes)) : array_for(header);
            const Owned letter = owned(
                Py_BuildValue("iLO", source, static_cast<long long>(header.tag), content.get()));
            if (PyList_Append(letters.get(), letter.get())) throw Raised{};
            take(ring, header,
                 bytes ? PyBytes_AS_STRING(content.get()) : PyArray_BYTES(array_of(content.get())));
            taken += line + header.bytes;
        }
    }
    return letters.release();
}

}  // namespace mpicoll

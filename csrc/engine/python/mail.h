// What point-to-point calls have in common, on one node and across nodes.
#pragma once

#include "engine/python/stand_ins.h"

namespace mpicoll {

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

// The arguments of a send, a receive or both.
struct Mail {
    // Each is false unless the lane can serve such arguments.
    bool will_send(const Lane& lane, PyObject* x_object, PyObject* dest_object) {
        return x.read(x_object) && x.ndim <= Header::most_axes &&
               (dest = rank_of(lane, dest_object)) >= 0;
    }
    bool will_receive(const Lane& lane, PyObject* source_object, PyObject* out_object) {
        if (given(out_object) && !room.read_output(out = out_object)) return false;
        return (source = rank_of(lane, source_object)) >= 0;
    }

    Header header() const {
        Header made{tag,
                    static_cast<std::uint32_t>(x.bytes),
                    static_cast<std::int8_t>(x.dtype->type_num),
                    static_cast<std::int8_t>(x.ndim),
                    Content::array,
                    x.kind,
                    {}};
        std::copy_n(x.shape, x.ndim, made.shape);
        return made;
    }
    // Whether `x` can be read from where it is for as long as the call lasts.
    bool can_offer(const Lane& lane) const {
        return dest != lane.world_rank && !(out && room.overlaps(x));
    }
    // The array for a letter, which `room` then describes, or null if the letter is not just what
    // the caller asks for. It never throws, because this rank's own offer may be on its way.
    Owned room_for(const Header& header);

    static int rank_of(const Lane& lane, PyObject* peer) {
        return peer && index_of(peer) < lane.world ? index_of(peer) : -1;
    }

    int tag;
    int dest = -1, source = -1;
    Input x{};
    Plain room{};
    PyObject* out = nullptr;
    Kind kind = Kind::array;  // Of the result.
};

// Gives the call's result, or null if it leaves a half undone.
Owned exchange_across(Lane& lane, Mail& mail);
// A letter from the lane as Python's mailbox takes it. `data` is bytes, or the ticket of an offer.
Owned letter_for_python(const Header& header, Owned data);

}  // namespace mpicoll

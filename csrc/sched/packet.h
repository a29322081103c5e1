// What one rank sends another. Messages and the transfers of collectives are the same packets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu.h"

namespace mpicoll {

using Tag = std::int64_t;

// A program's tags are not negative, and a wildcard matches only those.
namespace tags {

inline constexpr Tag any = -1;
// The messages of a callback, which all ranks make in step.
inline constexpr Tag nested = -2;

// The packets of a collective carry the sequence number of its agreement.
inline constexpr int channels = 4, agreement_channel = channels - 1;
constexpr Tag collective(std::uint64_t number, int channel) {
    return -3 - static_cast<Tag>(number * channels + channel);
}
constexpr bool is_before(Tag tag, std::uint64_t number) {
    return tag <= collective(0, 0) && tag > collective(number, 0);
}

// The messages of a plan of neighbours carry the number of the collective that made it.
inline constexpr Tag first_of_plans = INT64_MIN / 2;
// Greetings share one tag, because they are all made in the order of a communicator's collectives.
inline constexpr Tag greeting = first_of_plans - 1;

// The steps of one rendezvous carry its sender's number for it.
enum Step { clear_to_send, cleared, acknowledgement };
constexpr Tag rendezvous(std::uint64_t number, Step step) {
    return INT64_MIN + static_cast<Tag>(number * 4 + step);
}

}  // namespace tags

inline constexpr int any_source = -1;

// The cell of a notebook that a call was made in, or 0, and the latest that failed on its rank.
struct Stamp {
    std::uint64_t running, failed;
};

// It is followed by the description of a message, and then by what its protocol says.
struct Envelope {
    enum Protocol : std::uint32_t {
        eager,     // The data.
        shm,       // A ShmOffer.
        mpi,       // A rendezvous number and an MpiOffer.
        deferred,  // A rendezvous number. The sender offers once it is cleared to send.
        spilled,   // Not a packet, but the block and the length of one too long for a queue.
    };

    static Envelope of_data(std::uint64_t group, Tag tag, std::uint64_t bytes, int source) {
        return {group, tag, bytes, source, 0, eager, false, false};
    }

    std::size_t described() const { return std::size_t{16} * described_units; }
    const char* description() const { return reinterpret_cast<const char*>(this + 1); }
    const char* body() const { return description() + described(); }
    const Stamp& stamp() const { return reinterpret_cast<const Stamp*>(body())[-1]; }

    std::uint64_t group;
    Tag tag;
    std::uint64_t bytes;
    std::int32_t source;
    std::uint32_t described_units : 27;  // Of 16 bytes.
    Protocol protocol : 3;
    std::uint32_t object : 1;   // It is a pickle.
    std::uint32_t stamped : 1;  // Its description ends with a stamp.
};
static_assert(sizeof(Envelope) == 32);

}  // namespace mpicoll

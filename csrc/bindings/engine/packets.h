// Bare packets between the ranks of a communicator, for a caller that checks them itself.
#pragma once

#include <Python.h>

#include <cstddef>
#include <vector>

namespace mpicoll {

// Other extensions find them in the capsule `engine.packet_calls`. All need the GIL, and `context`
// is an `engine.Context`. Packets from one peer are taken in the order in which they were sent.
struct PacketCalls {
    enum Outcome {
        done,
        waiting,  // It has waited for a few milliseconds, in vain.
        closed,
        raised,  // Python has the error.
    };

    // It copies the data, and is `waiting` at once if that could not leave this process.
    Outcome (*send)(PyObject* context, int peer, const char* data, std::size_t bytes);
    // Waits until all that was sent to the peer has left.
    Outcome (*flush)(PyObject* context, int peer);
    Outcome (*take)(PyObject* context, int peer, std::vector<char>& packet);
    // Applies an `engine.Reducer`.
    void (*reduce)(PyObject* reducer, char* total, const char* more, std::size_t bytes);
};

}  // namespace mpicoll

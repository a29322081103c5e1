// The process's latest calls, which reports show.
#pragma once

#include <Python.h>

#include <cstdint>

namespace mpicoll {

// Notes a call from the calling thread's line. `name` must last for ever. Peers are -1 for any
// rank and -2 for none. Other extensions find it in the capsule `engine.note_call`.
using NoteCall = void(PyObject* name, std::uint64_t group, int dest, int source, std::int64_t tag);
NoteCall note_call;

}  // namespace mpicoll

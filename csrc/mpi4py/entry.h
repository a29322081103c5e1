// An entry takes the place of one of mpi4py's methods. On a communicator that is not wrapped, it
// only calls that method.
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_set>
#include <vector>

#include "mpi4py/buffers.h"
// After Python's header has been configured.
#include "bindings/engine/history.h"
#include "bindings/engine/packets.h"
#include "transport/mpi/library.h"

namespace mpicoll::mpi4py {

// What Python has told of MPI, of mpi4py and of its own part.
struct Library {
    // The handle of a communicator, a request or an op.
    MpiHandle handle(PyObject* object) const {
        const char* field = reinterpret_cast<char*>(object) + handle_offset;
        if (handle_bytes == sizeof(int)) return *reinterpret_cast<const unsigned*>(field);
        return *reinterpret_cast<const MpiHandle*>(field);
    }

    int (*iprobe)(int, int, MpiHandle, int*, void*);
    int (*recv)(void*, int, MpiHandle, int, int, MpiHandle, void*);
    int (*request_get_status)(MpiHandle, int*, void*);
    // In mpi4py's objects, as its header MPI.h lays them out. A request keeps its buffers alive.
    Py_ssize_t handle_bytes, handle_offset, buffers_offset;
    int any_source, any_tag, proc_null;
    PyTypeObject *datatype, *comm;
    PyObject *null_request, *in_place, *exception;
    PyObject* ops;       // The predefined ones, in the order of `Type::ops`.
    PyObject* op_names;  // As the engine calls them.
    PyObject* in_mpi;    // What the engine's calls give if the rest is left to MPI.
    PyObject *describe_type, *compare_types, *examine, *repack, *reducer;
    PyObject *dumps, *loads, *buffer;  // Of `MPI.pickle`, and `MPI.buffer`.
    NoteCall* note_call;
    PacketCalls* packets;
};
extern Library library;

inline constexpr int anyone = -1, nobody = -2;  // As a peer. The first also as a tag.

inline constexpr int collective_tag = -3;  // Of a wait for a collective's packet.

// What a rank tells of one collective.
struct alignas(16) Summary {
    std::int64_t number;
    std::uint64_t kind;  // A digest of the call and root, and of a short call's op and length.
    std::uint64_t element;
    Index bytes;
    int op;  // Among the predefined ones, or -1.
};

struct Entry;

// A wrapped communicator.
struct Link {
    std::uint64_t& latest_send(int dest, int tag) { return sends[mix(dest, tag) % 61]; }
    // log.cpp. The first is for each collective, and one of the others follows.
    void note(const Summary& summary, const Entry& entry, int root, PyFrameObject* frame);
    void note_unagreed(const Summary& summary);
    void note_agreement();

    MpiHandle handle = 0;
    Ref owner;    // Its Python side, a `Wrapped`.
    Ref caller;   // Null until it has a state on the engine.
    Ref starter;  // Null too if non-blocking collectives cannot be checked.
    Ref quiet, context;
    Ref words;  // `Operands.words` of mpicoll/_mpi4py/plans.py, for the call that is being made.
    std::uint64_t id = 0;    // Of its state on the engine, which may have served others before.
    std::uint64_t name = 0;  // Its own, the same on all its ranks.
    int rank = 0, size = 0;
    bool traced = false, oversubscribed = false;
    // Between nodes, the engine takes only blocks that travel with its agreement: one that is
    // reduced or spread, one that all ranks collect, and one for a single peer. Else they are -1.
    Index most_spread = -1, most_collected = -1, most_single = -1;
    std::vector<Index> sources, destinations;      // Its neighbours.
    std::int64_t issued = 0;                       // Agreements on the engine.
    std::vector<std::pair<PyObject*, Ref>> locks;  // By the name of a collective of objects.
    std::uint64_t sends[61] = {};
    // By pattern, for how many more calls the ranks first ask whether the engine suits them all.
    std::uint8_t in_steps[16] = {};

    std::int64_t number = 0, last_agreed = 0;  // Of the program's collectives.
    std::size_t record = 0;                    // The latest one's place in the log.
    bool runs_ahead = false;                   // Repeats need no agreement: see packets.h.
    std::unordered_set<std::uint64_t> agreed;  // The kinds of call that have had one.
    std::uint64_t unagreed = 0;                // A digest of the calls since the latest.
    std::vector<char> outgoing, incoming;
};
using LinkRef = std::shared_ptr<Link>;

// Those before `python` are collectives, and those from `receive` on are in messages.cpp.
enum class Kind {
    collective,
    started_collective,
    checked,  // It is agreed on, and then always left to MPI.
    objects,
    object_reduction,
    object_scan,
    object_exscan,
    python,
    receive,
    send,
    exchange,
    started_receive,
    started_send,
    noted,
    wait_all,
    wait_any,
    test,
    outer,  // Its handler sees every call, and passes it on to another entry.
};

// Who has a block for whom.
enum class Pattern {
    none,
    broadcast,
    gather,
    scatter,
    allgather,
    alltoall,
    reduce,
    reduce_scatter_block,
    reduce_scatter,
    neighbor_allgather,
    neighbor_alltoall,
};

enum Role { sent, received, root, op, counts, dest, send_tag, source, receive_tag, status, roles };
inline constexpr int most_parameters = 8;

// mpicoll/_mpi4py/methods.py makes them, and they are never freed.
struct Entry {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *dict, *weak_references, *original, *name;
    PyObject *names, *defaults;  // Tuples, of its parameters and of the last ones' defaults.
    PyObject* helpers[3];        // By kind: the engine's methods, mpi4py's, or a handler.
    Kind kind;
    Pattern pattern;
    Buffer::Form form;
    unsigned long long function;  // MPI's own, if the entry may call that directly, or 0.
    int pickles;
    int index;          // The same in all processes.
    int places[roles];  // Among the parameters, or -1.
};

struct Invocation {
    Ref original() const {
        return Ref(PyObject_Vectorcall(entry.original, given, count, keywords));
    }
    // Throws `Unreadable` if Python would refuse the call.
    void bind();
    bool has(Role role) const { return entry.places[role] >= 0; }
    PyObject* operator[](Role role) const {
        return has(role) ? bound[entry.places[role]] : Py_None;
    }
    PyObject* self() const { return given[0]; }

    Entry& entry;
    PyObject* const* given;
    Py_ssize_t count;
    PyObject* keywords;
    LinkRef link{};
    PyObject* bound[most_parameters]{};
};

// The times of a call, if its communicator is traced.
class Timing {
  public:
    explicit Timing(const Link& link) : link_(link), entered_(now()), met_(entered_) {}
    // `late` is the peer that was waited for, if that is known.
    void meet(int late = nobody) { met_ = now(), late_ = late; }
    void record(const Entry& entry, std::int64_t number, Index bytes) const {
        if (link_.traced)
            Ref(PyObject_CallMethod(link_.owner, "record", "OLnddi", entry.name, (long long)number,
                                    bytes, entered_, met_, late_));
    }

  private:
    double now() const {
        if (!link_.traced) return 0;
        return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
    }

    const Link& link_;
    double entered_, met_;
    int late_ = nobody;
};

// A request that a wrapped communicator has made.
struct Pending {
    bool collective() const { return entry->kind <= Kind::python; }

    Ref request;
    LinkRef link;
    const Entry* entry;
    int dest = nobody, source = nobody, tag = 0;
    Index bytes = -1;          // That a receive has room for, if that is known.
    std::uint64_t number = 0;  // Of a collective, or among the process's sends.
    Ref agreement{};           // The engine's handle, until its outcome has been seen.
    Ref arguments{};
};

// Python's part of a wait, a `RequestWatcher`, from when that has taken some milliseconds.
class Watch {
  public:
    // `repeat` is the number of a collective that waits for packets.
    Watch(const Link& link, const Entry& entry, std::int64_t repeat = 0)
        : link_(link), entry_(entry), repeat_(repeat) {}
    ~Watch();
    void look(PyObject* awaited, bool either);
    void look(const Pending& awaited);

  private:
    const Link& link_;
    const Entry& entry_;
    const std::int64_t repeat_;
    Ref watcher_;
};

extern PyTypeObject* entry_type;

// links.cpp. Null if the object's calls pass through. With `adopts`, an unknown handle may be
// wrapped.
const LinkRef* find_link(PyObject* comm, bool adopts = true);
extern PyMethodDef link_functions[];

// log.cpp
Ref list_collectives(std::uint64_t name, std::size_t most);
Ref list_used();

// collective.cpp and started.cpp
Ref run_collective(Invocation& call);
Ref describe_collective(Invocation& call);
// Raises if the ranks did not agree. Unless `wait`, it is false while that is still open.
bool verify(Pending& pending, bool wait);

// messages.cpp
Ref run_message(Invocation& call);
Ref run_wait(Invocation& call);
void remember(Pending pending);
void verify_forgotten();
Ref unfinished_sends();
void forget_all();

}  // namespace mpicoll::mpi4py

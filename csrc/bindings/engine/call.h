// One call, from the method that takes its arguments to its result.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "bindings/engine/plan.h"
#include "bindings/engine/trace.h"
#include "bindings/engine/workers.h"
#include "sched/engine.h"

namespace mpicoll {

// A rank's engine, and what its calls need of Python.
struct Runtime {
    Runtime(bool threaded, nb::object adapt, nb::object name_op, nb::object decode);

    // Holds the engine's lock. Its holder may need the GIL, which is given up rather than wait.
    class Lock {
      public:
        explicit Lock(Runtime& runtime) : engine_(runtime.engine) {
            if (!engine_.try_lock()) contend();
        }
        ~Lock() { engine_.unlock(); }

      private:
        void contend();
        Engine& engine_;
    };

    // Whether the calling thread may call MPI.
    bool with_mpi() const { return engine.threaded || !in_worker(); }
    // Concludes the started calls that have finished.
    void collect() {
        if (engine.any_finished.load(std::memory_order_relaxed)) collect_finished();
    }
    // Waits without the GIL until `ready()` or for `limit` seconds, and now and then runs signal
    // handlers and `look`, unless `request` is bound to go on. With `priority`, the thread has that
    // again when it wants the GIL back.
    bool wait(const std::function<bool()>& ready, Endpoint* home, double limit, bool priority,
              const std::function<void()>& look, const Request* request = nullptr);
    const Form& form_of(const Description& description, nb::object& held);

    Engine engine;
    nb::object adapt;    // Turns any other argument into what `Arguments` can read.
    nb::object name_op;  // Gives what stands for a function in a key.
    // The cell of a notebook that is running, if any, and its thread.
    Stamp cell{};
    unsigned long cell_thread = 0;

  private:
    void collect_finished();

    nb::object decode_;
    std::vector<Request*> spare_list_;
    std::unordered_map<std::uint64_t, nb::object> forms_;
};

// What the callers of one communicator share.
struct Context {
    Runtime& runtime;
    Group group;
    PlanCache& plans;
    std::uint64_t site;  // Equal for communicators that can share plans.
    Trace* trace;        // Or null.

    double timeout = 0;
    bool closed = false;
    bool same_line = false;    // Ranks must make each collective from the same line.
    bool busy = false;         // A thread is in a call.
    unsigned long thread = 0;  // The one that made the latest call.
    nb::object while_open{};   // Itself, because the engine knows it.
    // Once there have been device arrays: `Executor.offer` of mpicoll/_backends/gpu/executor.py.
    nb::object offer = nb::none();
    int promised = 0;  // Unfinished calls that it has declared ready.
};

// The base of the classes that have planned methods. `state` has Python's part in their calls.
struct Caller {
    PyObject_HEAD
    PyObject *state, *context_object, *plans_object;
    Context* context;
    PlanCache* plans;  // The context's, unless it has plans of its own.
    Tag tag;           // Of all its messages, unless it is 0.
    bool starts;       // Its calls give handles.
    bool nested;       // They are made by a callback, within the turn of its collective.
    bool quiet;        // They are mpicoll's own: for any thread, not traced, and with no deadline.
};

inline constexpr int most_parameters = 8;

struct Method {
    // How an argument enters the key. mpicoll/_api/planned.py explains them.
    enum Role { array, option, op, sizes, dest, source, tag, timeout, opaque };

    PyObject_HEAD
    vectorcallfunc call;
    PyObject *dict, *function, *name;
    int positional, count;
    unsigned required;  // A bit for each parameter without a default.
    PyObject *names[most_parameters], *defaults[most_parameters];
    Role roles[most_parameters];
    bool collective;    // Or of neighbours: its peers must hear of a refusal.
    bool exact_shapes;  // Its plans hold for one shape only.
};

struct Call {
    // From a pool.
    static Call& make(Caller& caller, Method& method);
    void release();

    // arguments.cpp. `read` gives the key, or 0 if none stands for the arguments. `bind` may throw
    // `Misfit`.
    Key read();
    void bind();
    // Runs the plan's hooks that make operands, and those that give `kept`, which a call that has
    // an offer seldom needs.
    void run_hooks(bool making, bool keeping);

    // snapshots.cpp. A started call works on copies of its dicts and lists, and its result has the
    // caller's own again.
    void take_snapshot();
    nb::object with_originals(nb::object made) const;

    // waiting.cpp. `spin` needs the lock, and makes the few passes that are not worth giving up the
    // GIL for. `await` waits for at most this many seconds, and tells whether the call has
    // finished.
    int patience() const { return context().group.endpoint->oversubscribed ? 1 : 64; }
    void spin();
    bool await(double limit);
    // For a blocking call whose wait has raised: the ranks are out of step.
    void break_off(nb::object cause);
    // Lets Python look at a call that is taking long. Unless `timed`, it has no deadline.
    void watch(bool timed);
    void stop_watching() {
        if (watcher) watcher.attr("pause")();
    }
    // Python's part of the call, and the step after it.
    void run_callback();
    void end_callback();
    // Calls a method of the communicator's state with a view of this call.
    nb::object hook(const char* name, nb::handle argument = nb::none());

    // results.cpp. Follows the end of the request, and leaves either `result` or `error`.
    void conclude();
    void note_awaited() {
        if (request.timed && awaited == Clock::time_point()) awaited = Clock::now();
    }
    void hold_arguments();
    void end_promise() {
        if (promised) promised = false, --context().promised;
    }

    Context& context() const { return *caller->context; }
    bool finished() const { return request.state() == Request::State::finished; }

    Request request;
    Caller* caller;
    Method* method;
    PyObject* arguments[most_parameters];  // Borrowed, from the caller or from `held`.
    double timeout;

    std::vector<Array> leaves;  // The arrays of the arguments, Python's numbers included.
    int first_leaf[most_parameters + 1];
    std::vector<nb::object> held;
    // The arrays that are CuPy's own, and a digest of their plan, addresses, shapes and strides. It
    // is 0 unless there are no others.
    std::vector<nb::object> device_arrays;
    Key placement;
    std::vector<std::pair<int, nb::object>> originals;  // Of the arguments that were copied.

    nb::object plan_object;
    const Plan* plan;
    nb::object kept;      // What a hook gave.
    nb::object offered;   // What `Context::offer` gave.
    nb::object supplied;  // A callback's arrays for the result.
    nb::object refusal;   // What is wrong with this rank's own arguments.
    nb::object watcher;
    nb::object result, error;
    bool promised = false;
    bool retries;   // Its callback has asked for the agreement to be made again.
    bool proceeds;  // Or for the plan to go on.

    Place place;
    Clock::time_point next_watch;
    Clock::time_point awaited;  // If it is traced: since when its caller has waited for it.
    PyObject* handle;  // Of a started call. The engine owns a reference until it has finished.
};

// What Python sees of a call, for the length of one hook.
struct CallView {
    Call& get() const {
        if (!call) throw std::runtime_error("the call is over");
        return *call;
    }

    Call* call;
};

// handles.cpp
nb::object start(Call& call);
nb::object handle_of_error(Method& method, nb::object error);
nb::handle name_of_handle(nb::handle handle);

// In a process that was forked from a rank, nothing may touch the engine.
extern bool forked;
// By which csrc/watch sees that the process moves.
extern std::uint64_t calls_completed;

void set_error(const Fault& fault);
nb::object exception_of(nb::python_error& raised);
[[noreturn]] void raise(nb::handle error);

// Runs the body of a function of Python's C API.
template <class Body>
PyObject* guarded(Body body) {
    try {
        return body().release().ptr();
    } catch (nb::python_error& error) {
        error.restore();
    } catch (const Fault& fault) {
        set_error(fault);
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

}  // namespace mpicoll

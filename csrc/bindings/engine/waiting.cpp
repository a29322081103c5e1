// How a Python thread waits for a call, and how Python takes its part in one.
#include <cerrno>
#include <cmath>

#include "bindings/engine/call.h"
#include "bindings/engine/gil.h"
#include "bindings/engine/module.h"

namespace mpicoll {

using namespace std::chrono_literals;

bool forked = false;
std::uint64_t calls_completed = 0;
thread_local Blocked blocked{};

void set_error(const Fault& fault) {
    if (fault.kind == Fault::memory) {
        PyErr_Format(PyExc_MemoryError, "cannot allocate %lld bytes", (long long)fault.detail);
    } else if (fault.kind == Fault::system) {
        errno = static_cast<int>(fault.detail);
        PyErr_SetFromErrno(PyExc_OSError);
    } else {
        PyErr_Format(PyExc_ConnectionError, "MPI failed with error code %d", (int)fault.detail);
    }
}

nb::object exception_of(nb::python_error& raised) {
    nb::object error = nb::borrow(raised.value());
    if (const nb::object frames = raised.traceback(); frames && !frames.is_none())
        PyException_SetTraceback(error.ptr(), frames.ptr());
    return error;
}

void raise(nb::handle error) {
    PyErr_SetObject(error.type().ptr(), error.ptr());
    nb::raise_python_error();
}

Runtime::Runtime(bool threaded, nb::object adapt, nb::object name_op, nb::object decode)
    : engine(threaded, give_to_worker),
      adapt(std::move(adapt)),
      name_op(std::move(name_op)),
      decode_(std::move(decode)) {}

void Runtime::Lock::contend() {
    for (int tries = 200; tries; --tries, relax())
        if (engine_.try_lock()) return;
    const WithoutGil released;
    engine_.lock();
}

bool Runtime::wait(const std::function<bool()>& ready, Endpoint* home, double limit, bool priority,
                   const std::function<void()>& look, const Request* request) {
    constexpr auto slice = 20ms;  // Between looks at signals and deadlines.
    const Clock::time_point began = Clock::now();
    const auto span = std::chrono::duration<double>(std::min(limit, 1e9));
    const Clock::time_point end = began + std::chrono::duration_cast<Clock::duration>(span);
    const bool may_call = with_mpi();
    Engine::Idle idle{{}, priority};
    for (Clock::time_point now = began;;) {
        bool done;
        {
            const WithoutGil released;
            if (priority) drop_priority();
            done = engine.wait(ready, home, std::min(now + slice, end), idle, may_call);
            if (priority && done) take_priority();
        }
        if (done) return true;
        if (!request || !(Lock(*this), request->bound())) {
            if (PyErr_CheckSignals()) nb::raise_python_error();
            if (!in_worker()) look();
        }
        if ((now = Clock::now()) >= end) return false;
    }
}

void Call::spin() {
    Runtime& runtime = context().runtime;
    const bool may_call = runtime.with_mpi();
    int passes = patience();
    for (const std::uint64_t before = request.moves; passes && request.moves <= before + 1;
         --passes) {
        if (request.state() != Request::State::running) return;
        runtime.engine.pass(may_call);
        if (request.state() == Request::State::running) relax();
    }
}

bool Call::await(double limit) {
    const auto ready = [this] {
        return finished() || (!request.started && request.state() == Request::State::calling);
    };
    for (;;) {
        while (!request.started && request.state() == Request::State::calling)
            run_callback(), end_callback();
        if (finished()) return true;
        const Blocking blocking(limit, 1);
        if (!context().runtime.wait(
                ready, context().group.endpoint.get(), limit, false,
                [&] { blocking.look([this] { watch(true); }); },
                request.started ? nullptr : &request))
            return finished();
    }
}

void Call::break_off(nb::object cause) {
    error = std::move(cause);
    try {
        hook("break_off", error);
    } catch (nb::python_error& raised) {
        raised.discard_as_unraisable(method->name);
    }
    const Runtime::Lock held(context().runtime);
    context().runtime.engine.close(context().group);
    if (!finished()) context().runtime.engine.finish(request);  // Its callback will never run.
}

void Call::watch(bool timed) {
    if (!caller->quiet && !finished()) hook("watch", nb::bool_(timed));
}

void Call::run_callback() {
    if (request.callback == Request::blocking) {
        const WithoutGil released;
        return request.block_in_mpi();
    }
    try {
        if (request.callback == Request::connecting) return void(hook("connect"));
        nb::object given = hook(request.collective() ? "callback" : "differ");
        if (retries || proceeds) return;
        if (request.callback == Request::disagreement) result = std::move(given);
        else if (plan->result.kind == Result::called) result = std::move(given);
        else if (!given.is_none()) supplied = std::move(given);
    } catch (nb::python_error& raised) {
        error = exception_of(raised), retries = false;
    }
}

void Call::end_callback() {
    Runtime& runtime = context().runtime;
    const Runtime::Lock held(runtime);
    const bool goes_on = std::exchange(proceeds, false) || request.callback == Request::blocking ||
                         request.callback == Request::connecting;
    if (goes_on && !error) runtime.engine.resume(request, runtime.with_mpi());
    else if (std::exchange(retries, false)) runtime.engine.retry(request);
    else runtime.engine.finish(request);
    if (context().group.requests.find([](const Request& each) { return each.started; }))
        runtime.engine.leave_to_thread(true);
}

nb::object Call::hook(const char* name, nb::handle argument) {
    struct Lent {
        ~Lent() { nb::inst_ptr<CallView>(view)->call = nullptr; }
        nb::object view;
    } const lent{nb::cast(CallView{this})};
    return nb::handle(caller->state).attr(name)(lent.view, argument);
}

}  // namespace mpicoll

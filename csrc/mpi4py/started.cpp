// Non-blocking collectives. MPI moves their data, while the engine agrees on them.
#include "mpi4py/collective.h"

namespace mpicoll::mpi4py {
namespace {

using Argument = std::uintptr_t;  // MPI's pointers, handles and ints are all passed alike.

template <class... Arguments>
int invoke(std::uintptr_t function, Arguments... arguments) {
    return reinterpret_cast<int (*)(decltype(Argument(arguments))...)>(function)(
        Argument(arguments)...);
}

}  // namespace

// Whether mpi4py would pass its buffers to MPI just as they have been read here.
bool Collective::is_plain() const {
    const auto fits = [](const Buffer& each) { return each.data && each.count <= INT32_MAX; };
    if (in_place_ || (sends_ && !fits(send_))) return false;
    if (receives_ && !(fits(receive_) && receive_.writable && receive_.data != send_.data))
        return false;
    if (!call_.has(Role::op)) return true;
    return op_ >= 0 && (!receives_ || send_.type.handle == receive_.type.handle);
}

// mpi4py takes longer to read the buffers again than MPI does to start a short call.
Ref Collective::start_in_mpi() const {
    const Buffer &x = sends_ ? send_ : receive_, &out = receives_ ? receive_ : send_;
    const std::uintptr_t function = entry_.function;
    const MpiHandle comm = link_.handle, type = x.type.handle;
    const MpiHandle op = op_ < 0 ? 0 : library.handle(call_[Role::op]);
    const Ref buffers(PyTuple_Pack(2, x.memory, out.memory));
    Ref request = call(reinterpret_cast<PyObject*>(Py_TYPE(library.null_request)));
    char* fields = reinterpret_cast<char*>(static_cast<PyObject*>(request));
    char* handle = fields + library.handle_offset;

    // The call's own arguments, and then those that all have.
    const auto start = [&](auto... own) {
        return root_ < 0 ? invoke(function, own..., comm, handle)
                         : invoke(function, own..., root_, comm, handle);
    };
    PyThreadState* thread = PyEval_SaveThread();
    const int error =
        entry_.pattern == Pattern::broadcast ? start(x.data, x.count, type)
        : entry_.pattern == Pattern::reduce
            ? start(send_.data, receive_.data, x.count, type, op)
            : start(send_.data, x.count, type, receive_.data, out.count, out.type.handle);
    PyEval_RestoreThread(thread);
    if (error) PyErr_SetObject(library.exception, integer(error)), throw Raised{};
    Py_SETREF(*reinterpret_cast<PyObject**>(fields + library.buffers_offset), Py_NewRef(buffers));
    return request;
}

// Its ranks move on at once, so the sums are kept until the request is waited for.
Ref Collective::start() {
    Operands checked;
    if (varies()) checked.x = checked.out = array_of_sums(false);
    Ref agreement = submit(check, link_.starter, signature(), checked);
    // A trace tells checked calls from the others by whether mpi4py has made them.
    const bool is_direct = entry_.function && !link_.traced && is_plain();
    Ref request = is_direct ? start_in_mpi() : call_.original();
    Pending pending{request, call_.link, &entry_};
    pending.number = link_.issued, pending.agreement = std::move(agreement);
    if (varies()) pending.arguments = arguments();
    remember(std::move(pending));
    return request;
}

bool verify(Pending& pending, bool wait) {
    static PyObject *done = PyUnicode_InternFromString("done"),
                    *outcome = PyUnicode_InternFromString("wait");
    const Ref agreement = pending.agreement;
    if (!agreement) return true;
    if (!wait && Ref(PyObject_CallMethodNoArgs(agreement, done)) != Py_True) return false;
    const Ref sums(PyObject_CallMethodNoArgs(agreement, outcome));
    if (pending.arguments && PyArray_Check(sums) && !is_balanced(sums))
        Ref(PyObject_CallMethod(pending.link->owner, "refuse_unbalanced", "OK",
                                (PyObject*)pending.arguments, (unsigned long long)pending.number));
    pending.agreement = pending.arguments = {};
    return true;
}

}  // namespace mpicoll::mpi4py

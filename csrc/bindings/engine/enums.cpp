// The enums that plans and the executor share, so that each is defined once.
#include "bindings/engine/call.h"
#include "bindings/engine/module.h"

namespace mpicoll {

void bind_enums(nb::module_& module) {
    using namespace instruction;
    nb::enum_<Header::Flag>(module, "Flag", nb::is_arithmetic())
        .value("DISAGREED", Header::Flag::disagreed)
        .value("REFUSED", Header::Flag::refused)
        .value("IRREGULAR", Header::Flag::irregular)
        .value("NOT_INLINE", Header::Flag::not_inline)
        .value("DEVICE", Header::Flag::device)
        .value("UNPREPARED", Header::Flag::unprepared)
        .value("NOT_FOR_MPI", Header::Flag::not_for_mpi);
    nb::enum_<JumpUnless::Condition>(module, "Condition", nb::is_arithmetic())
        .value("NEVER", JumpUnless::Condition::never)
        .value("INLINED", JumpUnless::Condition::inlined)
        .value("UNEVEN", JumpUnless::Condition::uneven)
        .value("DEVICE", JumpUnless::Condition::device)
        .value("SHORTER", JumpUnless::Condition::shorter)
        .value("DIFFERING", JumpUnless::Condition::differing)
        .value("SUITS_MPI", JumpUnless::Condition::suits_mpi)
        .value("NO_GREETINGS", JumpUnless::Condition::no_greetings);
    nb::enum_<Shape::Change::Kind>(module, "Length", nb::is_arithmetic())
        .value("CONSTANT", Shape::Change::Kind::constant)
        .value("PIECE", Shape::Change::Kind::piece)
        .value("TOTAL", Shape::Change::Kind::total);
    nb::enum_<Send::Hazard>(module, "Hazard", nb::is_arithmetic())
        .value("NONE", Send::Hazard::none)
        .value("IF_IN_PLACE", Send::Hazard::if_in_place)
        .value("OVERWRITTEN", Send::Hazard::overwritten);
    nb::enum_<MpiCollective::Kind>(module, "Collective", nb::is_arithmetic())
        .value("BROADCAST", MpiCollective::Kind::broadcast)
        .value("REDUCE", MpiCollective::Kind::reduce)
        .value("ALLREDUCE", MpiCollective::Kind::allreduce)
        .value("REDUCE_SCATTER", MpiCollective::Kind::reduce_scatter)
        .value("ALLGATHER", MpiCollective::Kind::allgather)
        .value("GATHER", MpiCollective::Kind::gather)
        .value("SCATTER", MpiCollective::Kind::scatter)
        .value("ALLTOALL", MpiCollective::Kind::alltoall);
    nb::enum_<Topology::Step::Then>(module, "Then", nb::is_arithmetic())
        .value("NOTHING", Topology::Step::Then::nothing)
        .value("APPEND", Topology::Step::Then::append)
        .value("PREPEND", Topology::Step::Then::prepend)
        .value("REPLACE", Topology::Step::Then::replace);
    nb::enum_<Form::Kind>(module, "ValueKind", nb::is_arithmetic())
        .value("ARRAY", Form::Kind::array)
        .value("NUMPY_SCALAR", Form::Kind::numpy_scalar)
        .value("PYTHON_SCALAR", Form::Kind::python_scalar);
    nb::enum_<Result::Kind>(module, "ResultKind", nb::is_arithmetic())
        .value("NONE", Result::Kind::none)
        .value("ARGUMENT", Result::Kind::argument)
        .value("ARRAYS", Result::Kind::arrays)
        .value("RECEIVED", Result::Kind::received)
        .value("LENGTHS", Result::Kind::lengths)
        .value("BYTES", Result::Kind::bytes)
        .value("PIECES", Result::Kind::pieces)
        .value("MATCH", Result::Kind::match)
        .value("CALLED", Result::Kind::called)
        .value("PAIR", Result::Kind::pair);
    nb::enum_<Fault::Kind>(module, "FaultKind", nb::is_arithmetic())
        .value("NONE", Fault::Kind::none)
        .value("MEMORY", Fault::Kind::memory)
        .value("SYSTEM", Fault::Kind::system)
        .value("MPI", Fault::Kind::mpi)
        .value("REVOKED", Fault::Kind::revoked)
        .value("GARBLED", Fault::Kind::garbled)
        .value("UFUNC", Fault::Kind::ufunc)
        .value("CLOSED", Fault::Kind::closed)
        .value("THREAD", Fault::Kind::thread);
    nb::enum_<Post::Progress>(module, "Progress", nb::is_arithmetic())
        .value("PENDING", Post::Progress::pending)
        .value("READY", Post::Progress::ready)
        .value("FAILED", Post::Progress::failed);
}

}  // namespace mpicoll

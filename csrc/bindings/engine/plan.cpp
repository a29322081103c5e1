// Reads the named tuples in which Python writes a plan.
#include "bindings/engine/plan.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "sched/validation.h"

namespace mpicoll {
namespace {

using namespace instruction;

// A dict may have very many keys. Other objects, such as layouts, may be large.
constexpr std::size_t most_strings = 1 << 16, most_objects = 1 << 11;

// The fields of a tuple, each of which turns into the type that it initialises.
class Fields {
  public:
    explicit Fields(nb::handle tuple) : tuple_(nb::cast<nb::tuple>(tuple)) {}

    template <class T>
    T next() {
        return read(nb::object(tuple_[at_++]), static_cast<T*>(nullptr));
    }
    template <class T>
    static T read(nb::handle item) {
        return read(item, static_cast<T*>(nullptr));
    }

  private:
    template <class T>
    static T read(nb::handle item, T*) {
        if constexpr (std::is_enum_v<T>) return static_cast<T>(nb::cast<int>(item));
        else return nb::cast<T>(item);
    }
    static nb::object read(nb::handle item, nb::object*) { return nb::borrow(item); }
    static std::string read(nb::handle item, std::string*) {
        const auto bytes = nb::cast<nb::bytes>(item);
        return {bytes.c_str(), bytes.size()};
    }
    template <class T>
    static std::vector<T> read(nb::handle items, std::vector<T>*) {
        std::vector<T> found;
        for (nb::handle item : items) found.push_back(read<T>(item));
        return found;
    }
    template <class T>
    static std::optional<T> read(nb::handle item, std::optional<T>*) {
        return item.is_none() ? std::nullopt : std::optional<T>(read<T>(item));
    }
    template <class T>
    static std::shared_ptr<const T> read(nb::handle item, std::shared_ptr<const T>*) {
        return item.is_none() ? nullptr : nb::cast<std::shared_ptr<T>>(item);
    }
    static std::pair<Data, Data> read(nb::handle item, std::pair<Data, Data>*) {
        return {read<Data>(item[0]), read<Data>(item[1])};
    }
    static std::variant<int, Data> read(nb::handle item, std::variant<int, Data>*) {
        if (PyLong_Check(item.ptr())) return nb::cast<int>(item);
        return read<Data>(item);
    }
    static RowList read(nb::handle item, RowList*);
    static Exchange::Neighbor read(nb::handle item, Exchange::Neighbor*);
    static Part read(nb::handle item, Part*);
    static Data read(nb::handle item, Data*);
    static Section read(nb::handle item, Section*);
    static Ranks read(nb::handle item, Ranks*);
    static Part::Blocks read(nb::handle item, Part::Blocks*);
    static Transfers read(nb::handle item, Transfers*);
    static Shape::Change read(nb::handle item, Shape::Change*);
    static OperandType::Element read(nb::handle item, OperandType::Element*);
    static OperandType read(nb::handle item, OperandType*);
    static Plan::Input read(nb::handle item, Plan::Input*);
    static Plan::Hook read(nb::handle item, Plan::Hook*);
    static Result read(nb::handle item, Result*);

    nb::tuple tuple_;
    std::size_t at_ = 0;
};

// Fills the members of a struct from the next fields, in order.
template <class Struct, class... Members>
Struct filled(Fields& fields, Members Struct::*... members) {
    Struct made{};
    ((made.*members = fields.next<Members>()), ...);
    return made;
}

template <class Struct, class... Members>
Struct from_tuple(nb::handle tuple, Members Struct::*... members) {
    Fields fields(tuple);
    return filled(fields, members...);
}

// A range, or an array that the plan's source keeps alive.
RowList Fields::read(nb::handle item, RowList*) {
    const auto count = static_cast<Index>(nb::len(item));
    if (PyRange_Check(item.ptr()))
        return {RowList::run, nullptr, nb::cast<Index>(item.attr("start")), count};
    PyArrayObject* rows = as_array(item);
    const bool wide = PyArray_EquivTypenums(PyArray_TYPE(rows), NPY_INTP);
    if (!PyArray_ISCARRAY_RO(rows) || (!wide && PyArray_TYPE(rows) != NPY_UINT32))
        throw nb::type_error("rows must be contiguous, and uint32 or intp");
    return {wide ? RowList::wide : RowList::narrow, PyArray_DATA(rows), 0, count};
}

Ranks Fields::read(nb::handle item, Ranks*) {
    const int count = static_cast<int>(nb::len(item));
    if (PyRange_Check(item.ptr()) && nb::cast<int>(item.attr("step")) == 1)
        return {nullptr, nb::cast<int>(item.attr("start")), count};
    PyArrayObject* table = as_array(item);
    if (!PyArray_ISCARRAY_RO(table) || PyArray_TYPE(table) != NPY_INT32)
        throw nb::type_error("ranks must be contiguous, and int32");
    return {static_cast<const std::int32_t*>(PyArray_DATA(table)), 0, count};
}

Part::Blocks Fields::read(nb::handle item, Part::Blocks*) {
    PyArrayObject* table = as_array(item);
    if (!PyArray_ISCARRAY_RO(table) || !PyArray_EquivTypenums(PyArray_TYPE(table), NPY_INTP) ||
        PyArray_NDIM(table) != 3 || PyArray_DIM(table, 2) != 2)
        throw nb::type_error("blocks must be a contiguous table of intp");
    return {static_cast<const Index*>(PyArray_DATA(table)), int(PyArray_DIM(table, 0)),
            int(PyArray_DIM(table, 1))};
}

Transfers Fields::read(nb::handle item, Transfers*) {
    using T = Transfers;
    return from_tuple(item, &T::peers, &T::data, &T::start, &T::step);
}

Exchange::Neighbor Fields::read(nb::handle item, Exchange::Neighbor*) {
    using T = Exchange::Neighbor;
    return from_tuple(item, &T::peer, &T::leaving, &T::arriving);
}

Part Fields::read(nb::handle item, Part*) {
    using T = Part;
    return from_tuple(item, &T::operand, &T::first, &T::last, &T::cut, &T::blocks, &T::owner,
                      &T::owners, &T::box, &T::rows, &T::routed);
}

Data Fields::read(nb::handle item, Data*) {
    Data data = from_tuple(item, &Data::parts, &Data::from, &Data::to, &Data::of, &Data::unit,
                           &Data::peers);
    for (const Part& part : data.parts) data.listed |= part.rows || part.routed;
    if (data.parts.size() == 1 && data.of == 1 && data.peers == 1 && !data.listed &&
        data.parts[0].box.empty() && !data.parts[0].blocks && !data.parts[0].owners)
        (data.parts[0].cut < 0 ? data.whole : data.sliced) = data.parts[0].operand;
    return data;
}

Section Fields::read(nb::handle item, Section*) {
    return from_tuple(item, &Section::data, &Section::reducer, &Section::divisor);
}

Shape::Change Fields::read(nb::handle item, Shape::Change*) {
    return from_tuple(item, &Shape::Change::axis, &Shape::Change::kind, &Shape::Change::value);
}

OperandType::Element Fields::read(nb::handle item, OperandType::Element*) {
    return from_tuple(item, &OperandType::Element::itemsize, &OperandType::Element::format);
}

OperandType Fields::read(nb::handle item, OperandType*) {
    using T = OperandType;
    return from_tuple(item, &T::elements, &T::fit, &T::device, &T::form_digest, &T::form);
}

Plan::Input Fields::read(nb::handle item, Plan::Input*) {
    using T = Plan::Input;
    T made = from_tuple(item, &T::argument, &T::operand, &T::order, &T::at_least_1d);
    made.in_order = std::is_sorted(made.order.begin(), made.order.end());
    return made;
}

Plan::Hook Fields::read(nb::handle item, Plan::Hook*) {
    using T = Plan::Hook;
    return from_tuple(item, &T::function, &T::arguments, &T::operand, &T::only_if_started);
}

Result Fields::read(nb::handle item, Result*) {
    using T = Result;
    T made =
        from_tuple(item, &T::kind, &T::index, &T::cut, &T::form_object, &T::function, &T::parts);
    made.form = made.form_object.is_none() ? nullptr : nb::cast<const Form*>(made.form_object);
    return made;
}

template <class Kind>
Program::Instruction without_fields(Fields&) {
    return Kind{};
}

Program::Instruction read_instruction(nb::handle item) {
    using Read = Program::Instruction (*)(Fields&);
#define MPICOLL_READ(Name, ...)                             \
    {                                                       \
        #Name, [](Fields& fields) -> Program::Instruction { \
            using T = Name;                                 \
            return filled<T>(fields, __VA_ARGS__);          \
        }                                                   \
    }
    static const std::unordered_map<std::string_view, Read> readers = {
        MPICOLL_READ(Cut, &T::cut, &T::operand, &T::axis),
        MPICOLL_READ(Shape, &T::operand, &T::like, &T::changes),
        MPICOLL_READ(Provide, &T::out, &T::like),
        MPICOLL_READ(Sign, &T::operand, &T::except, &T::field),
        MPICOLL_READ(SignCut, &T::cut, &T::field),
        MPICOLL_READ(ReadSizes, &T::operand, &T::first),
        MPICOLL_READ(SignDigest, &T::operand),
        MPICOLL_READ(Claim, &T::out),
        MPICOLL_READ(NoteLengths, &T::operand, &T::axis, &T::growth),
        MPICOLL_READ(Describe, &T::operand, &T::cut),
        MPICOLL_READ(ReadLengths, &T::cut, &T::operand, &T::axis),
        MPICOLL_READ(Adopt, &T::operand, &T::rank, &T::cut, &T::axis),
        MPICOLL_READ(Divide, &T::cut, &T::evenly),
        MPICOLL_READ(Detach, &T::operand, &T::out, &T::own),
        MPICOLL_READ(Fill, &T::data, &T::element),
        MPICOLL_READ(JumpUnless, &T::target, &T::condition, &T::data, &T::bytes),
        MPICOLL_READ(Segments, &T::end, &T::data, &T::bytes),
        MPICOLL_READ(NextSegment, &T::start),
        MPICOLL_READ(Agree, &T::data, &T::limit, &T::sections, &T::early, &T::early_limit),
        MPICOLL_READ(Confirm, &T::out, &T::like, &T::alike),
        MPICOLL_READ(Unpack, &T::into, &T::rank),
        MPICOLL_READ(Combine, &T::into, &T::ranks),
        MPICOLL_READ(Send, &T::data, &T::peers, &T::after, &T::channel, &T::hazard, &T::reduced,
                     &T::answered, &T::streams),
        MPICOLL_READ(Receive, &T::data, &T::peer, &T::channel),
        MPICOLL_READ(Copy, &T::into, &T::from, &T::after),
        MPICOLL_READ(Reduce, &T::into, &T::sources, &T::reducer, &T::divisor, &T::after,
                     &T::followed),
        MPICOLL_READ(Post, &T::operand, &T::object, &T::progress),
        MPICOLL_READ(Take, &T::out, &T::result, &T::object),
        MPICOLL_READ(Partition, &T::cut, &T::operand, &T::dest, &T::rows, &T::signed_dest,
                     &T::signed_rows, &T::most_noted),
        MPICOLL_READ(ReadCounts, &T::cut, &T::operand),
        MPICOLL_READ(Exchange, &T::neighbors, &T::ordered, &T::reducers),
        MPICOLL_READ(Call, &T::callback),
        MPICOLL_READ(Choose, &T::algorithm),
        MPICOLL_READ(Pairwise, &T::sends, &T::receives, &T::channel, &T::window, &T::sent_early,
                     &T::answered, &T::reduced),
        MPICOLL_READ(Relay, &T::leaving, &T::arriving, &T::order, &T::groups, &T::position,
                     &T::source, &T::dest, &T::channel, &T::sparse),
        MPICOLL_READ(MpiCollective, &T::kind, &T::on_lane, &T::input, &T::output, &T::peers,
                     &T::rank, &T::root, &T::datatype, &T::op, &T::itemsize),
        {"ConnectMpi", without_fields<ConnectMpi>},
        {"EnterMpi", without_fields<EnterMpi>},
        {"LeaveMpi", without_fields<LeaveMpi>},
        {"Await", without_fields<Await>},
    };
#undef MPICOLL_READ
    Fields fields(item);
    return readers.at(Py_TYPE(item.ptr())->tp_name)(fields);
}

void make_plan(Plan* place, int ranks, nb::handle instructions, std::size_t local,
               nb::handle operands, int cuts, std::uint64_t signature,
               const std::vector<std::uint32_t>& optional_fields, std::uint32_t flags,
               bool collective, nb::handle inputs, nb::handle hooks, int sizes,
               nb::object size_keys, int counted, nb::handle result, nb::object source) {
    Plan plan;
    Program& program = plan.program;
    for (nb::handle item : instructions) program.instructions.push_back(read_instruction(item));
    for (const Program::Instruction& each : program.instructions) {
        plan.posts |= std::holds_alternative<Post>(each);
        program.may_enter_mpi |= std::holds_alternative<EnterMpi>(each);
        program.greets |= collective && std::holds_alternative<Exchange>(each);
        const auto* stage = std::get_if<MpiCollective>(&each);
        if (stage && stage->kind == MpiCollective::alltoall) program.most_for_mpi = INT32_MAX;
        plan.takes |= std::holds_alternative<Take>(each);
    }
    program.local = local, program.cuts = cuts, program.collective = collective;
    program.operands = Fields::read<std::vector<OperandType>>(operands);
    program.header.signature = signature, program.header.flags = flags;
    for (int i = 0; i < Header::claim; ++i)
        program.header.optional_fields[i] = optional_fields.at(i);
    validate(program, ranks);
    plan.inputs = Fields::read<std::vector<Plan::Input>>(inputs);
    plan.hooks = Fields::read<std::vector<Plan::Hook>>(hooks);
    plan.sizes = sizes, plan.size_keys = std::move(size_keys);
    plan.counted = counted;
    plan.result = Fields::read<Result>(result);
    plan.source = std::move(source);
    new (place) Plan(std::move(plan));
}

}  // namespace

// A full cache forgets one in eight of the plans that were not used lately. It picks them at
// random, so that a loop over too many keys still finds some.
void PlanCache::add(Key key, nb::object plan) {
    std::vector<Entry> old;  // Freed last, because a finaliser may make a call.
    if (size_ == most_plans) {
        old = std::exchange(table_, std::vector<Entry>(slots)), size_ = 0;
        for (Entry& each : old) {
            const bool spared = added_ - each.used < lately || mix(each.key, key) % 8;
            if (each.key && spared && size_ < most_plans - 1)
                slot_for(each.key) = std::move(each), ++size_;
        }
    }
    Entry& entry = slot_for(key);
    size_ += !std::exchange(entry.key, key);
    entry.used = ++added_;
    std::swap(entry.plan, plan);
}

void PlanCache::clear() {
    size_ = 0;
    std::exchange(table_, std::vector<Entry>(slots));
}

std::uint64_t PlanCache::number_of(PyObject* object) {
    nb::object name = nb::borrow(object);
    if (Py_TYPE(object)->tp_hash == PyObject_HashNotImplemented && PyCallable_Check(object))
        name = checked(PyLong_FromVoidPtr(object));  // The entry keeps it alive.
    const bool string = PyUnicode_CheckExact(object);
    nb::dict& numbers = string ? strings_ : objects_;
    PyObject* entry = PyDict_GetItemWithError(numbers.ptr(), name.ptr());
    const auto type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (entry && PyTuple_GET_ITEM(entry, 0) == type)
        return PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 1));
    if (PyErr_Occurred()) return PyErr_Clear(), 0;
    if (numbers.size() >= (string ? most_strings : most_objects)) numbers.clear();
    nb::object kept = nb::borrow(object);
    if (PyArray_DescrCheck(object)) name = kept = unshared(kept);
    numbers[name] = nb::make_tuple(nb::handle(type), ++numbered_, kept);
    return numbered_;
}

void bind_plans(nb::module_& module) {
    using namespace nb::literals;
    nb::class_<Form>(module, "Form")
        .def(
            "__init__",
            [](Form* form, nb::object keys, std::vector<int> order, std::vector<nb::object> dtypes,
               std::vector<int> kinds) {
                for (const nb::object& dtype : dtypes) as_dtype(dtype);
                new (form) Form{keys, std::move(order), std::move(dtypes), std::move(kinds)};
            },
            "keys"_a.none(), "order"_a, "dtypes"_a, "kinds"_a);
    nb::class_<Plan>(module, "Plan")
        .def("__init__", make_plan, "ranks"_a, "instructions"_a, "local"_a, "operands"_a, "cuts"_a,
             "signature"_a, "optional_fields"_a, "flags"_a, "collective"_a, "inputs"_a, "hooks"_a,
             "sizes"_a, "size_keys"_a.none(), "counted"_a, "result"_a, "source"_a.none())
        .def_ro("source", &Plan::source);
    nb::class_<PlanCache>(module, "PlanCache")
        .def(nb::init())
        .def("clear", &PlanCache::clear)
        .def_ro("misses", &PlanCache::misses)
        .def_rw("replans", &PlanCache::replans);
}

}  // namespace mpicoll

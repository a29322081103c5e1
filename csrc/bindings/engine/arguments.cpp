// Turns a call's arguments into a key, and binds them to the operands of its plan.
//
// The key holds all that a planner may look at: types, dtypes, numbers of axes, whether arrays can
// be written, keys and options. Lengths, strides, addresses, peers and tags stay out of it, so a
// plan serves any of those.
#include <cmath>
#include <cstring>
#include <string_view>

#include "bindings/engine/call.h"

namespace mpicoll {
namespace {

enum Mark : std::uint64_t {
    none = 1,
    array,
    foreign,
    device_array,
    numpy_scalar,
    boolean,
    integer,
    huge_integer,
    floating,
    complex,
    dict,
    list,
    tuple,
    slice,
    function,
    other,
};

// Where a reduction of Python's ints cannot overflow depends on their size.
std::uint64_t size_class(long long value) {
    const auto magnitude = static_cast<std::uint64_t>(value < 0 ? ~value : value);
    const int bits = 64 - __builtin_clzll(magnitude | 1);
    return bits > 47 ? bits : (bits > 7) + (bits > 15) + (bits > 31) + (bits > 39);
}

bool has_unit(PyObject* array) {
    static PyObject *unit = PyUnicode_InternFromString("unit"),
                    *units = PyUnicode_InternFromString("units");
    return PyObject_HasAttr(array, unit) || PyObject_HasAttr(array, units);
}

// Whether it is a container whose hash may outlast its content, as a tensor's does.
bool may_change(PyObject* object) {
    const bool fixed = PyUnicode_Check(object) || PyBytes_Check(object) || PyTuple_Check(object) ||
                       PyRange_Check(object) || PyFrozenSet_Check(object) ||
                       PyArray_IsScalar(object, Generic);
    return !fixed && (Py_TYPE(object)->tp_iter || PySequence_Check(object));
}

bool is_function(PyObject* object) {
    const std::string_view type = Py_TYPE(object)->tp_name;
    return PyCallable_Check(object) && type != "numpy.ufunc" && type != "mpi4py.MPI.Op";
}

nb::object attribute(nb::handle object, PyObject* name) {
    return checked(PyObject_GetAttr(object.ptr(), name));
}

bool is_cupy_array(PyObject* object) {
    static PyObject *cupy = PyUnicode_InternFromString("cupy"), *type = nullptr;
    if (!type)
        if (const nb::object module = nb::steal(PyImport_GetModule(cupy)))
            type = nb::getattr(module, "ndarray", nb::handle()).release().ptr();
    return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type;
}

class KeyWriter {
  public:
    explicit KeyWriter(Call& call) : call_(call) {}

    void add(std::uint64_t word) {
        const auto product = static_cast<unsigned __int128>(key ^ word) * 0x9e3779b97f4a7c15;
        key = static_cast<std::uint64_t>(product >> 64) ^ static_cast<std::uint64_t>(product);
    }

    void add_object(PyObject* object) {
        const std::uint64_t number = call_.context().plans.number_of(object);
        complete &= number != 0;
        add(other | number << 8);
    }

    void add_type(PyObject* object) { add_object(reinterpret_cast<PyObject*>(Py_TYPE(object))); }

    [[gnu::noinline]] void add_option(PyObject* object, int depth = 0) {
        if (PyLong_CheckExact(object))
            if (Index value; read_index(object, value)) return add(integer), add(value);
        if (object == Py_None) return add(none);
        if (PyBool_Check(object)) return add(boolean | std::uint64_t(object == Py_True) << 8);
        if (PyUnicode_CheckExact(object)) return add_object(object);
        const bool listed = PyList_CheckExact(object);
        if ((listed || PyTuple_CheckExact(object)) && depth < 4) {
            add((listed ? list : tuple) | Py_SIZE(object) << 8);
            for (Py_ssize_t i = 0; i < Py_SIZE(object); ++i)
                add_option(nb::borrow(PySequence_Fast_GET_ITEM(object, i)).ptr(), depth + 1);
        } else if (PySlice_Check(object) && depth < 4) {
            const auto* parts = reinterpret_cast<PySliceObject*>(object);
            add(slice);
            for (PyObject* part : {parts->start, parts->stop, parts->step})
                add_option(part, depth + 1);
        } else if (PyDict_CheckExact(object) && !depth) {
            add(dict), add_option(checked(PyDict_Items(object)).ptr(), 1);
        } else if (PyArray_CheckExact(object) && !depth) {
            add_dtype(PyArray_DESCR(as_array(object)), array);
            add_option(checked(PyArray_ToList(as_array(object))).ptr(), 1);
        } else if (Index value; read_index(object, value)) {
            add_type(object), add(value);
        } else if (may_change(object)) {
            complete = false;
        } else {
            add_object(object);
        }
    }

    // A plan knows a function only by its name, so no cache keeps it, or what it holds, alive.
    [[gnu::noinline]] void add_op(PyObject* object, bool may_be_dict = true) {
        if (PyDict_CheckExact(object) && may_be_dict) {
            add(dict | PyDict_GET_SIZE(object) << 8);
            PyObject *name, *value;
            for (Py_ssize_t at = 0; PyDict_Next(object, &at, &name, &value);)
                add_option(name), add_op(nb::borrow(value).ptr(), false);
        } else if (is_function(object)) {
            add(function), add_option(call_.context().runtime.name_op(nb::handle(object)).ptr());
        } else {
            add_option(object);
        }
    }

    // A dict, or one value, which the caller keeps alive.
    void add_values(PyObject* object) {
        if (PyArray_CheckExact(object)) return add_array(object, array);
        if (object == Py_None) return add(none);
        if (PyFloat_CheckExact(object)) return add_number(PyFloat_AS_DOUBLE(object), floating);
        PyDict_CheckExact(object) ? add_dict(object) : add_value(object, true);
    }

    [[gnu::noinline]] void add_dict(PyObject* object) {
        add(dict | PyDict_GET_SIZE(object) << 8);
        PyObject *name, *value;
        for (Py_ssize_t at = 0; PyDict_Next(object, &at, &name, &value);) {
            add_option(name);
            add_value(hold(nb::borrow(value)), false);
        }
    }

    static bool read_index(PyObject* object, Index& value) {
        if (!PyLong_CheckExact(object) && !PyIndex_Check(object)) return false;
        int overflow;
        value = PyLong_AsLongAndOverflow(object, &overflow);
        if (value == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
        return !overflow;
    }

    Key key = 0x243f6a8885a308d3;
    bool complete = true;

  private:
    PyObject* hold(nb::object object) { return call_.held.emplace_back(std::move(object)).ptr(); }

    void add_dtype(PyArray_Descr* dtype, std::uint64_t word) {
        const int type = dtype->type_num;
        add(word | std::uint64_t(!PyArray_ISNBO(dtype->byteorder)) << 18 |
            std::uint64_t(type & 0xfff) << 20 | std::uint64_t(PyDataType_ELSIZE(dtype)) << 32);
        if (type >= NPY_VOID && type != NPY_HALF) add_object(reinterpret_cast<PyObject*>(dtype));
    }

    // The shape and the strides are copied, because the caller may change them in mid-call.
    [[gnu::always_inline]] void add_array(PyObject* object, Mark mark) {
        auto* found = reinterpret_cast<PyArrayObject*>(object);
        const int ndim = PyArray_NDIM(found);
        const bool strided = !PyArray_IS_C_CONTIGUOUS(found);
        Index* shape = call_.request.operands.bump.take<Index>(2 * ndim + 1);
        std::size_t count = shape[0] = 1;  // A 0-d array may come to have one axis.
        bool repeats = false;
#pragma GCC unroll 1
        for (int axis = 0; axis < ndim; ++axis) {
            count *= shape[axis] = PyArray_DIM(found, axis);
            if (strided)
                repeats |= !(shape[ndim + axis] = PyArray_STRIDE(found, axis)) && shape[axis] > 1;
            if (call_.method->exact_shapes) add(shape[axis]);
        }
        add_dtype(PyArray_DESCR(found),
                  mark | ndim << 8 | PyArray_ISWRITEABLE(found) << 16 | repeats << 17);
        call_.leaves.push_back({PyArray_BYTES(found), shape, strided ? shape + ndim : nullptr, ndim,
                                count, std::size_t(PyArray_ITEMSIZE(found)), nullptr});
    }

    // Its leaf has its shape, and no memory: only a callback can touch that.
    void add_device_array(PyObject* object) {
        static PyObject *data = PyUnicode_InternFromString("data"),
                        *address = PyUnicode_InternFromString("ptr"),
                        *device = PyUnicode_InternFromString("device_id"),
                        *shape_name = PyUnicode_InternFromString("shape"),
                        *strides_name = PyUnicode_InternFromString("strides"),
                        *dtype_name = PyUnicode_InternFromString("dtype");
        const nb::object memory = attribute(object, data), dtype = attribute(object, dtype_name);
        const auto lengths = nb::cast<nb::tuple>(attribute(object, shape_name)),
                   strides = nb::cast<nb::tuple>(attribute(object, strides_name));
        const int ndim = static_cast<int>(lengths.size());
        Index* shape = call_.request.operands.bump.take<Index>(2 * ndim + 1);
        std::size_t count = shape[0] = 1;
        bool repeats = false;
        Key& placement = call_.placement;
        placement = mix(placement, nb::cast<std::uintptr_t>(attribute(memory, address)));
        for (int axis = 0; axis < ndim; ++axis) {
            count *= shape[axis] = nb::cast<Index>(lengths[axis]);
            const Index stride = nb::cast<Index>(strides[axis]);
            shape[ndim + axis] = 0, repeats |= !stride && shape[axis] > 1;
            placement = mix(mix(placement, shape[axis]), stride);
            if (call_.method->exact_shapes) add(shape[axis]);
        }
        add_dtype(as_dtype(dtype), device_array | ndim << 8 | repeats << 17);
        add(nb::cast<int>(attribute(memory, device)));
        call_.leaves.push_back({nullptr, shape, ndim ? shape + ndim : nullptr, ndim, count,
                                std::size_t(PyDataType_ELSIZE(as_dtype(dtype))), nullptr});
        call_.device_arrays.push_back(nb::borrow(object));
    }

    template <class Number>
    void add_number(Number value, std::uint64_t word) {
        static constexpr Index one = 1;
        add(word);
        auto* data = reinterpret_cast<char*>(call_.request.operands.bump.make<Number>(value));
        call_.leaves.push_back({data, &one, nullptr, 0, 1, sizeof value, nullptr});
    }

    [[gnu::noinline]] void add_value(PyObject* object, bool may_be_mapping) {
        if (PyArray_CheckExact(object)) return add_array(object, array);
        if (PyFloat_CheckExact(object)) return add_number(PyFloat_AS_DOUBLE(object), floating);
        if (PyBool_Check(object)) return add_number(object == Py_True, boolean);
        if (PyLong_Check(object)) {
            int overflow;
            const long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
            return add_number(value, overflow ? huge_integer : integer | size_class(value) << 8);
        }
        Mark mark = array;
        if (PyArray_IsScalar(object, Generic)) {
            object = hold(checked(PyArray_FromScalar(object, nullptr))), mark = numpy_scalar;
        } else if (PyFloat_Check(object)) {
            return add_number(PyFloat_AS_DOUBLE(object), floating);
        } else if (PyComplex_Check(object)) {
            return add_number(PyComplex_AsCComplex(object), complex);
        } else if (is_cupy_array(object)) {
            return add_device_array(object);
        } else if (add_type(object); !PyArray_Check(object) || has_unit(object)) {
            // An array or a stand-in for a GPU's, perhaps in a pair with what else there is to know
            // of it, a dict, or None.
            object = hold(call_.context().runtime.adapt(nb::handle(object))), mark = foreign;
            if (PyDict_CheckExact(object) && may_be_mapping) return add_dict(object);
            if (PyTuple_CheckExact(object))
                add_option(PyTuple_GET_ITEM(object, 1)), object = PyTuple_GET_ITEM(object, 0);
            if (!PyArray_Check(object)) return add_number(false, none);
        }
        add_array(object, mark);
    }

    Call& call_;
};

void read_lengths(PyObject* sizes, Index* into, int count) {
    if (PyArray_CheckExact(sizes)) {
        auto* found = reinterpret_cast<PyArrayObject*>(sizes);
        if (PyArray_TYPE(found) == NPY_INTP && PyArray_ISCARRAY_RO(found) &&
            PyArray_NDIM(found) == 1 && PyArray_DIM(found, 0) == count) {
            std::memcpy(into, PyArray_DATA(found), count * sizeof(Index));
            if (*std::min_element(into, into + count) < 0) throw Misfit{};
            return;
        }
    }
    const nb::object items = nb::steal(PySequence_Tuple(sizes));
    if (!items) PyErr_Clear();
    if (!items || PyTuple_GET_SIZE(items.ptr()) != count) throw Misfit{};
    for (int i = 0; i < count; ++i)
        if (!KeyWriter::read_index(PyTuple_GET_ITEM(items.ptr(), i), into[i]) || into[i] < 0)
            throw Misfit{};
}

[[gnu::noinline]] Operands::Sizes read_sizes(PyObject* sizes, nb::handle keys, int ranks,
                                             Bump& bump) {
    const int rows = keys.is_none() ? 1 : static_cast<int>(PyTuple_GET_SIZE(keys.ptr()));
    Index* lengths = bump.take<Index>(rows * ranks + 1);
    if (keys.is_none()) read_lengths(sizes, lengths, ranks);
    else if (PyObject_Length(sizes) != rows) throw Misfit{};
    for (int i = 0; !keys.is_none() && i < rows; ++i) {
        const nb::object row = nb::steal(PyObject_GetItem(sizes, PyTuple_GET_ITEM(keys.ptr(), i)));
        if (!row) PyErr_Clear();
        if (!row) throw Misfit{};
        read_lengths(row.ptr(), lengths + i * ranks, ranks);
    }
    return {lengths, rows};
}

// The bytes and memoryviews in a list, end to end.
Array chain_of(nb::handle list, Bump& bump) {
    static constexpr Index step = 1;
    const std::size_t count = PyList_GET_SIZE(list.ptr());
    char** runs = bump.take<char*>(count);
    std::size_t* starts = bump.take<std::size_t>(count + 1);
    starts[0] = 0;
    for (std::size_t i = 0; i < count; ++i) {
        Py_buffer view;
        if (PyObject_GetBuffer(PyList_GET_ITEM(list.ptr(), i), &view, PyBUF_SIMPLE) < 0)
            nb::raise_python_error();
        runs[i] = static_cast<char*>(view.buf), starts[i + 1] = starts[i] + view.len;
        PyBuffer_Release(&view);
    }
    const Index* length = bump.make<Index>(starts[count]);
    const Chain* chain = bump.make<Chain>(Chain{runs, starts, count, 0});
    return {nullptr, length, &step, 1, starts[count], 1, nullptr, chain};
}

// A hook gives bytes or a list of buffers, an array, or a dict of arrays in their order, perhaps in
// a pair with `sizes`.
[[gnu::noinline]] void bind_made(Call& call, int index, nb::object made) {
    Operands& operands = call.request.operands;
    if (PyTuple_CheckExact(made.ptr())) {
        operands.sizes = read_sizes(nb::object(made[1]).ptr(), nb::none(),
                                    call.context().group.size, operands.bump);
        made = made[0];
    }
    const int count = static_cast<int>(call.plan->program.operands[index].elements.size());
    Array* array = operands.bump.take<Array>(count);
    if (PyList_CheckExact(made.ptr()) && call.request.started)  // Its caller may change them.
        made = nb::bytes("").attr("join")(made);
    if (PyList_CheckExact(made.ptr())) {
        *array = chain_of(made, operands.bump);
    } else if (PyBytes_CheckExact(made.ptr())) {
        const Index* length = operands.bump.make<Index>(PyBytes_GET_SIZE(made.ptr()));
        *array = {PyBytes_AS_STRING(made.ptr()), length, nullptr, 1,
                  std::size_t(*length),          1,      nullptr};
    } else {
        std::vector<Array> leaves;  // Those of the arguments are bound, and must not move.
        leaves.swap(call.leaves);
        KeyWriter(call).add_values(made.ptr());
        leaves.swap(call.leaves);
        if (leaves.size() != std::size_t(count)) throw Misfit{};
        std::copy(leaves.begin(), leaves.end(), array);
    }
    operands[index].arrays = array, operands[index].count = count;
    call.held.push_back(std::move(made));
}

// A call that its rank has made before, at the same addresses, can be ready before the ranks meet.
[[gnu::noinline]] void ask_for_offer(Call& call) {
    Context& context = call.context();
    if (call.device_arrays.size() != call.leaves.size() || call.request.nested)
        return void(call.placement = 0);
    const auto plan = reinterpret_cast<std::uintptr_t>(call.plan->source.ptr());
    call.placement = mix(call.placement, plan) >> 4 | 1;  // Python hashes a short int quickly.
    if (context.offer.is_none()) return;
    call.promised = true, ++context.promised;  // First, since another thread may look meanwhile.
    nb::object offer = context.offer(call.placement, !context.runtime.engine.started_collectives,
                                     call.kept ? call.kept : nb::none());
    if (!offer.is_none()) call.offered = std::move(offer);
    if (call.offered && nb::cast<bool>(call.offered[0])) call.request.clear(Header::unprepared);
    else call.end_promise();
}

}  // namespace

Key Call::read() {
    KeyWriter writer(*this);
    const Method& own = *method;
    const int size = context().group.size;
    request.dest = request.source = Request::nobody;
    request.tag = caller->tag, timeout = context().timeout, placement = 0;
    unsigned given = 0;
    for (int i = 0; i < own.count; ++i) {
        PyObject* argument = arguments[i];
        const Method::Role role = own.roles[i];
        first_leaf[i] = static_cast<int>(leaves.size());
        if (argument == own.defaults[i]) continue;
        given |= 1 << i;
        Index value = 0;
        switch (role) {
            case Method::array: writer.add_values(argument); break;
            case Method::option: writer.add_option(argument); break;
            case Method::op:
                PyUnicode_CheckExact(argument) ? writer.add_object(argument)
                                               : writer.add_op(argument);
                break;
            case Method::opaque: break;
            case Method::sizes:
                if (argument == Py_None) {
                    writer.add(none);
                    break;
                }
                if (PyIter_Check(argument))  // Both the planner and `bind` read it.
                    arguments[i] = held.emplace_back(checked(PySequence_List(argument))).ptr();
                if (PyList_CheckExact(arguments[i])) writer.add(list);
                else writer.add_type(arguments[i]);
                break;
            // Anything but a valid number is the wildcard, unless the plan has no use for it.
            case Method::dest:
            case Method::source: {
                const bool valid =
                    KeyWriter::read_index(argument, value) && value >= 0 && value < size;
                (role == Method::dest ? request.dest : request.source) = valid ? value : any_source;
                valid ? writer.add(integer) : writer.add_option(argument);
                break;
            }
            case Method::tag: {
                const bool valid = KeyWriter::read_index(argument, value) && value >= 0;
                request.tag = caller->tag ? caller->tag : valid ? value : tags::any;
                valid ? writer.add(integer) : writer.add_option(argument);
                break;
            }
            case Method::timeout:
                if (argument == Py_None) timeout = INFINITY;
                else if (!PyFloat_CheckExact(argument) ||
                         !((timeout = PyFloat_AS_DOUBLE(argument)) >= 0))
                    timeout = NAN;
                break;
        }
    }
    first_leaf[method->count] = static_cast<int>(leaves.size());
    if (std::isnan(timeout)) {
        timeout = context().timeout;
        timeout = nb::cast<double>(hook("seconds"));
    }
    writer.add(reinterpret_cast<std::uintptr_t>(method) << 8 | given), writer.add(context().site);
    return writer.complete ? writer.key | Key{1} << 63 : 0;
}

void Call::bind() {
    request.begin(plan->program, context().group);
    if (!plan->posts) request.dest = Request::nobody;
    if (!plan->takes) request.source = Request::nobody;
    Operands& operands = request.operands;
    for (const Plan::Input& input : plan->inputs) {
        const auto& elements = plan->program.operands[input.operand].elements;
        const int count = static_cast<int>(elements.size());
        Array* arrays = leaves.data() + first_leaf[input.argument];
        if (first_leaf[input.argument + 1] - first_leaf[input.argument] != count) throw Misfit{};
        if (!input.in_order) {
            const Array* given = std::exchange(arrays, operands.bump.take<Array>(count));
            for (int i = 0; i < count; ++i) arrays[i] = given[input.order[i]];
        }
        for (int i = 0; i < count; ++i) {
            if (arrays[i].itemsize != elements[i].itemsize) throw Misfit{};
            arrays[i].format = elements[i].format.get();
            if (input.at_least_1d && !arrays[i].ndim) arrays[i].ndim = 1;
        }
        Operand& operand = operands[input.operand];
        operand.arrays = arrays, operand.count = count, operand.given = true;
    }
    if (plan->sizes >= 0)
        operands.sizes = read_sizes(arguments[plan->sizes], plan->size_keys, context().group.size,
                                    operands.bump);
    if (!device_arrays.empty() && !request.started) ask_for_offer(*this);
    if (!plan->hooks.empty()) run_hooks(true, !offered);
    if (request.started && kept && !device_arrays.empty()) ask_for_offer(*this);
    request.prepare();
}

void Call::run_hooks(bool making, bool keeping) {
    for (const Plan::Hook& each : plan->hooks) {
        if (!(each.operand < 0 ? keeping : making)) continue;
        if (each.only_if_started && !request.started) continue;
        PyObject* given[most_parameters];
        for (std::size_t i = 0; i < each.arguments.size(); ++i)
            given[i] = arguments[each.arguments[i]];
        nb::object made = checked(
            PyObject_Vectorcall(each.function.ptr(), given, each.arguments.size(), nullptr));
        if (each.operand < 0) kept = std::move(made);
        else bind_made(*this, each.operand, std::move(made));
    }
}

}  // namespace mpicoll

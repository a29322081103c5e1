// Makes a finished call's result, or its error.
#include <cstdlib>

#include "bindings/engine/call.h"

namespace mpicoll {
namespace {

// Results are allocated without the GIL, so NumPy is told how to free and resize them (NEP 49).
PyDataMem_Handler result_memory = {
    "mpicoll",
    1,
    {nullptr, [](void*, std::size_t bytes) -> void* { return allocate_result(bytes); },
     [](void*, std::size_t count, std::size_t size) { return std::calloc(count, size); },
     [](void*, void* data, std::size_t bytes) { return std::realloc(data, bytes); },
     [](void*, void* data, std::size_t) { std::free(data); }}};

nb::object hand_over(Array& array, nb::handle dtype) {
    static PyObject* handler =
        checked(PyCapsule_New(&result_memory, "mem_handler", nullptr)).release().ptr();
    nb::object made =
        checked(PyArray_NewFromDescr(&PyArray_Type, as_dtype(unshared(dtype).release()), array.ndim,
                                     array.shape, nullptr, array.data, NPY_ARRAY_CARRAY, nullptr));
    auto* fields = reinterpret_cast<PyArrayObject_fields*>(made.ptr());
    fields->flags |= NPY_ARRAY_OWNDATA;
    Py_XSETREF(fields->mem_handler, Py_NewRef(handler));
    array.data = nullptr;
    return made;
}

nb::object value_of(Array& array, nb::handle dtype, int kind) {
    PyArray_Descr* type = as_dtype(dtype);
    if (kind == Form::python_scalar && type->type_num == NPY_DOUBLE)
        return checked(PyFloat_FromDouble(*reinterpret_cast<double*>(array.data)));
    if (kind == Form::python_scalar && type->type_num == NPY_LONG)
        return checked(PyLong_FromLong(*reinterpret_cast<long*>(array.data)));
    if (kind == Form::numpy_scalar && type->type_num < NPY_OBJECT)
        return checked(PyArray_Scalar(array.data, type, nullptr));
    nb::object made = hand_over(array, dtype);
    if (kind == Form::array) return made;
    PyArrayObject* found = as_array(made);
    if (kind == Form::python_scalar) return checked(PyArray_GETITEM(found, PyArray_BYTES(found)));
    return checked(PyArray_ToScalar(PyArray_DATA(found), found));
}

// One item for each array, as the caller arranged the arrays.
template <class Item>
nb::object arranged(const Form& form, Item item) {
    if (form.keys.is_none()) return item(0);
    nb::dict made;
    for (std::size_t i = 0; i < form.order.size(); ++i)
        made[nb::handle(PyTuple_GET_ITEM(form.keys.ptr(), i))] = item(form.order[i]);
    return made;
}

// The memory of an operand of bytes. What is made of it may keep it if it is a long result.
class Bytes {
  public:
    explicit Bytes(Operand& operand) : data_(operand.arrays->data) {
        if (!operand.owned || operand.arrays->count < kept_from) return;
        const nb::object owner =
            hand_over(*operand.arrays, checked(PyArray_DescrFromType(NPY_UINT8)));
        whole_ = checked(PyMemoryView_FromObject(owner.ptr()));
    }

    // `function` of a view of the next `bytes`.
    nb::object apply(nb::handle function, Index bytes) {
        const Index start = std::exchange(at_, at_ + bytes);
        if (whole_) return function(checked(PySequence_GetSlice(whole_.ptr(), start, at_)));
        const nb::object view = checked(PyMemoryView_FromMemory(data_ + start, bytes, PyBUF_READ));
        try {
            return checked(PyObject_CallOneArg(function.ptr(), view.ptr()));
        } catch (const nb::python_error&) {
            // A traceback may hold it.
            Py_XDECREF(PyObject_CallMethod(view.ptr(), "release", nullptr));
            PyErr_Clear();
            throw;
        }
    }

  private:
    static constexpr std::size_t kept_from = 64 << 10;  // As in mpicoll/_calls/pickles.py.

    char* data_;
    Index at_ = 0;
    nb::object whole_;
};

nb::object arrays_of(Call& call, const Result& result) {
    Operands& operands = call.request.operands;
    nb::object held;
    const Form& form =
        result.form ? *result.form : call.context().runtime.form_of(*operands.adopted, held);
    return arranged(form, [&](int i) -> nb::object {
        if (call.supplied) return call.supplied[i];
        return value_of(operands[result.index].arrays[i], form.dtypes[i], form.kinds[i]);
    });
}

nb::object build(Call& call, const Result& result) {
    Operands& operands = call.request.operands;
    const Match& match = call.request.match;
    const int size = call.context().group.size;
    switch (result.kind) {
        case Result::called:
        case Result::none: return nb::none();
        case Result::argument: return nb::borrow(call.arguments[result.index]);
        case Result::arrays: {
            nb::object made = arrays_of(call, result);
            return result.function.is_none() ? made : result.function(made);
        }
        case Result::received: {
            PyObject* out = call.arguments[result.cut];
            if (match.into_out) return nb::borrow(out);
            nb::object arrived = arrays_of(call, result);
            const bool device = operands.adopted->device;
            if (out == Py_None && !device) return arrived;
            const Span form = operands.adopted->form();
            return result.function(arrived, nb::bytes(form.data, form.bytes), nb::handle(out),
                                   call.kept ? call.kept : nb::none());
        }
        case Result::lengths:
            return arranged(*result.form, [&](int i) -> nb::object {
                nb::list lengths;
                for (int rank = 0; rank < size; ++rank)
                    lengths.append(operands.cut(result.cut).length(rank, i));
                return lengths;
            });
        case Result::bytes: {
            Operand& operand = operands[result.index];
            return Bytes(operand).apply(result.function, operand.arrays->wire_bytes());
        }
        case Result::pieces: {
            nb::list made;
            Bytes bytes(operands[result.index]);
            for (int rank = 0; rank < size; ++rank)
                made.append(bytes.apply(result.function, operands.cut(result.cut).length(rank, 0)));
            return made;
        }
        case Result::match:
            if (result.function.is_none()) return nb::int_(match.source);
            return result.function(match.source, match.tag);
        case Result::pair: break;
    }
    const nb::object first = build(call, result.parts[0]), second = build(call, result.parts[1]);
    if (!result.function.is_none()) return result.function(first, second);
    return nb::make_tuple(first, second);
}

[[gnu::noinline]] void record(Call& call) {
    Request& request = call.request;
    Trace& trace = *call.context().trace;
    std::size_t bytes = request.match.bytes;
    if (const int input = call.plan->counted; input >= 0)
        for (const Array& array : request.operands[input]) bytes += array.count * array.itemsize;
    const bool hidden = call.awaited == Clock::time_point();
    trace.add(
        {request.group->id, request.number, static_cast<std::int64_t>(bytes),
         seconds_of(request.entered), seconds_of(std::max(request.met, request.entered)),
         seconds_of(request.left), trace.site(call.method->name, call.place, request.algorithm),
         seconds_of(hidden ? request.left : call.awaited), request.group->rank, request.late});
}

}  // namespace

const Form& Runtime::form_of(const Description& description, nb::object& held) {
    constexpr std::size_t most_forms = 1024;
    if (const auto found = forms_.find(description.form_digest); found != forms_.end()) {
        held = found->second;
    } else {
        held = decode_(nb::bytes(description.form().data, description.form().bytes));
        if (forms_.size() >= most_forms) std::exchange(forms_, {});
        forms_[description.form_digest] = held;
    }
    return *nb::inst_ptr<Form>(held);
}

void Call::conclude() {
    end_promise();
    try {
        stop_watching();
        calls_completed += request.moves || request.collective();
        const bool wrong_kind =
            request.match.outcome == Match::other_kind && plan->result.kind != Result::match;
        if (error) return;
        if (request.fault.kind || wrong_kind) return void(error = hook("failure"));
        const Result& how = plan->result;
        if (!result)
            result =
                how.kind == Result::argument ? nb::borrow(arguments[how.index]) : build(*this, how);
        if (!originals.empty()) result = with_originals(std::move(result));
        if (request.timed) record(*this);
    } catch (nb::python_error& raised) {
        error = exception_of(raised);
    } catch (const std::bad_alloc&) {
        error = nb::handle(PyExc_MemoryError)();
    }
}

}  // namespace mpicoll

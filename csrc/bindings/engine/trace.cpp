#include "bindings/engine/trace.h"

namespace mpicoll {
namespace {

constexpr std::size_t most_sites = 1 << 16;

PyObject* own_prefixes = nullptr;  // Of the files whose frames are passed over.
PyObject* latest_outside = nullptr;

bool is_outside(PyCodeObject* code) {
    if (reinterpret_cast<PyObject*>(code) == latest_outside || !own_prefixes) return true;
    for (nb::handle prefix : nb::borrow<nb::tuple>(own_prefixes))
        if (PyUnicode_Tailmatch(code->co_filename, prefix.ptr(), 0, PY_SSIZE_T_MAX, -1) == 1)
            return false;
    Py_XSETREF(latest_outside, Py_NewRef(code));
    return true;
}

// A call that is repeated with nothing in between has one entry.
struct Past {
    PyObject *name, *code, *through;
    int offset, dest, source;
    std::uint64_t group;
    std::int64_t tag;
    std::uint64_t times;
};
constexpr std::size_t most_past = 64;
Past past[most_past];
std::size_t latest = 0;

nb::list history() {
    nb::list calls;
    for (std::size_t i = 1; i <= most_past; ++i) {
        const Past each = past[(latest + i) % most_past];
        if (!each.name) continue;
        calls.append(nb::make_tuple(nb::handle(each.name), each.group, each.dest, each.source,
                                    each.tag, Place{nb::borrow(each.code), each.offset}.describe(),
                                    each.times, nb::handle(each.through ? each.through : Py_None)));
    }
    return calls;
}

}  // namespace

void note_call(PyObject* name, std::uint64_t group, int dest, int source, std::int64_t tag) {
    nb::object through;
    Place place = Place::of_caller(&through);
    if (Past& last = past[latest]; last.offset == place.offset && last.code == place.code.ptr() &&
                                   last.name == name && last.group == group && last.dest == dest &&
                                   last.source == source && last.tag == tag)
        return void(++last.times);
    Past& next = past[latest = (latest + 1) % most_past];
    const nb::object forgotten[] = {nb::steal(next.code), nb::steal(next.through)};
    next = {name,
            place.code.release().ptr(),
            through.release().ptr(),
            place.offset,
            dest,
            source,
            group,
            tag,
            1};
}

Place Place::of_caller(nb::object* through) {
    Place place;
    for (nb::object held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); held;) {
        auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
        PyCodeObject* code = PyFrame_GetCode(frame);
        place = {nb::steal(reinterpret_cast<PyObject*>(code)), PyFrame_GetLasti(frame)};
        if (is_outside(code)) break;
        if (through) *through = place.code;
        held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
    return place;
}

nb::object Place::describe() const {
    if (!code) return nb::make_tuple("<unknown>", 0, "?");
    auto* found = reinterpret_cast<PyCodeObject*>(code.ptr());
    return nb::make_tuple(nb::handle(found->co_filename), PyCode_Addr2Line(found, offset),
                          nb::handle(found->co_name));
}

std::uint64_t Place::digest() const {
    if (!code) return 0;
    auto* found = reinterpret_cast<PyCodeObject*>(code.ptr());
    std::uint64_t digest = PyCode_Addr2Line(found, offset);
    for (Py_ssize_t i = PyUnicode_GET_LENGTH(found->co_filename); i--;) {
        const Py_UCS4 letter = PyUnicode_READ_CHAR(found->co_filename, i);
        if (letter == '/') break;  // Hosts may keep the program in different folders.
        digest = mix(digest, letter);
    }
    return digest;
}

std::uint32_t Trace::site(nb::handle call, const Place& place, int algorithm) {
    const auto address = [](nb::handle object) {
        return reinterpret_cast<std::uintptr_t>(object.ptr());
    };
    const std::uint64_t key =
        mix(mix(mix(address(call), algorithm), address(place.code)), place.offset);
    if (const auto found = sites_.find(key); found != sites_.end()) return found->second.number;
    const nb::object where = place.describe();
    const auto number = nb::cast<std::uint32_t>(site_(call, where[0], where[1], algorithm));
    if (sites_.size() >= most_sites) sites_.clear();
    sites_[key] = {nb::borrow(call), place.code, place.offset, number};
    return number;
}

void Trace::add(const Record& record) {
    ++count_;
    records_.append(reinterpret_cast<const char*>(&record), sizeof record);
    if (records_.size() >= most_ * sizeof record) full_();
}

nb::bytes Trace::take() {
    nb::bytes taken(records_.data(), records_.size());
    records_.clear();
    return taken;
}

void bind_traces(nb::module_& module) {
    nb::class_<Trace>(module, "Trace")
        .def(nb::init<nb::object, nb::object, std::size_t>())
        .def("add",
             [](Trace& trace, std::uint64_t group, std::int64_t number, std::int64_t bytes,
                double entered, double met, double left, std::uint32_t site, int rank, int peer) {
                 trace.add({group, number, bytes, entered, met, left, site, entered, rank, peer});
             })
        .def("count", &Trace::count)
        .def("take", &Trace::take);
    module.def("history", history);
    module.attr("note_call") =
        checked(PyCapsule_New(reinterpret_cast<void*>(note_call), "note_call", nullptr));
    module.def("pass_over", [](nb::tuple prefixes) { own_prefixes = prefixes.release().ptr(); });
}

}  // namespace mpicoll

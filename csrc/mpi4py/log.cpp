// The process's latest collectives, in which Python looks for the one where ranks parted.
#include "mpi4py/entry.h"

namespace mpicoll::mpi4py {
namespace {

struct Record {
    Summary summary;
    std::uint64_t link, unagreed;
    std::int64_t agreement;  // Its first, as the engine numbers them, or 0.
    const Entry* entry;
    PyObject* code;
    int offset, root;
};

constexpr std::size_t most_records = 2048;
Record records[most_records];
std::size_t written = 0;

Record* latest_of(const Link& link) {
    Record& found = records[link.record % most_records];
    return found.link == link.name && found.summary.number == link.number ? &found : nullptr;
}

}  // namespace

void Link::note(const Summary& summary, const Entry& entry, int root, PyFrameObject* frame) {
    Record& to = records[(record = written++) % most_records];
    PyObject* forgotten = to.code;
    PyObject* code = frame ? reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)) : nullptr;
    to = {summary, name, unagreed, 0, &entry, code, frame ? PyFrame_GetLasti(frame) : 0, root};
    Py_XDECREF(forgotten);
}

void Link::note_unagreed(const Summary& summary) {
    unagreed = mix(unagreed + 1, summary.kind);
    if (Record* latest = latest_of(*this)) latest->unagreed = unagreed;
}

void Link::note_agreement() {
    ++issued, last_agreed = number, unagreed = 0;
    if (Record* latest = latest_of(*this); latest && !latest->agreement) latest->agreement = issued;
}

// As `Call` in mpicoll/_mpi4py/log.py. They are copied first, since Python may run meanwhile.
Ref list_collectives(std::uint64_t name, std::size_t most) {
    std::vector<std::pair<Record, Ref>> found;
    for (std::size_t age = 1; age <= std::min(written, most_records) && found.size() < most; ++age)
        if (const Record& each = records[(written - age) % most_records]; each.link == name)
            found.emplace_back(each, borrow(each.code ? each.code : Py_None));
    Ref listed(PyList_New(0));
    for (auto at = found.rbegin(); at != found.rend(); ++at) {
        const Record& each = at->first;
        const Summary& summary = each.summary;
        auto* code = reinterpret_cast<PyCodeObject*>(each.code);
        using Word = unsigned long long;
        append(listed, Ref(Py_BuildValue(
                           "LKLKOiinKOi", (long long)summary.number, Word(summary.kind),
                           (long long)each.agreement, Word(each.unagreed), each.entry->name,
                           each.root, summary.op, summary.bytes, Word(summary.element),
                           (PyObject*)at->second, code ? PyCode_Addr2Line(code, each.offset) : 0)));
    }
    return listed;
}

// The names of the links in the log, the latest first.
Ref list_used() {
    Ref listed(PyList_New(0));
    std::unordered_set<std::uint64_t> seen;
    for (std::size_t age = 1; age <= std::min(written, most_records); ++age)
        if (const std::uint64_t name = records[(written - age) % most_records].link;
            seen.insert(name).second)
            append(listed, Ref(PyLong_FromUnsignedLongLong(name)));
    return listed;
}

}  // namespace mpicoll::mpi4py

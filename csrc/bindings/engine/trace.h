// Where in the user's program a call was made, and the records of traced calls.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "base/cpu.h"
#include "bindings/python.h"
// After Python's header has been configured.
#include "bindings/engine/history.h"

namespace mpicoll {

// Finding the line takes long, so a place is an instruction until somebody asks.
struct Place {
    // The innermost frame that is not mpicoll's. `through` gets the code that it has called, if
    // any.
    static Place of_caller(nb::object* through = nullptr);
    nb::object describe() const;   // As (file, line, function).
    std::uint64_t digest() const;  // Of the file's name and the line, the same in every process.

    nb::object code;
    int offset = 0;
};

class Trace {
  public:
    // As mpicoll/_runtime/trace_format.py describes it.
    struct [[gnu::packed]] Record {
        std::uint64_t group;
        std::int64_t number, bytes;
        double entered, met, left;
        std::uint32_t site;
        double awaited;
        std::int32_t rank, peer;
    };

    // `site(call, file, line, algorithm)` numbers a site, and `full()` takes the records.
    Trace(nb::object site, nb::object full, std::size_t most)
        : site_(std::move(site)), full_(std::move(full)), most_(most) {}

    std::uint32_t site(nb::handle call, const Place& place, int algorithm);
    void add(const Record& record);
    nb::bytes take();
    std::uint64_t count() const { return count_; }  // Of all records so far.

  private:
    struct Site {
        nb::object call, code;
        int offset;
        std::uint32_t number;
    };

    nb::object site_, full_;
    std::size_t most_;
    std::unordered_map<std::uint64_t, Site> sites_;
    std::string records_;
    std::uint64_t count_ = 0;
};

inline double seconds_of(Clock::time_point time) {
    return std::chrono::duration<double>(time.time_since_epoch()).count();
}

void bind_traces(nb::module_& module);

}  // namespace mpicoll

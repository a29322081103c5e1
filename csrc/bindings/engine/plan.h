// A plan: a program for the executor, how a call's arguments become its operands, and how its
// operands become the result.
#pragma once

#include <cstdint>
#include <vector>

#include "bindings/python.h"
#include "sched/program.h"

namespace mpicoll {

// What a result is made of: one array or scalar, or a dict of them.
struct Form {
    enum Kind { array, numpy_scalar, python_scalar };

    nb::object keys;         // A tuple, or None.
    std::vector<int> order;  // For each key, the number of its array.
    std::vector<nb::object> dtypes;
    std::vector<int> kinds;
};

struct Result {
    enum Kind {
        none,
        argument,  // Number `index`.
        arrays,    // Those of operand `index`, or `function` of them. The form may be a peer's.
        received,  // The same, or argument `cut` if the message has gone there.
        lengths,   // Those of `cut`.
        bytes,     // `function` of the memory of operand `index`.
        pieces,    // The same for each piece of `cut`.
        match,     // `function` of the source and the tag of a message, or else its source.
        called,    // What the callback gave.
        pair,      // The results of `parts`, or `function` of the two.
    };

    Kind kind;
    int index, cut;
    const Form* form;
    nb::object form_object, function;
    std::vector<Result> parts;
};

struct Plan {
    struct Input {
        int argument, operand;
        std::vector<int> order;  // For each array of the operand, its place in the caller's dict.
        bool at_least_1d;
        bool in_order = false;
    };
    // Python's part before the call. It gives an operand, or else something to keep for later.
    struct Hook {
        nb::object function;
        std::vector<int> arguments;
        int operand;
        bool only_if_started;
    };

    Program program;
    std::vector<Input> inputs;
    std::vector<Hook> hooks;
    int sizes = -1;                     // The argument, if the program uses it.
    nb::object size_keys;               // If that is a dict, its keys in the order of the arrays.
    int counted = -1;                   // The operand whose bytes a trace counts.
    bool posts = false, takes = false;  // Whether it uses the call's `dest`, and its `source`.
    Result result;
    nb::object source;  // What Python keeps with it.
};

// A digest of 64 bits. Two of the few hundred keys in a cache are as good as never equal by chance.
using Key = std::uint64_t;

class PlanCache {
  public:
    // Null if there is none.
    PyObject* find(Key key) {
        Entry& entry = slot_for(key);
        entry.used = added_;
        return entry.plan.ptr();
    }
    void add(Key key, nb::object plan);
    void clear();
    // A number that stands for objects of this type that are equal to this one, or 0 if it has no
    // hash. A callable without one stands for itself. A number is never used again.
    std::uint64_t number_of(PyObject* object);

    std::uint64_t misses = 0;
    bool replans = false;  // For tests: on every hit too, so that Python can compare.

  private:
    static constexpr std::size_t most_plans = 512, slots = 4 * most_plans, lately = most_plans / 8;
    struct Entry {
        Key key = 0;
        nb::object plan;
        std::size_t used = 0;  // How many plans had been added by then.
    };

    Entry& slot_for(Key key) {
        std::size_t at = key % slots;
        while (table_[at].key && table_[at].key != key) at = (at + 1) % slots;
        return table_[at];
    }

    std::vector<Entry> table_{slots};
    std::size_t size_ = 0, added_ = 0;
    nb::dict strings_, objects_;  // Each with its type and its number.
    std::uint64_t numbered_ = 0;
};

void bind_plans(nb::module_& module);

}  // namespace mpicoll

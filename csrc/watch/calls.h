// What is known of each watched call.
#pragma once

#include <cstdint>

namespace mpicoll::watch {

enum class Kind {
    none,
    message,
    persistent,
    probe,
    wait,
    test,
    start,
    release,
    collective,
    neighborhood,  // A collective that needs only some of its ranks.
    among_some,    // It makes a communicator, and is no collective of the one that it is given.
};

enum class Call : std::uint8_t {
    none,
    Finalize,
#define CALL(name, count, kind, roles) name,
#define SIZED CALL
#include "watch/calls.inc"
#undef CALL
    end
};
inline constexpr int call_count = static_cast<int>(Call::end);

struct Signature {
    // The place of the parameter with this role, or -1.
    constexpr int at(char role) const {
        for (int place = 0; roles[place]; ++place)
            if (roles[place] == role) return place;
        return -1;
    }
    constexpr bool has(char role) const { return at(role) >= 0; }

    const char* name;
    Kind kind;
    const char* roles;
};

inline constexpr Signature signatures[] = {
    {"", Kind::none, ""},
    {"MPI_Finalize", Kind::none, ""},
#define CALL(name, count, kind, roles) {"MPI_" #name, Kind::kind, roles},
#include "watch/calls.inc"
#undef CALL
#undef SIZED
};

constexpr const Signature& signature(Call call) { return signatures[static_cast<int>(call)]; }

}  // namespace mpicoll::watch

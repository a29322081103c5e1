// The names by which the program calls MPI.
//
// Callers such as mpi4py ask whether the forms for large counts exist, so those must be missing
// where MPI lacks them. In the lazy library they are therefore chosen as each caller is loaded.
// That does not work for callers that are loaded along with it, so the eager one, which always has
// them, serves where the process has them from its start.
#include "watch/intercept.h"

#define PARAMETERS_1(type) type a
#define PARAMETERS_2(type) PARAMETERS_1(type), type b
#define PARAMETERS_3(type) PARAMETERS_2(type), type c
#define PARAMETERS_4(type) PARAMETERS_3(type), type d
#define PARAMETERS_5(type) PARAMETERS_4(type), type e
#define PARAMETERS_6(type) PARAMETERS_5(type), type f
#define PARAMETERS_7(type) PARAMETERS_6(type), type g
#define PARAMETERS_8(type) PARAMETERS_7(type), type h
#define PARAMETERS_9(type) PARAMETERS_8(type), type i
#define PARAMETERS_10(type) PARAMETERS_9(type), type j
#define PARAMETERS_12(type) PARAMETERS_10(type), type k, type l

namespace mpicoll::watch {

template <Call call, bool large, class... Words>
[[gnu::always_inline]] inline int intercept(const void* caller, Words... words) {
    return Interception<call, large, Words...>::run(caller, words...);
}

#define DEFINE(symbol, name, count, large)                                                      \
    int symbol(PARAMETERS_##count(Word)) {                                                      \
        return intercept<Call::name, large>(__builtin_return_address(0), PARAMETERS_##count()); \
    }

#define CALL(name, count, kind, roles)        \
    static_assert(sizeof roles == count + 1); \
    MPICOLL_EXPORT DEFINE(MPI_##name, name, count, false)

#ifdef MPICOLL_LAZY
#define SIZED(name, count, kind, roles)                                               \
    CALL(name, count, kind, roles)                                                    \
    static DEFINE(large_##name, name, count, true) extern "C" decltype(&large_##name) \
    choose_##name() {                                                                 \
        return has_large_counts() ? large_##name : nullptr;                           \
    }                                                                                 \
    MPICOLL_EXPORT int MPI_##name##_c(PARAMETERS_##count(Word))                       \
        __attribute__((ifunc("choose_" #name)));
#else
#define SIZED(name, count, kind, roles) \
    CALL(name, count, kind, roles)      \
    MPICOLL_EXPORT DEFINE(MPI_##name##_c, name, count, true)
#endif

#include "watch/calls.inc"

}  // namespace mpicoll::watch

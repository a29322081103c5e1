// Runs CUDA kernels with one-dimensional grids on the host: blocks in turn, threads as fibres.
// Blocks and threads run from the last to the first, since a GPU promises no order.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <type_traits>

#define __global__
#define __device__
#define __forceinline__ inline
#define __builtin_assume(condition)
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) alignas(n)

struct Dimension {
    unsigned x;
};
static Dimension threadIdx, blockIdx, blockDim, gridDim;

static inline unsigned __umulhi(unsigned a, unsigned b) {
    return static_cast<unsigned long long>(a) * b >> 32;
}

static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}

namespace shim {

constexpr unsigned most_threads = 1024, stack_bytes = 64 * 1024;

struct Fibre {
    jmp_buf resume;
    bool made, finished;
};
static Fibre fibres[most_threads];
static jmp_buf scheduler;
static void (*body)(void*);
static void* closure;
static bool on_fibre;

[[noreturn]] static void diverged() {
    std::fputs("double: only some threads of a block reached __syncthreads\n", stderr);
    std::abort();
}

static void pause() {
    if (!_setjmp(fibres[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void fibre_main() {
    for (;;) {
        body(closure);
        fibres[threadIdx.x].finished = true;
        pause();
    }
}

// Runs a thread up to its next barrier, and says whether it has finished instead.
static bool step(unsigned thread) {
    Fibre& fibre = fibres[threadIdx.x = thread];
    fibre.finished = false;
    on_fibre = true;
    if (!_setjmp(scheduler)) {
        if (fibre.made) _longjmp(fibre.resume, 1);
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {};
        context.uc_stack.ss_sp = std::malloc(stack_bytes);
        context.uc_stack.ss_size = stack_bytes;
        makecontext(&context, fibre_main, 0);
        fibre.made = true;
        setcontext(&context);
    }
    on_fibre = false;
    return fibre.finished;
}

static void run_block() {
    const unsigned last = blockDim.x - 1;
    bool finished = step(last);
    if (finished) {  // no barriers, so the others need no fibres
        for (threadIdx.x = last; threadIdx.x--;) body(closure);
        return;
    }
    for (;; finished = step(last)) {
        for (unsigned thread = last; thread--;)
            if (step(thread) != finished) diverged();
        if (finished) return;
    }
}

template <class... Parameters>
int launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, unsigned count,
           const char** values, const std::size_t* sizes) {
    if (count != sizeof...(Parameters)) return 1;
    std::tuple<std::remove_cv_t<Parameters>...> arguments;
    bool fits = true;
    unsigned i = 0;
    auto load = [&](auto& argument) {
        fits = fits && sizes[i] == sizeof argument;
        if (fits) std::memcpy(&argument, values[i++], sizeof argument);
    };
    std::apply([&](auto&... each) { (load(each), ...); }, arguments);
    if (!fits) return 1;
    auto call = [&] { std::apply(kernel, arguments); };
    closure = &call;
    body = [](void* callable) { (*static_cast<decltype(call)*>(callable))(); };
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;) run_block();
    return 0;
}

}  // namespace shim

static void __syncthreads() {
    if (!shim::on_fibre) shim::diverged();
    shim::pause();
}

#define SHIM_ENTRY(name)                                                          \
    extern "C" int shim_##name(unsigned blocks, unsigned threads, unsigned count, \
                               const char** values, const std::size_t* sizes) {   \
        return shim::launch(name, blocks, threads, count, values, sizes);         \
    }

// The library's life, from its loading to MPI_Finalize, and what Python may ask of it.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "watch/monitor.h"
#include "watch/post.h"
#include "watch/state.h"
#include "watch/tasks.h"

namespace mpicoll::watch {
namespace {

int stderr_fd = STDERR_FILENO;
void (*on_start)() = nullptr;
bool starting = false;  // Another tool's MPI_Init may call MPI_Init_thread.

// `mpicoll run` has added this library to LD_PRELOAD. Child processes get that as it was.
[[gnu::constructor]] void step_aside() {
    Dl_info self;
    const char* list = std::getenv("LD_PRELOAD");
    const char* own =
        list && dladdr(&on_start, &self) ? std::strstr(list, self.dli_fname) : nullptr;
    if (!own) return;
    const char* after = own + std::strlen(self.dli_fname);
    char* rest = nullptr;
    if (own == list && !*after) unsetenv("LD_PRELOAD");
    else if (own == list) setenv("LD_PRELOAD", after + 1, true);
    else if (asprintf(&rest, "%.*s%s", static_cast<int>(own - list - 1), list, after) >= 0)
        setenv("LD_PRELOAD", rest, true), std::free(rest);
    if (int fd; std::sscanf(self.dli_fname, "/proc/self/fd/%d", &fd) == 1)
        fcntl(fd, F_SETFD, FD_CLOEXEC);
}

void give_reason(const char* reason) {
    dprintf(stderr_fd, "mpicoll: waits in compiled code are not watched: %s\n", reason);
}

// It was the first attribute of MPI_COMM_SELF, so all other libraries have had their last words.
int on_finalize(Word, int, void*, void*) {
    if (!watching) return 0;
    Thread* thread = this_thread();
    if (thread) thread->block(Call::Finalize);
    monitor::finish();
    watching = false;
    return 0;
}

void begin_watching() {
    static int finalizing_key = 0;
    if (!mpi.load()) return give_reason("this MPI's binary interface is not known");
    add_world();
    mpi.notify(mpi.self, finalizing_key, on_finalize);
    pthread_atfork(nullptr, nullptr, [] { watching = false; });
    const Lock held;
    if (const char* reason = monitor::start()) give_reason(reason);
    tasks::after_mpi_has_started();
    watching = true;
}

template <class... Words>
int start_mpi(const char* name, const void* caller, Words... words) {
    void* next = find_next(name, caller);
    const auto real = reinterpret_cast<int (*)(Words...)>(next);
    if (!real) return 1;  // The caller has only asked whether there is an MPI.
    if (starting || !is_backed_by_mpi(next)) return real(words...);
    starting = true;
    tasks::before_mpi_starts();
    if (const int error = real(words...)) return error;
    begin_watching();
    if (on_start) on_start();
    return 0;
}

}  // namespace

MPICOLL_EXPORT int MPI_Init(Word count, Word arguments) {
    return start_mpi("MPI_Init", __builtin_return_address(0), count, arguments);
}

MPICOLL_EXPORT int MPI_Init_thread(Word count, Word arguments, Word wanted, Word given) {
    return start_mpi("MPI_Init_thread", __builtin_return_address(0), count, arguments, wanted,
                     given);
}

MPICOLL_EXPORT int MPI_Finalize() {
    void* next = find_next("MPI_Finalize", __builtin_return_address(0));
    if (watching && is_backed_by_mpi(next)) monitor::hand_over();
    return next ? reinterpret_cast<int (*)()>(next)() : 1;
}

// For _mpi4py/site/_mpicoll_watch.py. The lists last.

MPICOLL_EXPORT void mpicoll_watch_attach(char* const* judge, char* const* environment, int reports,
                                         int stack_signal, int stack_fd, double timeout) {
    const Lock held;
    stderr_fd = reports, monitor::timeout = timeout;
    monitor::judge.configure(judge, environment, reports);
    tasks::use_for_stacks(stack_signal, stack_fd);
}

MPICOLL_EXPORT void mpicoll_watch_on_start(void (*callback)()) { on_start = callback; }

// Null unless the call is watched.
MPICOLL_EXPORT void* mpicoll_watch_own(const char* name) {
    Dl_info own, other;
    void* found = dlsym(RTLD_DEFAULT, name);
    if (!found) return dlerror(), nullptr;
    const bool known = dladdr(&on_start, &own) && dladdr(found, &other);
    return known && own.dli_fbase == other.dli_fbase ? found : nullptr;
}

// For _diagnosis/preloaded.py, which describes them.

MPICOLL_EXPORT bool mpicoll_watch_is_watching() { return watching; }

MPICOLL_EXPORT bool mpicoll_watch_saw_start() { return starting; }

MPICOLL_EXPORT int mpicoll_watch_stderr() { return stderr_fd; }

MPICOLL_EXPORT void* mpicoll_watch_next(const char* name) { return find_next(name, nullptr); }

MPICOLL_EXPORT void mpicoll_watch_connect(const void* in_mpi4py, const std::uint64_t* progress,
                                          void (*mark_helper_thread)()) {
    const Lock held;
    python = {reinterpret_cast<Word>(in_mpi4py), 0, progress, mark_helper_thread};
    dl_iterate_phdr(
        [](dl_phdr_info* file, std::size_t, void*) {
            Word code = 0, code_bytes = 0;
            bool is_it = false;
            for (int i = 0; i < file->dlpi_phnum; ++i) {
                const ElfW(Phdr) & part = file->dlpi_phdr[i];
                const Word start = file->dlpi_addr + part.p_vaddr;
                if (part.p_type != PT_LOAD) continue;
                is_it |= python.checked_from - start < part.p_memsz;
                if (part.p_flags & PF_X) code = start, code_bytes = part.p_memsz;
            }
            if (is_it) python.checked_from = code, python.checked_bytes = code_bytes;
            return int{is_it};
        },
        nullptr);
}

MPICOLL_EXPORT const char* mpicoll_watch_label(Word handle) {
    const Comm* comm = watching ? find_comm(mpi.handle(handle)) : nullptr;
    return comm ? comm->label : "";
}

MPICOLL_EXPORT void mpicoll_watch_end_set_up(Word handle) {
    if (Comm* comm = watching ? find_comm(mpi.handle(handle)) : nullptr)
        comm->set_up = comm->issued;
}

MPICOLL_EXPORT void mpicoll_watch_ignore(Word handle) {
    if (Comm* comm = watching ? find_comm(mpi.handle(handle)) : nullptr) comm->ignored = true;
}

MPICOLL_EXPORT const char* mpicoll_watch_count(int call, std::uint64_t* count) {
    if (call < 0 || call >= call_count) return nullptr;
    *count = 0;
    for (int index = 0; index < threads_used; ++index) *count += threads[index].calls[call];
    return signatures[call].name;
}

// `wait` is null once the wait is over, and empty while it is as before.
MPICOLL_EXPORT void mpicoll_watch_publish(const char* wait, bool blocks, bool moved) {
    Thread* thread = watching ? this_thread() : nullptr;
    if (!thread) return;
    if (!wait || *wait) {
        const Lock held;
        std::free(thread->published);
        thread->published = wait ? strdup(wait) : nullptr, thread->published_blocks = blocks;
    }
    thread->polled = Call::none, thread->polls.add();
    if (moved) thread->progress.add();
    monitor::serve();
}

}  // namespace mpicoll::watch

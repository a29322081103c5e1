#include "watch/tasks.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace mpicoll::watch::tasks {
namespace {

template <int most>
struct List {
    void add(int task) {
        if (count < most) tasks[count++] = task;
    }
    bool has(int task) const { return std::find(tasks, tasks + count, task) < tasks + count; }

    int tasks[most], count;
};
List<4096> earlier;
List<64> of_mpi;

int stack_signal = 0, stack_fd = -1;
struct sigaction stack_action;

// Whether the signal is in the thread's mask of that name.
bool lists_signal(const char* status, const char* mask) {
    const char* line = std::strstr(status, mask);
    return line && std::strtoull(line + std::strlen(mask), nullptr, 16) >> (stack_signal - 1) & 1;
}

// A signal is blocked while its handler runs.
bool is_handling(int task) {
    char status[8192];
    read_file(task, "status", status, sizeof status);
    return lists_signal(status, "SigPnd:") || lists_signal(status, "SigBlk:");
}

}  // namespace

void before_mpi_starts() {
    for_each([](int task) { earlier.add(task); });
}

void after_mpi_has_started() {
    for_each([](int task) {
        if (!earlier.has(task)) of_mpi.add(task);
    });
}

bool is_mpis(int task) { return of_mpi.has(task); }

double cpu_seconds_of_mpis() {
    double sum = 0;
    for (int i = 0; i < of_mpi.count; ++i) sum += cpu_seconds(of_mpi.tasks[i]);
    return sum;
}

double seconds_on(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// The number of a thread's clock, as Linux forms it.
double cpu_seconds(int task) { return seconds_on(~static_cast<unsigned>(task) << 3 | 6); }

void read_file(int task, const char* name, char* text, std::size_t room) {
    char path[64];
    std::snprintf(path, sizeof path, "/proc/self/task/%d/%s", task, name);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    text[fd < 0 ? 0 : std::max<ssize_t>(read(fd, text, room - 1), 0)] = 0;
    if (fd >= 0) close(fd);
}

Sleep sleep_of(int task) {
    char text[256];
    long call;
    unsigned long operation, limit;
    read_file(task, "syscall", text, sizeof text);
    if (std::sscanf(text, "%ld %*x %lx %*x %lx", &call, &operation, &limit) != 3) return {};
    if (call != SYS_futex) return {false, false, call == SYS_clock_nanosleep && operation};
    const unsigned long command = operation & FUTEX_CMD_MASK;
    const bool waits = command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET;
    return {waits, waits && operation & FUTEX_PRIVATE_FLAG && !limit, waits};
}

void use_for_stacks(int signal, int fd) {
    stack_signal = signal, stack_fd = fd;
    sigaction(signal, nullptr, &stack_action);
}

// The thread writes its own stack, so this needs no GIL, which compiled code may be holding.
char* python_stack(int task) {
    struct sigaction now;
    if (!stack_signal || sigaction(stack_signal, nullptr, &now) ||
        now.sa_handler != stack_action.sa_handler || is_handling(task))
        return nullptr;
    const off_t start = lseek(stack_fd, 0, SEEK_CUR);
    if (start < 0 || syscall(SYS_tgkill, getpid(), task, stack_signal)) return nullptr;
    // A thread that is not Python's writes nothing.
    off_t bytes = 0;
    for (int naps = 0, idle = 0; naps < 1000 && idle < (bytes ? 2 : 30); ++naps) {
        usleep(1000);
        idle = is_handling(task) ? 0 : idle + 1;
        bytes = std::max<off_t>(lseek(stack_fd, 0, SEEK_CUR) - start, 0);
    }
    char* text = static_cast<char*>(std::calloc(bytes + 1, 1));
    if (text && pread(stack_fd, text, bytes, start) < 0) *text = 0;
    lseek(stack_fd, 0, SEEK_SET);
    return text;
}

}  // namespace mpicoll::watch::tasks

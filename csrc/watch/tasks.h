// What the kernel, and Python's fault handler, tell of this process's threads.
#pragma once

#include <dirent.h>
#include <time.h>

#include <cstddef>
#include <cstdlib>

namespace mpicoll::watch::tasks {

template <class Visit>
void for_each(Visit visit) {
    DIR* folder = opendir("/proc/self/task");
    if (!folder) return;
    while (const dirent* entry = readdir(folder))
        if (const int task = std::atoi(entry->d_name)) visit(task);
    closedir(folder);
}

// The threads that start between these two calls are MPI's own, or the monitor.
void before_mpi_starts();
void after_mpi_has_started();
bool is_mpis(int task);
double cpu_seconds_of_mpis();

double seconds_on(clockid_t clock);
double cpu_seconds(int task);
// One of the thread's files in /proc, which is empty if it cannot be read.
void read_file(int task, const char* name, char* text, std::size_t room);

// Whether it sleeps on a lock or a condition, and whether only this process can end that.
struct Sleep {
    bool on_lock, for_ever;
    bool resumable;  // A signal does not cut it short.
};
Sleep sleep_of(int task);

// Python's fault handler has been told to write a thread's stack to this file, at this signal.
void use_for_stacks(int signal, int fd);
// That text, which the caller frees, or null.
char* python_stack(int task);

}  // namespace mpicoll::watch::tasks

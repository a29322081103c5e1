#pragma once

#include <signal.h>

#include <thread>
#include <utility>

namespace mpicoll {

// Starts a thread that leaves all signals to the program's own threads.
template <typename Body>
std::thread start_deaf(Body body) {
    struct Blocked {
        Blocked() {
            sigset_t all;
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &before);
        }
        ~Blocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
        sigset_t before;
    } blocked;
    return std::thread(std::move(body));
}

}  // namespace mpicoll

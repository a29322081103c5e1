#include "watch/judge.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace mpicoll::watch {

void Judge::configure(char* const* command, char* const* environment, int stderr_fd) {
    command_ = command, environment_ = environment, stderr_fd_ = stderr_fd;
}

bool Judge::start(const char* first_line) {
    int ends[2];
    if (!command_ || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return false;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, stderr_fd_, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, stderr_fd_, STDERR_FILENO);
    if (const int error =
            posix_spawn(&pid_, *command_, &actions, nullptr, command_, environment_)) {
        dprintf(stderr_fd_, "mpicoll: all ranks wait, and %s cannot be started to look: %s\n",
                *command_, std::strerror(error));
        pid_ = 0, command_ = nullptr;
    }
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    fd_ = ends[0], filled_ = taken_ = 0;
    pid_ ? tell(first_line) : void(close(fd_));
    return pid_;
}

void Judge::tell(const char* line) {
    for (const char* text : {line, "\n"}) {
        for (std::size_t left = std::strlen(text); pid_ && left;) {
            const ssize_t sent = send(fd_, text, left, MSG_NOSIGNAL);
            if (sent < 0 && errno != EINTR) return;
            if (sent > 0) text += sent, left -= sent;
        }
    }
}

char* Judge::hear() {
    while (pid_) {
        char* line = heard_ + taken_;
        if (void* end = filled_ ? std::memchr(line, '\n', filled_ - taken_) : nullptr) {
            *static_cast<char*>(end) = 0, taken_ = static_cast<char*>(end) + 1 - heard_;
            return line;
        }
        if (filled_ == room_) {
            void* more = std::realloc(heard_, 2 * room_ + 4096);
            if (!more) break;
            heard_ = static_cast<char*>(more), room_ = 2 * room_ + 4096;
        }
        const ssize_t got = recv(fd_, heard_ + filled_, room_ - filled_, MSG_DONTWAIT);
        if (got < 0 && errno == EAGAIN) return nullptr;
        if (got <= 0) break;
        filled_ += got;
    }
    return stop(), nullptr;
}

// It ends when its input does.
void Judge::stop() {
    if (!pid_) return;
    shutdown(fd_, SHUT_RDWR), close(fd_), waitpid(pid_, nullptr, 0);
    pid_ = 0;
}

}  // namespace mpicoll::watch

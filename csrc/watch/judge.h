// The process that reads the ranks' records and reports: mpicoll/_diagnosis/judge.py.
//
// It is a process of its own because a rank that waits in compiled code may be holding the GIL.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace mpicoll::watch {

class Judge {
  public:
    // Both lists end with null, and last.
    void configure(char* const* command, char* const* environment, int stderr_fd);
    bool start(const char* first_line);
    bool is_running() const { return pid_; }
    int fd() const { return pid_ ? fd_ : -1; }

    void tell(const char* line);
    // Its next whole line, which lasts until the next call, or null. This notices its end.
    char* hear();
    void stop();

  private:
    char *const *command_, *const *environment_;
    int stderr_fd_, fd_;
    pid_t pid_;
    char* heard_;
    std::size_t room_, filled_, taken_;
};

}  // namespace mpicoll::watch

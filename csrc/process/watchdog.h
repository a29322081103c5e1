// Threads that end the process. They never take the GIL, which MPI_Init holds throughout.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace mpicoll {

// Writes `message` to stderr and exits with `status`, unless destroyed within `seconds`.
class Watchdog {
  public:
    Watchdog(double seconds, std::string message, int status);
    ~Watchdog();

  private:
    std::mutex mutex_;
    std::condition_variable changed_;
    bool cancelled_ = false;
    std::thread thread_;
};

// Waits, in the background, for one verdict on the socket `fd`: a status byte and then
// text up to the end of the stream. Status 0 ends the watch. Any other ends the process with that
// text; a stream that ends without a verdict does so with `lost`.
void watch_lifeline(int fd, std::string lost);

}  // namespace mpicoll

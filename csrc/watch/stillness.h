// Whether this process is standing still: it waits or polls, and nothing completes.
#pragma once

#include "watch/state.h"

namespace mpicoll::watch {

class Stillness {
  public:
    // `elapsed` is the time since the previous look.
    void look(double elapsed);
    bool is_polling(const Thread& thread) const { return seen_[&thread - threads].polling > 0; }

    double seconds;
    std::uint64_t epoch;  // It changes whenever the process moves.
    // Of its threads.
    bool polls, in_mpi;
    bool transfers_file;
    std::uint64_t collective;  // Stands for the one that it waits in, if it does nothing else.
    double longest_call;       // Seconds for which one has been in the same call of MPI's.

  private:
    struct Seen {
        std::uint64_t progress, polls;
        double polling;  // Seconds for which it still counts as that.
        double blocked;
        // At the start of the window.
        std::uint64_t first_polls;
        double first_cpu;
    };

    bool waits(const Thread& thread) const;
    bool is_computing(double elapsed);

    Seen seen_[most_threads];
    std::uint64_t progress_;
    double window_, first_cpu_;
};

}  // namespace mpicoll::watch

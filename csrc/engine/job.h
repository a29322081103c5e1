// The data movement of one collective on one rank: tasks that each advance a step at a time.
//
// No task blocks, and they take turns. So a job cannot deadlock, a step's bytes are still in the
// cache when the next task reads them, and the job can stop at any moment and be resumed.
#pragma once

#include <cstddef>
#include <vector>

#include "copy/copy.h"
#include "engine/direct.h"
#include "engine/fold.h"
#include "engine/habits.h"
#include "engine/ring.h"
#include "engine/stream.h"

namespace mpicoll {

// A copy between two arrays of one shape, which owns its description.
struct LocalCopy {
    char* dst;
    const char* src;
    std::size_t itemsize;
    std::vector<std::ptrdiff_t> shape, dst_strides, src_strides;
};

// An operand of a fold: bytes that arrive on a ring, or that can be read where they are.
struct Source {
    Source(Reader& ring) : ring(&ring) {}
    Source(const char* data) : data(data) {}

    Reader* ring = nullptr;
    const char* data = nullptr;
};

// A job has at most one. Its result goes to all of `outs`, and to `forward` if there is one.
struct Combine {
    Reducer reducer;
    std::size_t bytes = 0;
    std::vector<Source> sources;
    std::vector<char*> outs;  // This rank's own, and then any in its peers' arenas.
    Writer* forward = nullptr;
    // `outs` get the first source instead of the result.
    bool exclusive = false;
    // `outs` overwrite what the job's first send reads, and so must stay behind it.
    bool behind_send = false;
};

class Job {
  public:
    enum class State { finished, advanced, stuck };

    Job(int ranks, bool crowded);

    // `written` is the size of the whole result, which decides how it uses the caches.
    void begin(std::size_t written);
    void send(Writer& ring, Stream from);
    void receive(Reader& ring, Stream into);
    void copy(char* dst, const char* src, std::size_t bytes);
    void copy(const LocalCopy& copy, std::ptrdiff_t dst_shift, std::ptrdiff_t src_shift);
    Combine& combine(const Reducer& reducer, std::size_t bytes);

    bool finished() const { return unfinished_ == 0; }
    // Whether the first send, and the first receive, are unfinished.
    bool sending() const;
    bool receiving() const { return !receives_.empty() && receives_[0].left; }
    // Works until the job is finished, or has waited or worked for long enough that the caller
    // should look at signals and deadlines.
    State run();

  private:
    template <class End>
    struct Transfer {
        End* ring;
        Stream stream;
        std::size_t left, step;

        std::size_t done() const { return stream.bytes() - left; }
    };
    // A swap that may leave its ring.
    struct LongSwap {
        DirectSwap* direct;
        Transfer<Writer>* send;
        Transfer<Reader>* receive;
    };
    struct RunCopy {
        char* dst;
        const char* src;
        std::size_t left;
    };
    struct BoxCopy {
        const LocalCopy* copy;
        char* dst;
        const char* src;
        std::ptrdiff_t rows_left, step;
    };

    // A send that writes over each block of a swap ring as soon as that has been read.
    struct Refill {
        Transfer<Writer>* task;
        char* ring;
        const char* from;
    };

    void begin_long_swaps();
    template <class End>
    void start_over(Transfer<End>& task);
    bool pass();
    std::size_t step(const LongSwap& task);
    std::size_t step(Transfer<Writer>& task);
    std::size_t step(Transfer<Reader>& task, std::size_t index);
    std::size_t step(RunCopy& task);
    std::size_t step(BoxCopy& task);
    std::size_t step(Combine& task);
    bool add_refill(std::size_t index, const Reader& ring, std::size_t bytes);
    template <class Consume>
    void consume(char* out, const char* in, std::size_t bytes, Consume block);
    void copy_in_blocks(char* dst, const char* src, std::size_t bytes);
    void pass_refills(std::size_t bytes);
    void deliver(const char* result, std::size_t bytes);

    const bool crowded_;
    const Habits habits_;
    std::vector<StoreChoice> deliveries_;  // By place in a Combine's `outs`.
    Stores stores_ = Stores::cached;
    bool fetching_ = false, begun_ = false;
    std::size_t pace_ = 0;  // The latest direct read, which local copies keep up with.
    std::vector<Transfer<Writer>> sends_;
    std::vector<Transfer<Reader>> receives_;
    std::vector<LongSwap> long_swaps_;
    std::vector<RunCopy> runs_;
    std::vector<BoxCopy> boxes_;
    Combine combine_;
    std::vector<const char*> operands_;
    std::vector<Refill> refills_;
    std::size_t written_ = 0, combined_ = 0, unfinished_ = 0, worked_ = 0;
};

}  // namespace mpicoll

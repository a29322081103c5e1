// The memory that the ranks of a node share: one file, which grows and is mapped as it is needed.
//
// It starts with an entry for each rank. The rest is windows, which a rank claims, is the first to
// touch, so that they lie in its own NUMA domain, and cuts into blocks. A block has one owner, who
// lends it to peers by telling them its name, and uses it again once they have all let go.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/cpu.h"
#include "transport/shm/doorbell.h"

namespace mpicoll {

// Two lines wide, because processors fetch lines in pairs.
struct alignas(2 * line) Counter {
    std::uint64_t get() const { return value.load(std::memory_order_acquire); }
    void set(std::uint64_t count) { value.store(count, std::memory_order_release); }

    std::atomic<std::uint64_t> value;
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

// A block's offset in the file, plus the exponent of its size, which is a power of two. 0 is none.
using Block = std::uint64_t;
inline std::size_t size_of(Block block) { return std::size_t{1} << (block & 63); }

// This process's mappings of a file.
class SharedFile {
  public:
    explicit SharedFile(int fd);  // It keeps a duplicate.
    SharedFile(const SharedFile&) = delete;
    ~SharedFile();

    char* map(std::uint64_t offset, std::size_t bytes);
    // Makes sure of the memory, which a full /dev/shm would otherwise refuse with SIGBUS.
    void reserve(std::uint64_t offset, std::size_t bytes);
    std::size_t mapped_bytes();

  private:
    int fd_;
    std::mutex lock_;
    std::map<std::uint64_t, std::pair<char*, std::size_t>> mappings_;
};

class Pool {
  public:
    struct Member {
        Doorbell bell;
        Counter queues;  // How many entries of `queue_from` have been filled.
        // For reading this rank's memory. Across namespaces a pid can mean another process, so the
        // reader first looks for a random token.
        pid_t pid;
        const std::uint64_t* token_address;
        std::uint64_t token;
    };

    // The file starts out empty, or as other ranks of the same `size` have left it.
    Pool(std::shared_ptr<SharedFile> file, int rank, int size);

    const int local_rank, size;

    Member& member(int index) const {
        return *reinterpret_cast<Member*>(members_ + index * member_bytes_);
    }
    // The block of the queue from one local rank to another, once there is one.
    std::atomic<Block>& queue(int from, int to) const {
        return reinterpret_cast<std::atomic<Block>*>(&member(to) + 1)[from];
    }

    // A block of at least this size, with whatever its last user left in it.
    Block take(std::size_t bytes);
    // A block that has never been used, and so is zero.
    Block take_new(std::size_t bytes);
    void give_back(Block block) { free_[block & 63].push_back(block); }

    char* at(Block block) {
        const std::size_t index = block / window;
        char* start = index < windows_.size() ? windows_[index] : nullptr;
        return (start ? start : map_window(block)) + (block % window & ~std::size_t{63});
    }

  private:
    static constexpr std::size_t window = 1 << 20, least_block = 2 * line;

    char* map_window(Block block);
    std::uint64_t claim(std::size_t bytes);

    std::shared_ptr<SharedFile> file_;
    std::size_t member_bytes_, first_window_;
    Counter* claimed_;
    char* members_;
    std::uint64_t token_;
    std::vector<char*> windows_;
    std::vector<Block> free_[64];
    std::uint64_t next_ = 0, end_ = 0;  // What is left of the latest window.
};

}  // namespace mpicoll

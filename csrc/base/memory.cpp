#include "base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "base/fault.h"

namespace mpicoll {
namespace {

constexpr std::size_t page = 4096, huge_from = 4 << 20;
constexpr int longest_kept = 23;
constexpr std::size_t most_kept = 24 << 20;

struct Spares {
    std::mutex lock;
    std::vector<char*> by_order[longest_kept + 1];
    std::size_t bytes = 0;
};
Spares& spares = *new Spares;  // Threads may outlive the destructors of statics.

void advise(char* data, std::size_t bytes) {
    if (!data || bytes < huge_from || !use_huge_pages) return;
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(data) % page;
    madvise(data + head, bytes - head, MADV_HUGEPAGE);
}

}  // namespace

bool use_huge_pages = true;

[[gnu::noinline]] void Bump::grow(std::size_t bytes) {
    bytes = std::max(bytes, page << std::min<std::size_t>(blocks_.size(), 8));
    next_ = blocks_.emplace_back(new char[bytes]).get();
    end_ = next_ + bytes;
}

char* allocate_result(std::size_t bytes) {
    auto* data = static_cast<char*>(std::malloc(std::max<std::size_t>(bytes, 1)));
    advise(data, bytes);
    return data;
}

Scratch::Scratch(std::size_t bytes) : order_(log2_up(std::max(bytes, page))) {
    if (order_ <= longest_kept) {
        bytes = std::size_t{1} << order_;
        const std::lock_guard held(spares.lock);
        if (auto& kept = spares.by_order[order_]; !kept.empty()) {
            data_ = kept.back();
            kept.pop_back();
            spares.bytes -= bytes;
            return;
        }
    }
    data_ = static_cast<char*>(std::aligned_alloc(line, round_up(bytes, line)));
    if (!data_) throw Fault{Fault::memory, static_cast<std::int64_t>(bytes)};
    advise(data_, bytes);
}

void Scratch::give_back() {
    if (order_ <= longest_kept) {
        const std::lock_guard held(spares.lock);
        if (const std::size_t all = spares.bytes + (std::size_t{1} << order_); all <= most_kept) {
            spares.bytes = all;
            return spares.by_order[order_].push_back(data_);
        }
    }
    std::free(data_);
}

}  // namespace mpicoll

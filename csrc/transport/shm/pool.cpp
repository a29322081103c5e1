#include "transport/shm/pool.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include "base/fault.h"

namespace mpicoll {

SharedFile::SharedFile(int fd) : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)) {
    if (fd_ < 0) throw Fault{Fault::system, errno};
}

SharedFile::~SharedFile() {
    for (const auto& [offset, mapping] : mappings_) munmap(mapping.first, mapping.second);
    close(fd_);
}

char* SharedFile::map(std::uint64_t offset, std::size_t bytes) {
    const std::lock_guard held(lock_);
    if (const auto found = mappings_.find(offset); found != mappings_.end())
        return found->second.first;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, offset);
    if (start == MAP_FAILED) throw Fault{Fault::system, errno};
    return (mappings_[offset] = {static_cast<char*>(start), bytes}).first;
}

void SharedFile::reserve(std::uint64_t offset, std::size_t bytes) {
    while (fallocate(fd_, 0, offset, bytes))
        if (errno != EINTR) throw Fault{Fault::system, errno};
}

std::size_t SharedFile::mapped_bytes() {
    const std::lock_guard held(lock_);
    std::size_t bytes = 0;
    for (const auto& [offset, mapping] : mappings_) bytes += mapping.second;
    return bytes;
}

Pool::Pool(std::shared_ptr<SharedFile> file, int local_rank, int size)
    : local_rank(local_rank),
      size(size),
      file_(std::move(file)),
      member_bytes_(round_up(sizeof(Member) + size * sizeof(Block), alignof(Member))) {
    const std::size_t control = sizeof(Counter) + size * member_bytes_;
    first_window_ = round_up(control, window);
    file_->reserve(0, control);
    claimed_ = reinterpret_cast<Counter*>(file_->map(0, control));
    members_ = reinterpret_cast<char*>(claimed_ + 1);

    std::random_device random;
    token_ = std::uniform_int_distribution<std::uint64_t>(1)(random);
    Member& own = member(local_rank);
    own.pid = getpid(), own.token_address = &token_, own.token = token_;
}

Block Pool::take(std::size_t bytes) {
    auto& free = free_[log2_up(std::max(bytes, least_block))];
    if (free.empty()) return take_new(bytes);
    const Block block = free.back();  // The one that is likeliest to be in a cache.
    free.pop_back();
    return block;
}

Block Pool::take_new(std::size_t bytes) {
    constexpr std::size_t page = 4096;
    const int order = log2_up(std::max(bytes, least_block));
    bytes = std::size_t{1} << order;
    std::uint64_t offset = round_up(next_, std::min(bytes, page));
    if (bytes >= window) {
        offset = claim(bytes);
    } else {
        if (offset + bytes > end_) end_ = (offset = claim(window)) + window;
        next_ = offset + bytes;
    }
    file_->reserve(offset, bytes);
    return offset | order;
}

std::uint64_t Pool::claim(std::size_t bytes) {
    return first_window_ + claimed_->value.fetch_add(bytes, std::memory_order_relaxed);
}

char* Pool::map_window(Block block) {
    const std::size_t index = block / window;
    if (index >= windows_.size()) windows_.resize(index + 1);
    return windows_[index] = file_->map(index * window, std::max(size_of(block), window));
}

}  // namespace mpicoll

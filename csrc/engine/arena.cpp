#include "engine/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

namespace mpicoll {

OwnArena own_arena;

bool declare_arena(int fd, std::uintptr_t base, std::size_t bytes) {
    struct stat status;
    if (fstat(fd, &status)) return false;
    own_arena = {base, {status.st_dev, status.st_ino, bytes, getpid(), fd}};
    return true;
}

PeerArena::~PeerArena() {
    if (base_) munmap(base_, bytes_);
}

void PeerArena::accept(const ArenaOffer& offer) {
    if (refused_ || offer.bytes <= bytes_) return;
    refused_ = true;
    char path[64];
    std::snprintf(path, sizeof path, "/proc/%d/fd/%d", offer.pid, offer.fd);
    struct stat status;
    if (stat(path, &status) || status.st_dev != offer.device || status.st_ino != offer.inode)
        return;
    const int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return;
    void* mapped = mmap(nullptr, offer.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (mapped == MAP_FAILED) return;
    if (base_) munmap(base_, bytes_);
    base_ = static_cast<char*>(mapped);
    bytes_ = offer.bytes;
    refused_ = false;
}

}  // namespace mpicoll

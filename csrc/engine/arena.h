// Arenas hold the arrays of `shared_empty`: one memory file per process, which its peers map.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mpicoll {

// What a peer needs to map an arena. Across namespaces a pid can mean another process, so the
// file is recognised by its inode.
struct ArenaOffer {
    std::uint64_t device, inode, bytes;
    std::int32_t pid, fd;
};

struct OwnArena {
    bool holds(const char* data, std::size_t bytes) const {
        return reinterpret_cast<std::uintptr_t>(data) - base < offer.bytes &&
               offset(data) + bytes <= offer.bytes;
    }
    std::uint64_t offset(const char* data) const {
        return reinterpret_cast<std::uintptr_t>(data) - base;
    }

    std::uintptr_t base = 0;
    ArenaOffer offer{};
};

extern OwnArena own_arena;

// Declares the first `bytes` of this file, mapped at `base`, to be in use. False sets errno.
bool declare_arena(int fd, std::uintptr_t base, std::size_t bytes);

class PeerArena {
  public:
    PeerArena() = default;
    PeerArena(const PeerArena&) = delete;
    ~PeerArena();

    // Maps as much as is offered. After one failure it keeps what it has and tries no more.
    void accept(const ArenaOffer& offer);

    char* base() const { return base_; }
    std::size_t bytes() const { return bytes_; }

  private:
    char* base_ = nullptr;
    std::size_t bytes_ = 0;
    bool refused_ = false;
};

}  // namespace mpicoll

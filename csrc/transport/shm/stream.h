// Long transfers within a node.
//
// A sender announces a descriptor, a block in which it counts what it has made available, and each
// reader what it has consumed. The bytes go one of three ways:
//
// - Through a ring that the sender takes from the pool for this one transfer, so no transfer ever
//   waits behind another. Any number of ranks may read one ring.
// - Not at all: an array from `shared_empty` is read where it lies.
// - By a direct read, in which the kernel copies from the sender's memory. A sender with nothing
//   else to do helps: it has the kernel write from the end backwards, until the two meet.
//
// A reader that cannot use one of the last two refuses, and the sender falls back on a ring. A
// sender that gives up revokes its descriptor before its caller can change the array, and readers
// look at that after they have read.
//
// Handing a cache line to another core is what costs time, and a ring does that twice for each
// line: to the reader, and back when the writer comes round. Two ranks that send each other equal
// amounts can do with once, by a swap: they change rings after every lap, so that each writes over
// what it has just read, which is in its own cache.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/copy/stream.h"
#include "transport/shm/heap.h"
#include "transport/shm/pool.h"
#include "transport/shm/stores.h"

namespace mpicoll {

enum class Way : std::uint8_t { ring, heap, direct };

// What a reader is told.
struct ShmOffer {
    Block descriptor, ring;
    std::uint64_t address;  // In the sender's heap, or in its address space.
    HeapName heap;
    std::uint32_t reader;
    Way way;
};

// The bytes of a direct transfer that each side has taken on, in units.
struct Claims {
    static constexpr std::size_t unit = 64 << 10;

    std::uint32_t front, back;
};

struct Descriptor {
    struct alignas(2 * line) Reply {
        std::atomic<std::uint64_t> read;
        std::atomic<Block> swap;  // The descriptor that the reader would swap with, or `no_swap`.
        std::atomic<bool> refused, released;
        std::atomic<char*> target;  // Where the sender may write, in the reader's address space.
        std::atomic<Claims> claims;
        std::atomic<std::uint32_t> helped;  // The units at the back that have been written.
    };
    static constexpr Block no_swap = 1;

    Reply& reply(std::size_t reader) { return reinterpret_cast<Reply*>(this + 1)[reader]; }

    alignas(2 * line) std::atomic<std::uint64_t> written;
    std::atomic<Block> fallback;
    std::atomic<bool> revoked, swapped;
};

// What one rank has learnt about another on its node.
struct Neighbor {
    int local_rank = -1;
    bool refuses[3] = {};  // By way.
    bool verified = false, unwritable = false;
    int unreceived = 0;  // Descriptors of messages that it has not released.
    PeerHeap heap;
    StoreChoice stores;
};

// The descriptors whose senders have finished, until their readers have too.
class OpenDescriptors {
  public:
    explicit OpenDescriptors(Pool& pool) : pool(pool) {}

    void add(Block descriptor, Block ring, std::size_t readers, int* counted);
    void collect();

    Pool& pool;

  private:
    struct Entry {
        Block descriptor, ring;
        std::size_t readers;
        int* counted;
    };
    std::vector<Entry> descriptors_;
};

class ShmReceive;

class ShmSend final : public Outbound {
  public:
    // A way other than the ring needs a flat cursor and one reader. `counted` is raised until the
    // readers have let go, and may be null.
    ShmSend(OpenDescriptors& descriptors, Neighbor& first_reader, std::size_t readers, Cursor& from,
            Way way, std::size_t ring_bytes, const OwnHeap& heap, int* counted);
    ~ShmSend() override;

    bool push(std::size_t available) override;
    bool help() override;
    bool revoke() override;

    // Its next bytes, if they are flat and their place is `reading`, and otherwise null. `refilled`
    // follows once that place has been both consumed and written.
    const char* refill_source(const char* reading, std::size_t bytes);
    void refilled(std::size_t bytes) { publish(bytes); }

    ShmOffer offer;
    bool may_swap;  // Until it has to decide.

  private:
    friend ShmReceive;

    bool lend(std::size_t available);
    void take_ring();
    std::size_t room();
    void decide_on_swap();
    char* place() const;
    void publish(std::size_t bytes);

    OpenDescriptors& descriptors_;
    Neighbor& neighbor_;
    Cursor& from_;
    Descriptor* descriptor_;
    const std::size_t readers_, size_, capacity_;
    std::size_t step_, limit_, lent_ = 0;
    char* ring_ = nullptr;
    int* counted_;
    const ShmReceive* partner_ = nullptr;
    bool swapped_ = false;
    int patience_ = 8;
};

class ShmReceive final : public Inbound {
  public:
    // `reply` is a send to the same rank that it may swap with, or null. The two end together.
    ShmReceive(Pool& pool, Neighbor& sender, const ShmOffer& offer, std::size_t bytes,
               ShmSend* reply);
    ~ShmReceive() override;

    bool fills(const Cursor& into) const override { return way_ == Way::direct && into.flat(); }
    bool fill(Cursor& into) override;
    Span peek(std::size_t most) override;
    void consume(std::size_t bytes) override;
    bool abandon() override;

    ShmSend* partner() const { return partner_; }
    // Says that nobody will read this transfer.
    static void decline(Pool& pool, const ShmOffer& offer);

  private:
    friend ShmSend;

    std::size_t arrived(std::size_t most);
    bool read_directly(char* into, std::size_t bytes);
    void refuse();

    Pool& pool_;
    Neighbor& sender_;
    const ShmOffer offer_;
    Way way_;
    Descriptor* descriptor_;
    Descriptor::Reply* reply_;
    const std::size_t size_;
    std::size_t read_ = 0, limit_ = 0, capacity_ = 0;
    const char* data_ = nullptr;  // The ring, or the array in the sender's heap.
    ShmSend* partner_ = nullptr;
    Scratch bounce_;
    Span bounced_{};
};

// Bytes that the kernel has brought to this process, and has taken to its peers, for tests.
inline std::atomic<std::uint64_t> bytes_read_directly{0}, bytes_written_directly{0};

}  // namespace mpicoll

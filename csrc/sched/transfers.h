// The two ends of one transfer between ranks, and the choice of its protocol.
//
// Short data is eager: it goes in a packet. Long data has a rendezvous, in which a packet offers a
// stream. A collective's streams are sure to be read, and so start at once. So do a few messages to
// each rank; the rest are deferred, and hold no memory until their receiver has cleared them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "sched/group.h"

namespace mpicoll {

// The request and the round that a transfer belongs to.
struct Owner {
    Endpoint& endpoint() const { return *group->endpoint; }
    // The longest piece that goes to a peer ahead of an agreement with this limit.
    std::size_t early_limit(int peer, std::size_t limit) const {
        return std::min(limit, endpoint().eager_limit(group->topology->members[peer]));
    }

    Group* group;
    Waiter* waiter;
};

struct Outgoing {
    Tag tag;
    Span description{};  // Only a message has one.
    bool object = false, stamped = false;
    bool may_lend = true;  // Readers may use the sender's own memory.
    bool trails = false;   // Not all its bytes are there yet.
    bool reduced = false, answered = false;
    bool direct = false;  // The round prefers direct reads to rings.
    int streams = 1;
};

// Sends the rest of the cursor in one packet.
void send_eagerly(const Owner& owner, int peer, const Outgoing& outgoing, Cursor data);

class Sender {
  public:
    // Several peers must all be near, and then read one ring. The list must last.
    Sender(const Owner& owner, const int* peers, int count, const Outgoing& outgoing, Cursor data);
    Sender(const Sender&) = delete;
    ~Sender();

    // Whether the data would be read where it lies, by each peer separately.
    static bool in_heap(const Endpoint& endpoint, const Outgoing& outgoing, const Cursor& data);

    bool step(std::size_t available);
    bool help();
    bool finished() const { return finished_; }
    // Whether only a packet can move it on.
    bool blocked() const { return clearance_ && clearance_->pending(); }
    // The bytes that may be overwritten.
    std::size_t done() const { return finished_ ? data.size() : stream_ ? stream_->done : 0; }
    void list_awaited(std::vector<int>& ranks) const;
    // True if MPI still holds the caller's memory.
    bool revoke() { return stream_ && !finished_ && stream_->revoke(); }

    Cursor data;

  private:
    bool crowded(Link& link) const;
    Way choose_way(const Link& link) const;
    void offer();
    void announce(int peer, Envelope::Protocol protocol, Span body);

    const Owner owner_;
    const int* const peers_;
    const int count_;
    Outgoing outgoing_;
    std::uint64_t number_ = 0;
    std::optional<Posted> clearance_;
    std::unique_ptr<Outbound> stream_;
    bool far_ = false, acknowledges_ = false, finished_ = false;
};

class Receiver {
  public:
    Receiver(const Owner& owner, int source, Tag tag, Posted::Wants wants = Posted::array);
    Receiver(const Receiver&) = delete;
    ~Receiver();

    const Posted& match() const { return *posted_; }
    // Follows a match. It moves the rendezvous on, and is true once data can flow.
    bool open(std::size_t bytes, bool& moved) {
        return stage_ == Stage::flowing || (!posted_->pending() && advance(bytes, moved));
    }

    bool fills(const Cursor& into) const { return stream_ && stream_->fills(into); }
    bool fill(Cursor& into);
    Span peek(std::size_t most) {
        return stream_ ? stream_->peek(most) : Span{eager_.data, std::min(most, eager_.bytes)};
    }
    void consume(std::size_t bytes);
    // The send that writes over what this reads, or null.
    ShmSend* swap() const { return near_ ? near_->partner() : nullptr; }

    // Follows the last byte. Whether the data can be trusted.
    bool acknowledged();
    bool blocked() const {
        return stage_ != Stage::flowing && (posted_->pending() || in_line_.linked());
    }
    // Unless everything that it needs from its peer has been sent.
    void list_awaited(std::vector<int>& ranks) const;
    bool abandon() { return stream_ && stream_->abandon(); }

  private:
    enum class Stage { matching, in_line, cleared, flowing };

    bool advance(std::size_t bytes, bool& moved);
    void post(Tag tag);

    const Owner owner_;
    std::optional<Posted> posted_;
    Stage stage_ = Stage::matching;
    int source_;
    Link* link_ = nullptr;
    std::uint64_t number_ = 0;
    Node<Waiter> in_line_;
    bool cleared_ = false, far_ = false, awaits_acknowledgement_ = false;
    Span eager_{};
    std::unique_ptr<Inbound> stream_;
    ShmReceive* near_ = nullptr;
};

}  // namespace mpicoll

// One communicator's posted receives and unexpected packets, hashed by source and tag.
//
// A packet goes to the earliest receive that suits it, and a receive gets the earliest such packet.
// Both take constant time, with wildcards too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/list.h"
#include "sched/packet.h"

namespace mpicoll {

// A request, as those see it that it may be waiting for.
struct Waiter {
    virtual void wake() = 0;

    int unsent = 0;  // Its packets that have not left this process yet.

  protected:
    ~Waiter() = default;
};

// Items by key, in the order in which they came.
template <class Item>
class Table {
  public:
    struct Entry : Node<Entry> {
        explicit Entry(Item* owner) : Node<Entry>(this), owner(owner) {}

        Item* owner;
        int source;
        Tag tag;
    };

    void add(Entry& entry, int source, Tag tag) {
        if (++size_ > buckets_) grow();
        entry.source = source, entry.tag = tag;
        bucket(source, tag).push_back(entry);
    }
    void remove(Entry& entry) {
        size_ -= entry.linked();
        entry.unlink();
    }
    Item* first(int source, Tag tag) const {
        if (!size_) return nullptr;
        const Entry* entry = bucket(source, tag).find([&](const Entry& each) {
            return each.source == source && each.tag == tag;
        });
        return entry ? entry->owner : nullptr;
    }

  private:
    List<Entry>& bucket(int source, Tag tag) const {
        return lists_[mix(std::uint64_t(source) << 40, tag) >> 20 & (buckets_ - 1)];
    }
    void grow() {
        const std::size_t before = std::exchange(buckets_, buckets_ ? 4 * buckets_ : 16);
        const auto old = std::exchange(lists_, std::make_unique<List<Entry>[]>(buckets_));
        for (std::size_t i = 0; i < before; ++i) {
            old[i].for_each([&](Entry& entry) {
                entry.unlink();
                bucket(entry.source, entry.tag).push_back(entry);
            });
        }
    }

    std::unique_ptr<List<Entry>[]> lists_;
    std::size_t buckets_ = 0, size_ = 0;
};

// A packet that has arrived, in private memory.
class Arrival {
  public:
    const Envelope& envelope() const { return *reinterpret_cast<const Envelope*>(packet); }

    char* packet = nullptr;  // Within `data`.
    std::unique_ptr<char[]> data;
    std::size_t capacity = 0;
    int link = 0;  // Its sender's number on the endpoint.

  private:
    friend class Matcher;

    Node<Arrival> in_order_{this};
    // By pattern: bit 0 for any source, and bit 1 for any tag.
    Table<Arrival>::Entry entries_[4]{Table<Arrival>::Entry(this), Table<Arrival>::Entry(this),
                                      Table<Arrival>::Entry(this), Table<Arrival>::Entry(this)};
};

struct Posted {
    enum Wants : std::uint8_t { array, object, look };

    Posted(Waiter& waiter, Wants wants) : waiter(waiter), wants(wants) {}
    bool pending() const { return entry.linked(); }

    Waiter& waiter;
    const Wants wants;
    // Once it is not pending, who sent what it has met, and the packet if that was what it wants.
    int source = any_source;
    Tag tag = 0;
    Arrival* arrival = nullptr;

    Table<Posted>::Entry entry{this};
    std::uint64_t order = 0;
};

class Matcher {
  public:
    void post(Posted& posted, int source, Tag tag);
    void cancel(Posted& posted) { posted_.remove(posted.entry); }
    void deliver(Arrival& arrival);
    // For one that nothing is posted for yet, and that later ones with its tag may have overtaken.
    void keep_first(Arrival& arrival);

    template <class Visit>
    void for_each_unexpected(Visit visit) {
        in_order_.for_each(visit);
    }
    // Removes the unexpected packets for which `take` is true, which then owns them.
    template <class Take>
    void remove_unexpected(Take take) {
        std::vector<Arrival*> all;
        in_order_.for_each([&](Arrival& arrival) { all.push_back(&arrival); });
        for (Arrival* arrival : all) {
            remove(*arrival);
            if (!take(*arrival)) keep(*arrival);
        }
    }

  private:
    static bool meet(Posted& posted, Arrival& arrival);
    void keep(Arrival& arrival);
    void index(Arrival& arrival, int pattern);
    void remove(Arrival& arrival);

    Table<Posted> posted_;
    Table<Arrival> unexpected_;
    List<Arrival> in_order_;
    unsigned patterns_ = 1;  // A bit for each one that has been used. Only those are indexed.
    std::uint64_t posts_ = 0;
};

}  // namespace mpicoll

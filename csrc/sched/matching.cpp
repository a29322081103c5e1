#include "sched/matching.h"

namespace mpicoll {
namespace {

int source_in(int pattern, const Envelope& envelope) {
    return pattern & 1 ? any_source : envelope.source;
}

Tag tag_in(int pattern, const Envelope& envelope) { return pattern & 2 ? tags::any : envelope.tag; }

}  // namespace

// True if the receive takes the packet. A look, or a receive of the other kind, leaves it.
bool Matcher::meet(Posted& posted, Arrival& arrival) {
    const Envelope& envelope = arrival.envelope();
    posted.source = envelope.source, posted.tag = envelope.tag;
    if (posted.wants != (envelope.object ? Posted::object : Posted::array)) return false;
    posted.arrival = &arrival;
    return true;
}

void Matcher::post(Posted& posted, int source, Tag tag) {
    const int pattern = (source == any_source) | (tag == tags::any) << 1;
    if (!(patterns_ >> pattern & 1)) {
        patterns_ |= 1 << pattern;
        in_order_.for_each([&](Arrival& arrival) { index(arrival, pattern); });
    }
    if (Arrival* arrival = unexpected_.first(source, tag)) {
        if (meet(posted, *arrival)) remove(*arrival);
    } else {
        posted.source = source, posted.order = posts_++;
        posted_.add(posted.entry, source, tag);
    }
}

void Matcher::deliver(Arrival& arrival) {
    const Envelope& envelope = arrival.envelope();
    const unsigned patterns = envelope.tag < 0 ? 1 : patterns_;
    for (;;) {
        Posted* earliest = nullptr;
        for (int pattern = 0; patterns >> pattern; ++pattern) {
            if (!(patterns >> pattern & 1)) continue;
            Posted* found = posted_.first(source_in(pattern, envelope), tag_in(pattern, envelope));
            if (found && (!earliest || found->order < earliest->order)) earliest = found;
        }
        if (!earliest) return keep(arrival);
        posted_.remove(earliest->entry);
        earliest->waiter.wake();
        if (meet(*earliest, arrival)) return;
    }
}

void Matcher::keep_first(Arrival& arrival) {
    const Envelope& envelope = arrival.envelope();
    keep(arrival);
    for (Arrival* later; (later = unexpected_.first(envelope.source, envelope.tag)) != &arrival;)
        remove(*later), keep(*later);
}

void Matcher::keep(Arrival& arrival) {
    in_order_.push_back(arrival.in_order_);
    for (int pattern = 0; patterns_ >> pattern; ++pattern)
        if (patterns_ >> pattern & 1) index(arrival, pattern);
}

void Matcher::index(Arrival& arrival, int pattern) {
    const Envelope& envelope = arrival.envelope();
    if (pattern && envelope.tag < 0) return;
    unexpected_.add(arrival.entries_[pattern], source_in(pattern, envelope),
                    tag_in(pattern, envelope));
}

void Matcher::remove(Arrival& arrival) {
    arrival.in_order_.unlink();
    for (auto& entry : arrival.entries_)
        if (entry.linked()) unexpected_.remove(entry);
}

}  // namespace mpicoll

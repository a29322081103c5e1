#include "engine/network.h"

#include <algorithm>
#include <cstring>

#include "engine/ring.h"

namespace mpicoll {
namespace {

// Tells ranks on the general path that some were on the lane, and will come again.
constexpr char again[8] = {'\x80'};
constexpr std::size_t digest_bytes = sizeof again;

// Halving saves bytes only in later rounds. In the last it saves just half of the arithmetic.
constexpr std::size_t halve_from = 32 << 10, halve_last_from = 1 << 20;

constexpr std::size_t window = 32;  // Messages in flight in each direction.

void check(int code) {
    if (code) throw MpiError{code};
}

}  // namespace

bool Network::meet(std::uint64_t digest, char* body, std::size_t bytes, const Merge& merge) {
    mine_.resize(digest_bytes + bytes);
    for (std::size_t i = 0; i < digest_bytes; ++i)
        mine_[i] = static_cast<char>(digest >> (56 - 8 * i));
    std::copy_n(body, bytes, mine_.data() + digest_bytes);
    const auto agreed = [&] { return std::memcmp(mine_.data(), again, digest_bytes) != 0; };
    const auto join = [&](bool above) {
        if (theirs_.size() != mine_.size() ||
            std::memcmp(mine_.data(), theirs_.data(), digest_bytes))
            return mine_.assign(again, again + digest_bytes);
        char *own = mine_.data() + digest_bytes, *other = theirs_.data() + digest_bytes;
        if (agreed()) merge(own, above ? own : other, above ? other : own);
    };
    const auto tell = [&](int peer, bool listen) {
        Handle request = 0;
        check(mpi.isend(mine_.data(), static_cast<int>(mine_.size()), mpi.byte, peer, mpi.meet_tag,
                        mpi.comm, &request));
        if (listen) hear(peer);
        await_([&] { return done(request); }, true);
    };

    if (schedule_.host >= 0) {
        tell(schedule_.host, true);
        mine_.swap(theirs_);
    } else {
        if (schedule_.guest >= 0) hear(schedule_.guest), join(true);
        for (const Partner& partner : schedule_.partners)
            tell(partner.rank, true), join(partner.above);
        if (schedule_.guest >= 0) tell(schedule_.guest, false);
    }
    if (agreed()) std::copy_n(mine_.data() + digest_bytes, bytes, body);
    return agreed();
}

void Network::hear(int peer) {
    await_([&] { return probe(peer, mpi.meet_tag); }, false);
    take();
}

bool Network::probe(int peer, int tag) {
    Status status;
    int found = 0, count = 0;
    check(mpi.improbe(peer, tag, mpi.comm, &found, &probed_, &status));
    if (!found) return false;
    check(mpi.get_count(&status, mpi.byte, &count));
    theirs_.resize(count);
    return true;
}

const std::vector<char>& Network::take() {
    Handle request = 0;
    check(
        mpi.imrecv(theirs_.data(), static_cast<int>(theirs_.size()), mpi.byte, &probed_, &request));
    await_([&] { return done(request); }, true);
    return theirs_;
}

void Network::allreduce(const Reducer& reducer, const char* x, char* out, std::size_t bytes) {
    if (schedule_.host >= 0) {
        swap(schedule_.host, x, bytes, nullptr, 0);
        return swap(schedule_.host, nullptr, 0, out, bytes);
    }
    if (scratch_.size() < bytes) scratch_.resize(bytes);
    if (schedule_.guest < 0) return halve(reducer, 0, x, out, bytes);
    swap(schedule_.guest, nullptr, 0, scratch_.data(), bytes);
    const char* pair[] = {x, scratch_.data()};
    reducer(out, pair, 2, bytes);
    halve(reducer, 0, out, out, bytes);
    swap(schedule_.guest, out, bytes, nullptr, 0);
}

// Swaps halves with this round's partner, reduces the half that it keeps with the later partners,
// and swaps the results. A short array is swapped whole.
void Network::halve(const Reducer& reducer, std::size_t round, const char* x, char* out,
                    std::size_t bytes) {
    if (round == schedule_.partners.size()) return reducer(out, &x, 1, bytes);
    const auto [peer, above] = schedule_.partners[round];
    const bool last = round + 1 == schedule_.partners.size();
    const bool whole = bytes < (last ? halve_last_from : halve_from);
    const std::size_t middle = round_up(bytes / 2, line);
    const std::size_t kept_at = whole || above ? 0 : middle,
                      given_at = whole || !above ? 0 : middle;
    const std::size_t kept = whole ? bytes : above ? middle : bytes - middle;
    const std::size_t given = whole ? bytes : bytes - kept;

    swap(peer, x + given_at, given, scratch_.data(), kept);
    const char* pair[] = {x + kept_at, scratch_.data()};
    if (!above) std::swap(pair[0], pair[1]);
    reducer(out + kept_at, pair, 2, kept);
    halve(reducer, round + 1, out + kept_at, out + kept_at, kept);
    if (!whole) swap(peer, out + kept_at, kept, out + given_at, given);
}

void Network::swap(int peer, const char* sent, std::size_t sent_bytes, char* room,
                   std::size_t room_bytes) {
    send(peer, sent, sent_bytes);
    receive(peer, room, room_bytes);
    flush();
}

void Network::add(Flow& flow, int peer, char* data, std::size_t bytes, int tag) const {
    for (std::size_t at = 0; at < bytes; at += mpi.longest) {
        const auto length = static_cast<int>(std::min(bytes - at, mpi.longest));
        flow.messages.push_back({peer, tag < 0 ? mpi.data_tag : tag, length, data + at, 0});
    }
}

void Network::post() {
    post(receives_, mpi.irecv);
    post(sends_, mpi.isend);
}

template <class Start>
void Network::post(Flow& flow, Start start) {
    for (; flow.posted < std::min(flow.completed + window, flow.messages.size()); ++flow.posted) {
        auto& [peer, tag, bytes, data, request] = flow.messages[flow.posted];
        check(start(data, bytes, mpi.byte, peer, tag, mpi.comm, &request));
    }
}

void Network::flush() {
    while (!sends_.finished() || !receives_.finished()) {
        post();
        await_(
            [this] {
                const bool received = advance(receives_);
                return advance(sends_) || received;
            },
            true);
    }
    if (!receives_.messages.empty() && Clock::now() >= trusted_until_) {
        std::vector<int> sources;
        for (const Message& message : receives_.messages) sources.push_back(message.peer);
        trusted_until_ = vouch_(sources);
    }
    for (Flow* flow : {&sends_, &receives_}) {
        flow->messages.clear();
        flow->posted = flow->completed = 0;
    }
}

bool Network::advance(Flow& flow) {
    const std::size_t before = flow.completed;
    while (flow.completed < flow.posted && done(flow.messages[flow.completed].request))
        ++flow.completed;
    return flow.completed != before;
}

void Network::cancel() {
    for (; receives_.completed < receives_.posted; ++receives_.completed)
        mpi.cancel(&receives_.messages[receives_.completed].request);
}

std::vector<int> Network::correspondents() const {
    std::vector<int> ranks;
    for (const Flow* flow : {&receives_, &sends_})
        for (std::size_t i = flow->completed; i < flow->posted; ++i)
            ranks.push_back(flow->messages[i].peer);
    return ranks;
}

bool Network::done(Handle& request) {
    int complete = 0;
    Status status;
    check(mpi.test(&request, &complete, &status));
    return complete != 0;
}

}  // namespace mpicoll

#include "engine/direct.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

namespace mpicoll {
namespace {

constexpr float untimed = std::numeric_limits<float>::max();

iovec stretch(const void* data, std::size_t bytes) { return {const_cast<void*>(data), bytes}; }

}  // namespace

void DirectSwap::link(DirectNote* own, const DirectNote* peers, float handicap) {
    own_ = own, peers_ = peers, handicap_ = handicap;
}

// The peer reads the note after its first bytes from the ring, whose count publishes it.
void DirectSwap::begin(const char* data, std::size_t bytes) {
    if (!token_) {
        std::random_device random;
        token_ = std::uniform_int_distribution<std::uint64_t>(1)(random);
    }
    own_->data = data;
    own_->pid = getpid();
    own_->token_address = &token_;
    own_->token = token_;
    stage_ = Stage::ring_trial;
    failed_ = false;
    bytes_ = bytes;
    direct_end_ = settled_ = direct_start;
    timed_at_ = 0;
    cost_ = untimed;
}

DirectSwap::Change DirectSwap::advance(std::size_t received) {
    if (finished()) return Change::none;
    if (stage_ < Stage::rest) time(received);
    if (received < settled_) return Change::none;
    if (!reported_) return report(), Change::advanced;
    if (peers_->reports.value.load(std::memory_order_acquire) < reports_) return Change::none;
    return settle();
}

std::size_t DirectSwap::read(char* into, std::size_t at) {
    const std::size_t bytes =
        std::min(directly(at), stage_ == Stage::rest ? long_step : timed_step);
    const iovec local = stretch(into, bytes), remote = stretch(peers_->data + at, bytes);
    failed_ = failed_ || process_vm_readv(peers_->pid, &local, 1, &remote, 1, 0) !=
                             static_cast<ssize_t>(bytes);
    if (!failed_) bytes_read += bytes;
    return bytes;
}

// The best step counts, because an interruption or a page fault can only lengthen one.
void DirectSwap::time(std::size_t received) {
    if (received < (timed_at_ ? timed_at_ + timed_step : head)) return;
    const auto now = Clock::now();
    if (timed_at_)
        cost_ = std::min(cost_, static_cast<float>((now - timed_when_).count()) /
                                    static_cast<float>(received - timed_at_));
    timed_when_ = now;
    timed_at_ = received;
}

// Yama and seccomp may forbid all such reads, and the kernel cannot read some kinds of memory.
bool DirectSwap::can_read() {
    if (forbidden_ || !own_->data || !peers_->data) return false;
    std::uint64_t found[2] = {};
    const iovec remote[] = {stretch(peers_->token_address, sizeof token_), stretch(peers_->data, 1),
                            stretch(peers_->data + bytes_ - 1, 1)};
    const iovec local = stretch(found, sizeof token_ + 2);
    const ssize_t got = process_vm_readv(peers_->pid, &local, 1, remote, 3, 0);
    forbidden_ = found[0] != peers_->token;
    return !forbidden_ && got == static_cast<ssize_t>(local.iov_len);
}

void DirectSwap::report() {
    if (stage_ == Stage::ring_trial) own_->ring_cost = cost_, own_->able = can_read();
    if (stage_ == Stage::direct_trial) own_->direct_cost = cost_;
    if (stage_ == Stage::rest) own_->failed = std::exchange(failed_, false);
    own_->reports.value.store(++reports_, std::memory_order_release);
    reported_ = true;
}

// Both ranks come to the same verdict, because they take it from the same two notes.
DirectSwap::Change DirectSwap::settle() {
    reported_ = false;
    switch (stage_) {
        case Stage::ring_trial:
            if (own_->able && peers_->able) {
                stage_ = Stage::direct_trial;
                direct_end_ = settled_ += trial;
                timed_when_ = Clock::now(), timed_at_ = direct_start, cost_ = untimed;
            } else {
                stage_ = Stage::rest, settled_ = bytes_;
            }
            break;
        case Stage::direct_trial:
            stage_ = Stage::rest, settled_ = bytes_;
            if ((own_->direct_cost + peers_->direct_cost) * handicap_ <
                own_->ring_cost + peers_->ring_cost)
                direct_end_ = bytes_;
            break;
        case Stage::rest:
            if (own_->failed || peers_->failed) {
                direct_end_ = direct_start, forbidden_ = true;
                return Change::starts_over;
            }
            stage_ = Stage::vouching;
            break;
        default: stage_ = Stage::finished; return Change::finished;
    }
    return Change::advanced;
}

}  // namespace mpicoll

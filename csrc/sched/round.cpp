#include "sched/round.h"

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "sched/relay.h"

namespace mpicoll {
namespace {

constexpr std::size_t usual_step = 32 << 10, strided_step = 128 << 10;
constexpr std::size_t short_block = 512, fetched_block = 1 << 10, long_block = 2 << 10;
constexpr std::size_t fetch_distance = 1 << 10;
constexpr std::size_t shared_ring_from = 512;  // Shorter data goes to each peer in a packet.
constexpr std::size_t direct_from = 16 << 10;
constexpr Index least_rows = 64;  // Keeps the tiles of a transposing copy whole.

// The bytes up to which a task may go that stays behind an instruction.
std::size_t limit_behind(const Task* task, std::size_t size) {
    for (; task; task = task->sibling)
        if (!task->finished) size = std::min(size, task->done());
    return size;
}

// No rank passes on data that its sender may still withdraw. What has arrived counts only once its
// task has finished, so until then the last line is held back, and no later rank can finish either.
std::size_t all_but_last_line(const Cursor& into) {
    return std::min(into.written(), (into.size() - 1) / line * line);
}

}  // namespace

class Round::SendTask final : public Task {
  public:
    SendTask(const Owner& owner, const int* peers, int count, const Outgoing& outgoing,
             const Cursor& data, const Task* after, bool holds_back)
        : sender(owner, peers, count, outgoing, data), after_(after), holds_back_(holds_back) {}

    bool step(Round& round) override {
        const bool moved = sender.step(limit_behind(after_, sender.data.size()));
        finished = sender.finished();
        return moved || (round.running_.size() == 1 && sender.help());
    }
    std::size_t done() const override { return holds_back_ ? sender.done() : SIZE_MAX; }
    bool blocked() const override { return sender.blocked(); }
    void list_awaited(std::vector<int>& ranks) const override { sender.list_awaited(ranks); }
    bool abandon() override { return sender.revoke(); }

    Sender sender;

  private:
    const Task* after_;
    bool holds_back_;
};

// A message whose data another thread is still writing. It is announced at once, so that no later
// one overtakes it.
class Round::LateSendTask final : public Task {
  public:
    LateSendTask(const Owner& owner, const int* peer, const Outgoing& outgoing, const Cursor& data,
                 const std::int64_t* progress)
        : sender_(owner, peer, 1, outgoing, data), progress_(progress) {}

    bool step(Round&) override {
        const std::int64_t progress = __atomic_load_n(progress_, __ATOMIC_ACQUIRE);
        if (progress == instruction::Post::failed) throw Fault{Fault::system, EIO};
        const bool moved =
            sender_.step(progress == instruction::Post::ready ? sender_.data.size() : 0);
        finished = sender_.finished();
        return moved;
    }
    std::size_t done() const override { return sender_.done(); }
    bool blocked() const override { return sender_.blocked(); }
    void list_awaited(std::vector<int>& ranks) const override { sender_.list_awaited(ranks); }
    bool abandon() override { return sender_.revoke(); }

  private:
    Sender sender_;
    const std::int64_t* progress_;
};

class Round::ReceiveTask : public Task {
  public:
    ReceiveTask(const Owner& owner, int source, Tag tag, Posted::Wants wants, const Cursor& into)
        : from_(owner, source, tag, wants), into_(into) {}

    bool step(Round& round) override {
        bool moved = false;
        if (!from_.open(into_.size(), moved)) return moved;
        moved |= into_.left() && round.receive(from_, into_);
        finished = !into_.left() && from_.acknowledged();
        return moved || finished;
    }
    std::size_t done() const override { return all_but_last_line(into_); }
    bool blocked() const override { return from_.blocked(); }
    void list_awaited(std::vector<int>& ranks) const override { from_.list_awaited(ranks); }
    bool abandon() override { return from_.abandon(); }

  protected:
    Receiver from_;
    Cursor into_;
};

// The receive of a message, which learns from its match where the data is to go.
class Round::TakeTask final : public ReceiveTask {
  public:
    TakeTask(const Owner& owner, const instruction::Take& take, int source, Tag tag, Match& match)
        : ReceiveTask(owner, source, tag,
                      take.result < 0 ? Posted::look
                      : take.object   ? Posted::object
                                      : Posted::array,
                      {}),
          take_(take),
          match_(match) {}

    bool step(Round& round) override {
        if (match_.outcome == Match::none) {
            const Posted& posted = from_.match();
            if (posted.pending()) return false;
            match_ = {posted.arrival ? Match::taken : Match::other_kind, posted.source, posted.tag,
                      false, 0};
            if (!posted.arrival) return finished = true;
            find_room(round.operands_, posted.arrival->envelope());
            round.will_write(match_.bytes);
        }
        return ReceiveTask::step(round);
    }
    bool unmatched() const override {
        return match_.outcome == Match::none && from_.match().pending();
    }

  private:
    void find_room(Operands& operands, const Envelope& envelope) {
        match_.bytes = envelope.bytes;
        operands.adopt(take_.result, {envelope.description(), envelope.described()});
        operands[take_.result].device = false;  // It travels through the host.
        match_.into_out =
            take_.out >= 0 && operands.provide(take_.out, take_.result) == Operands::Provided::yes;
        if (!match_.into_out &&
            operands.provide(take_.result, take_.result) != Operands::Provided::yes)
            throw Fault{Fault::memory, static_cast<std::int64_t>(envelope.bytes)};
        into_ = operands.cursor(operands[match_.into_out ? take_.out : take_.result]);
    }

    const instruction::Take& take_;
    Match& match_;
};

class Round::CopyTask final : public Task {
  public:
    CopyTask(const Cursor& into, const Cursor& from, const Task* after)
        : into_(into), from_(from), after_(after) {}

    static void copy(Cursor& into, Cursor& from, std::size_t bytes, Stores stores) {
        if (const char* source = from.take(bytes)) return into.write(source, bytes, stores);
        if (char* target = into.take(bytes)) return from.read(target, bytes, stores);
        alignas(line) char bounce[usual_step];
        for (std::size_t length; bytes; bytes -= length) {
            from.read(bounce, length = std::min(bytes, sizeof bounce));
            into.write(bounce, length, stores);
        }
    }

    bool step(Round& round) override {
        const bool flat = into_.flat() && from_.flat();
        const std::size_t bytes = std::min(limit_behind(after_, into_.size()) - into_.position(),
                                           flat ? usual_step : strided_step);
        if (!bytes) return false;
        if (flat && round.prefetching_)
            round.copy_in_blocks(into_.take(bytes), from_.take(bytes), bytes);
        else copy(into_, from_, bytes, round.stores_);
        finished = !into_.left();
        return true;
    }
    std::size_t done() const override { return into_.written(); }

  private:
    Cursor into_, from_;
    const Task* after_;
};

// A copy between two strided arrays, which needs no bounce buffer.
class Round::BoxTask final : public Task {
  public:
    BoxTask(const Array& into, const Array& from, Bump& bump)
        : box_{into.data, from.data, nullptr, nullptr, nullptr, 0, into.itemsize} {
        Index ours[most_axes], theirs[most_axes];
        into.get_strides(ours), from.get_strides(theirs);
        Index* words = shape_ = bump.take<Index>(3 * (into.ndim + 1));
        Index *dst = words + into.ndim + 1, *src = dst + into.ndim + 1;
        shape_[0] = 1, dst[0] = src[0] = 0;
        for (int axis = 0; axis < into.ndim; ++axis) {
            if (into.shape[axis] == 1) continue;
            shape_[box_.ndim] = into.shape[axis];
            dst[box_.ndim] = ours[axis], src[box_.ndim++] = theirs[axis];
        }
        box_.ndim = std::max(box_.ndim, 1);
        box_.shape = shape_, box_.dst_strides = dst, box_.src_strides = src;
        rows_left_ = shape_[0];

        const std::size_t items = into.count / rows_left_, last = box_.ndim - 1;
        const bool outermost = static_cast<std::size_t>(std::min(
                                   std::abs(dst[0]), std::abs(src[0]))) >= items * box_.itemsize;
        // Items that lie apart cost a cache line each. Copies of neighbouring faces of a block
        // share those lines, and find them still cached if their steps are short.
        const std::size_t apart = std::max(std::abs(dst[last]), std::abs(src[last]));
        const std::size_t touched = items * std::max(box_.itemsize, std::min(apart, line));
        step_ = outermost ? std::max<Index>(usual_step / touched, 1)
                          : std::max<Index>(strided_step / touched, least_rows);
    }

    bool step(Round& round) override {
        shape_[0] = std::min(rows_left_, step_);
        copy_box(box_, round.stores_);
        box_.dst += shape_[0] * box_.dst_strides[0];
        box_.src += shape_[0] * box_.src_strides[0];
        finished = !(rows_left_ -= shape_[0]);
        return true;
    }
    std::size_t done() const override { return 0; }

  private:
    CopyBox box_;
    Index* shape_;
    Index rows_left_, step_;
};

class Round::ReduceTask final : public Task {
  public:
    ReduceTask(Round& round, const instruction::Reduce& reduce, Tag tag, const Cursor& into)
        : reduce_(reduce), into_(into), after_(round.instruction_at(reduce.after)) {
        Bump& bump = round.operands_.bump;
        sources_ = bump.take<Source>(reduce.sources.size());
        at_ = bump.take<const char*>(2 * reduce.sources.size());
        for (const auto& each : reduce.sources) {
            Source& source = *new (sources_ + count_) Source{};
            if (const Data* own = std::get_if<Data>(&each))
                source.own = round.operands_.cursor(*own);
            else source.peer = bump.make<Receiver>(round.owner_, std::get<int>(each), tag);
            ++count_;
        }
    }
    ~ReduceTask() override {
        for_each_peer([](Receiver& peer) { peer.~Receiver(); });
    }

    bool step(Round& round) override {
        bool moved = false, open = true;
        std::size_t bytes =
            std::min(limit_behind(after_, into_.size()) - into_.position(), usual_step);
        for (int i = 0; i < count_; ++i) {
            Receiver* peer = sources_[i].peer;
            if (!peer) continue;
            if (!peer->open(into_.size(), moved)) open = false;
            else if (into_.left())
                bytes = std::min(bytes, (sources_[i].next = peer->peek(usual_step)).bytes);
        }
        if (!open) return moved;
        if (bytes &= ~(reduce_.reducer->itemsize - 1)) reduce(round, bytes);
        finished = !into_.left();
        for_each_peer([&](Receiver& peer) { finished = finished && peer.acknowledged(); });
        return moved || bytes || finished;
    }
    std::size_t done() const override { return all_but_last_line(into_); }
    void list_awaited(std::vector<int>& ranks) const override {
        for_each_peer([&](Receiver& peer) { peer.list_awaited(ranks); });
    }
    bool abandon() override {
        for_each_peer([](Receiver& peer) { peer.abandon(); });
        return false;
    }

  private:
    struct Source {
        Receiver* peer;
        Span next;
        Cursor own;
    };

    template <class Visit>
    void for_each_peer(Visit visit) const {
        for (int i = 0; i < count_; ++i)
            if (sources_[i].peer) visit(*sources_[i].peer);
    }

    // A plan has at most two sources of this rank's own.
    void reduce(Round& round, std::size_t bytes) {
        alignas(line) char bounces[3][usual_step];
        int bounced = 0;
        const char* own = nullptr;
        const char** starts = at_ + count_;
        for (int i = 0; i < count_; ++i) {
            Source& source = sources_[i];
            if (source.peer) round.add_refill(*source.peer, {starts[i] = source.next.data, bytes});
            else if ((starts[i] = source.own.take(bytes))) own = starts[i];
            else source.own.read(bounces[bounced], bytes), starts[i] = bounces[bounced++];
        }
        char* direct = into_.take(bytes);
        char* result = direct ? direct : bounces[2];
        const bool last_use = direct && reduce_.divisor == 1 && !reduce_.followed;
        const Stores stores = last_use ? round.stores_ : Stores::cached;
        const Reducer& reducer = *reduce_.reducer;
        round.in_blocks(result, own, bytes, reducer.itemsize,
                        [&](std::size_t at, std::size_t length) {
                            for (int i = 0; i < count_; ++i) at_[i] = starts[i] + at;
                            reducer(result + at, at_, count_, length, stores);
                            if (reduce_.divisor != 1)
                                reducer.divide(result + at, length, reduce_.divisor);
                        });
        if (!direct) into_.write(result, bytes, round.stores_);
        for_each_peer([&](Receiver& peer) { peer.consume(bytes); });
        round.finish_refills(bytes);
    }

    const instruction::Reduce& reduce_;
    Cursor into_;
    const Task* after_;
    Source* sources_;
    const char** at_;
    int count_ = 0;
};

// The receiving half of `Exchange`. After a mismatch it still takes each message, and drops it, so
// that the neighbours stay in step.
class Round::ExchangeTask final : public Task {
  public:
    ExchangeTask(Round& round, const instruction::Exchange& exchange, Tag tag, Statement own,
                 std::vector<int>& differing)
        : exchange_(exchange), own_(own), differing_(differing) {
        first_ = last_ = round.operands_.bump.take<Inflow>(exchange.neighbors.size());
        for (const auto& neighbor : exchange.neighbors) {
            Inflow& inflow = *new (last_++) Inflow(neighbor);
            if (neighbor.peer != round.owner_.group->rank)
                inflow.from.emplace(round.owner_, neighbor.peer, tag);
        }
    }
    ~ExchangeTask() override { std::destroy(first_, last_); }

    bool step(Round& round) override {
        bool moved = false;
        if (!matched_) {
            if (std::any_of(first_, last_, is_unmatched)) return false;
            compare(round), moved = matched_ = true;
        }
        finished = true;
        for (Inflow* inflow = first_; inflow < last_ && (finished || !exchange_.ordered);
             ++inflow) {
            if (!inflow->over) moved |= advance(round, *inflow);
            finished &= inflow->over;
        }
        return moved;
    }
    std::size_t done() const override { return 0; }
    bool blocked() const override {
        if (!matched_) return std::any_of(first_, last_, is_unmatched);
        for (const Inflow* inflow = first_; inflow < last_; ++inflow) {
            if (inflow->over) continue;
            if (!inflow->from || !inflow->from->blocked()) return false;
            if (exchange_.ordered) break;
        }
        return true;
    }
    void list_awaited(std::vector<int>& ranks) const override {
        for (const Inflow* inflow = first_; inflow < last_; ++inflow)
            if (inflow->from && (matched_ || is_unmatched(*inflow)))
                inflow->from->list_awaited(ranks);
    }
    void list_silent(std::vector<int>& ranks) const override {
        for (const Inflow* inflow = first_; inflow < last_ && !matched_; ++inflow)
            if (is_unmatched(*inflow)) ranks.push_back(inflow->neighbor.peer);
    }
    bool abandon() override {
        bool held = false;
        for (Inflow* inflow = first_; inflow < last_; ++inflow)
            held |= inflow->from && inflow->from->abandon();
        return held;
    }

  private:
    struct Inflow {
        explicit Inflow(const instruction::Exchange::Neighbor& neighbor) : neighbor(neighbor) {}

        const instruction::Exchange::Neighbor& neighbor;
        std::optional<Receiver> from;  // Unless it is this rank's own, or over.
        Cursor into, own;
        bool over = false;
    };
    struct Drain final : Cursor::Source {
        void transfer(char*, std::size_t, bool, Stores) override {}
    };

    static bool is_unmatched(const Inflow& inflow) {
        return inflow.from && inflow.from->match().pending();
    }

    void compare(Round& round) {
        for (Inflow* inflow = first_; inflow < last_; ++inflow) {
            if (!inflow->from) continue;
            const Envelope& envelope = inflow->from->match().arrival->envelope();
            Statement theirs;
            std::memcpy(&theirs, envelope.description(), sizeof theirs);
            if (own_.refused || theirs.refused || theirs.signature != own_.signature)
                differing_.push_back(inflow->neighbor.peer);
            inflow->into = {drain_, envelope.bytes};
        }
        if (!differing_.empty()) return;
        Operands& operands = round.operands_;
        const auto& reducers = exchange_.reducers;
        for (Inflow* inflow = first_; inflow < last_; ++inflow) {
            const auto& [peer, leaving, arriving] = inflow->neighbor;
            inflow->into = reducers.empty() ? operands.cursor(arriving)
                                            : operands.cursor(arriving, reducers.data());
            if (!inflow->from) inflow->own = operands.cursor(leaving);
            round.will_write(inflow->into.size());
        }
    }

    static bool advance(Round& round, Inflow& inflow) {
        Cursor& into = inflow.into;
        if (!inflow.from) {
            if (const std::size_t bytes = std::min(into.left(), usual_step))
                CopyTask::copy(into, inflow.own, bytes, round.stores_);
            inflow.over = !into.left();
            return true;
        }
        bool moved = false;
        if (!inflow.from->open(into.size(), moved)) return moved;
        moved |= into.left() && round.receive(*inflow.from, into);
        // A long message has one of a few places in its link's line, which others may be awaiting.
        if ((inflow.over = !into.left() && inflow.from->acknowledged())) inflow.from.reset();
        return moved || inflow.over;
    }

    const instruction::Exchange& exchange_;
    const Statement own_;
    std::vector<int>& differing_;
    Inflow *first_, *last_;
    Drain drain_;
    bool matched_ = false;
};

template <class Kind, class... Arguments>
Kind& Round::make(Arguments&&... arguments) {
    Kind& task = *operands_.bump.make<Kind>(std::forward<Arguments>(arguments)...);
    tasks_.push_back(&task), running_.push_back(&task);
    task.sibling = std::exchange(heads_.back(), &task);
    return task;
}

void Round::begin_instruction() { heads_.push_back(nullptr); }

// The size of the whole result decides how it uses the caches.
void Round::will_write(std::size_t bytes) {
    written_ += bytes;
    const auto ranks = static_cast<int>(owner_.group->topology->local.size());
    if (written_ < strided_step) return;
    if (ranks >= cpu_tuning.streams_from_ranks) stores_ = stores_for(written_);
    // A swap, whose input and result are equally long, outgrows the cache at half the size.
    prefetching_ = written_ >= cpu_tuning.prefetch_from >> swapping_;
}

bool Round::prefers_direct(const void* send, std::size_t bytes) {
    if (!trial_.record) {
        Endpoint& endpoint = owner_.endpoint();
        Trials::Record& record = endpoint.trials.of(send, bytes);
        trial_ = {&record, record.next(endpoint.tuning.direct_handicap), bytes, {}};
        if (record.on_trial()) trial_.began = Clock::now();
    }
    return trial_.direct;
}

void Round::add_sender(const void* send, const int* peers, int count, Outgoing outgoing,
                       const Cursor& data, const Task* after, bool holds_back) {
    const Endpoint& endpoint = owner_.endpoint();
    const int first = owner_.group->topology->members[*peers];
    if (count == 1 && !after && data.size() <= endpoint.eager_limit(first))
        return send_eagerly(owner_, *peers, outgoing, data);
    // A reduction keeps to the ring, where it reads each operand while that is still in the cache.
    if (count == 1 && data.flat() && data.size() >= direct_from && endpoint.near(first) &&
        outgoing.may_lend && !outgoing.reduced && !outgoing.trails)
        outgoing.direct = prefers_direct(send, data.size());
    make<SendTask>(owner_, peers, count, outgoing, data, after, holds_back);
    swapping_ |= outgoing.answered;
}

void Round::add(const instruction::Send& send, Tag tag) {
    using instruction::Send;
    begin_instruction();
    const Cursor data = operands_.cursor(send.data);
    if (!data.size()) return;
    const Endpoint& endpoint = owner_.endpoint();
    const auto& members = owner_.group->topology->members;

    const Task* after = instruction_at(send.after);
    const bool overwritten = send.hazard == Send::overwritten ||
                             (send.hazard == Send::if_in_place && operands_.in_place);
    Outgoing outgoing{tag};
    outgoing.may_lend = !overwritten, outgoing.trails = after;
    outgoing.reduced = send.reduced, outgoing.answered = send.answered;
    outgoing.streams = send.streams;
    const bool share =
        data.size() >= shared_ring_from && !Sender::in_heap(endpoint, outgoing, data);
    int *near = operands_.bump.take<int>(send.peers.size()), sharing = 0;
    for (const int& peer : send.peers) {
        if (share && endpoint.near(members[peer])) near[sharing++] = peer;
        else add_sender(&send, &peer, 1, outgoing, data, after, overwritten);
    }
    if (sharing) add_sender(&send, near, sharing, outgoing, data, after, overwritten);
}

void Round::add(const instruction::Receive& receive, Tag tag) {
    begin_instruction();
    const Cursor into = operands_.cursor(receive.data);
    if (!into.size()) return;
    make<ReceiveTask>(owner_, receive.peer, tag, Posted::array, into);
    will_write(into.size());
}

void Round::add(const instruction::Pairwise& pairwise, Tag tag) {
    begin_instruction();
    pairwise_ = &pairwise, pairwise_tag_ = tag;
    windows_[0].turn = windows_[1].turn = 0;
    fill_windows();
}

// Ends the finished transfers of a `Pairwise`, which frees their rings, and begins the next.
bool Round::fill_windows() {
    const auto& [sends, receives, channel, most, sent_early, answered, reduced] = *pairwise_;
    const int rank = owner_.group->rank, turns = windows_[0].turn + windows_[1].turn;
    for (Window& window : windows_) {
        const auto ended = [&](Task* task) {
            if (!task->finished) return false;
            tasks_.erase(std::find(tasks_.begin(), tasks_.end(), task));
            return task->~Task(), true;
        };
        auto& tasks = window.under_way;
        tasks.erase(std::remove_if(tasks.begin(), tasks.end(), ended), tasks.end());
    }
    // Two transfers that swap rings have to end together.
    const bool at_once = std::max(sends.peers.count, receives.peers.count) <= most;
    const auto has_room = [&](const Window& window, const Transfers& all, int more) {
        return window.turn < all.peers.count &&
               (at_once || static_cast<int>(window.under_way.size()) + more < most);
    };

    Outgoing outgoing{pairwise_tag_};
    outgoing.answered = answered && at_once, outgoing.reduced = reduced;
    outgoing.streams = std::clamp(sends.peers.count - 1, 1, most);
    for (Window& window = windows_[0]; has_room(window, sends, owner_.waiter->unsent);) {
        const int turn = window.turn++, peer = sends.peer(turn);
        if (peer == rank) continue;
        const Cursor data = operands_.cursor(sends.data_at(turn), peer);
        if (data.size() <= owner_.early_limit(peer, sent_early)) continue;
        const std::size_t before = tasks_.size();
        add_sender(pairwise_, operands_.bump.make<int>(peer), 1, outgoing, data, nullptr, false);
        if (!at_once && tasks_.size() > before) window.under_way.push_back(tasks_.back());
    }
    for (Window& window = windows_[1]; has_room(window, receives, 0);) {
        const int turn = window.turn++, peer = receives.peer(turn);
        if (peer == rank) continue;
        const Cursor into = operands_.cursor(receives.data_at(turn), peer);
        if (!into.size()) continue;
        Task& task = make<ReceiveTask>(owner_, peer, pairwise_tag_, Posted::array, into);
        if (!at_once) window.under_way.push_back(&task);
        will_write(into.size());
    }
    if (windows_[0].turn == sends.peers.count && windows_[1].turn == receives.peers.count)
        pairwise_ = nullptr;
    return windows_[0].turn + windows_[1].turn != turns;
}

void Round::add(const instruction::Relay& relay, Tag tag) {
    begin_instruction();
    make<RelayTask>(owner_, relay, tag, operands_);
}

void Round::add(const instruction::Copy& copy) {
    begin_instruction();
    const Task* after = instruction_at(copy.after);
    const auto add_cursors = [&](Cursor into, Cursor from) {
        if (into.size() != from.size()) throw Fault{Fault::garbled};
        if (!into.size() || (into.flat() && into.flat() == from.flat())) return;
        if (!after && into.size() <= usual_step / 8)
            return CopyTask::copy(into, from, into.size(), Stores::cached);
        make<CopyTask>(into, from, after);
        will_write(into.size());
    };
    if (const auto into = operands_.one_run(copy.into))
        if (const auto from = operands_.one_run(copy.from))
            return add_cursors({into->data, into->bytes}, {from->data, from->bytes});
    if (after || !operands_.whole(copy.into) || !operands_.whole(copy.from))
        return add_cursors(operands_.cursor(copy.into), operands_.cursor(copy.from));
    Bump& bump = operands_.bump;
    const Operand targets = operands_.select(copy.into), sources = operands_.select(copy.from);
    for (int i = 0; i < targets.count; ++i) {
        const Array &into = targets.arrays[i], &from = sources.arrays[i];
        if (!into.wire_bytes() || same_elements(into, from)) continue;
        if (into.strides && from.strides && !into.format && !from.format) {
            make<BoxTask>(into, from, bump);
            will_write(into.wire_bytes());
        } else {
            add_cursors({&into, 1, 0, into.wire_bytes(), bump},
                        {&from, 1, 0, from.wire_bytes(), bump});
        }
    }
}

void Round::add(const instruction::Reduce& reduce, Tag tag) {
    begin_instruction();
    const Cursor into = operands_.cursor(reduce.into);
    if (!into.size()) return;
    make<ReduceTask>(*this, reduce, tag, into);
    will_write(into.size());
}

[[gnu::noinline]] void Round::add_stamp(Outgoing& outgoing, Stamp stamp) {
    const auto [description, bytes] = outgoing.description;
    char* longer = operands_.bump.take<char>(bytes + sizeof stamp);
    std::memcpy(longer, description, bytes), std::memcpy(longer + bytes, &stamp, sizeof stamp);
    outgoing.description = {longer, bytes + sizeof stamp}, outgoing.stamped = true;
}

void Round::add(const instruction::Post& post, const int& dest, Tag tag, bool answered,
                Stamp stamp) {
    begin_instruction();
    Outgoing outgoing{tag, operands_.describe(post.operand, -1), post.object};
    if (stamp.running) add_stamp(outgoing, stamp);
    if (post.progress >= 0 && operands_[post.operand].wire_bytes()) {
        auto* progress = reinterpret_cast<std::int64_t*>(operands_[post.progress].arrays->data);
        if (__atomic_load_n(progress, __ATOMIC_ACQUIRE) != instruction::Post::ready) {
            outgoing.trails = true, outgoing.may_lend = false;
            const Cursor data = operands_.cursor(operands_[post.operand]);
            return void(make<LateSendTask>(owner_, &dest, outgoing, data, progress));
        }
    }
    outgoing.answered = answered;
    add_sender(&post, &dest, 1, outgoing, operands_.cursor(operands_[post.operand]), nullptr,
               false);
}

void Round::add(const instruction::Take& take, int source, Tag tag, Match& match) {
    begin_instruction();
    make<TakeTask>(owner_, take, source, tag, match);
}

void Round::add(const instruction::Exchange& exchange, Tag tag, Statement own, Stamp stamp,
                std::vector<int>& differing) {
    begin_instruction();
    const char* statement = reinterpret_cast<char*>(operands_.bump.make<Statement>(own));
    Outgoing outgoing{tag, {statement, sizeof own}};
    if (stamp.running) add_stamp(outgoing, stamp);
    outgoing.reduced = exchange.ordered;  // Not `answered`: a receiver may end before its send.
    outgoing.streams = static_cast<int>(exchange.neighbors.size());
    for (const auto& neighbor : exchange.neighbors)
        if (neighbor.peer != owner_.group->rank)
            add_sender(&exchange, &neighbor.peer, 1, outgoing, operands_.cursor(neighbor.leaving),
                       nullptr, false);
    make<ExchangeTask>(*this, exchange, tag, own, differing);
}

bool Round::receive(Receiver& from, Cursor& into) {
    if (from.fills(into)) return from.fill(into);
    const Span next = from.peek(std::min(into.left(), into.flat() ? usual_step : strided_step));
    if (!next.bytes) return false;
    if (into.flat() && (add_refill(from, next) || prefetching_))
        copy_in_blocks(into.take(next.bytes), next.data, next.bytes);
    else into.write(next.data, next.bytes, stores_);
    from.consume(next.bytes);
    finish_refills(next.bytes);
    return true;
}

bool Round::add_refill(const Receiver& from, Span reading) {
    ShmSend* stream = from.swap();
    if (!stream || !(prefetching_ || cpu_tuning.refills_in_cache)) return false;
    const char* source = stream->refill_source(reading.data, reading.bytes);
    if (source) refills_.push_back({stream, const_cast<char*>(reading.data), source});
    return source;
}

// Calls `block(at, bytes)` to write a step to `out`. The blocks are short, so that reads from
// memory, reads from a peer's cache and writes are all under way at once. `in` may be null, and
// `element` is the size of what is reduced, or 0 for a copy.
template <class Block>
void Round::in_blocks(char* out, const char* in, std::size_t bytes, std::size_t element,
                      Block block) {
    if (refills_.empty() && !prefetching_) return block(0, bytes);
    const auto fetch = [&](std::size_t at) {
        if (stores_ == Stores::cached) prefetch_to_write(out + at);
        if (in && refills_.empty()) prefetch_to_read(in + at);
        for (const Refill& refill : refills_) {
            prefetch_to_read(refill.from + at);
            if (at < bytes) prefetch_to_write(refill.ring + at);  // The peer may hold the rest.
        }
    };
    // A copy through the cache pays for each block by writing its ends twice.
    const bool copying = stores_ == Stores::cached && !element;
    const std::size_t usual = cpu_tuning.short_blocks && !copying ? short_block : long_block;
    const std::size_t length = prefetching_ ? fetched_block : usual;
    // Blocks end with the lines of `out`, unless that could cut an element.
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(out) % line;
    std::size_t end = head % std::max(element, sizeof(double)) ? 0 : head;
    for (std::size_t at = 0; at < bytes; at = end) {
        end = std::min(end + length, bytes);
        for (std::size_t each = at; prefetching_ && each < end; each += line)
            fetch(each + fetch_distance);
        block(at, end - at);
        for (const Refill& refill : refills_)
            copy_piece(refill.ring + at, refill.from + at, end - at, Stores::cached);
    }
}

void Round::copy_in_blocks(char* into, const char* from, std::size_t bytes) {
    in_blocks(into, from, bytes, 0, [&](std::size_t at, std::size_t length) {
        copy_piece(into + at, from + at, length, stores_);
    });
}

void Round::finish_refills(std::size_t bytes) {
    for (const Refill& refill : refills_) refill.stream->refilled(bytes);
    refills_.clear();
}

bool Round::advance(bool& moved) {
    bool stepped = false, ended = false;
    for (Task* task : running_) stepped |= task->step(*this), ended |= task->finished;
    if (stepped && stores_ == Stores::streaming) order_stores(stores_);
    moved |= stepped;
    if (ended) {
        const auto finished = [](const Task* task) { return task->finished; };
        running_.erase(std::remove_if(running_.begin(), running_.end(), finished), running_.end());
    }
    if (pairwise_) moved |= fill_windows();
    if (pairwise_ || !running_.empty()) return false;
    if (trial_.began != Clock::time_point())
        trial_.record->report(trial_.direct,
                              1.0 * (Clock::now() - trial_.began).count() / trial_.bytes);
    end();
    return true;
}

bool Round::blocked() const {
    return std::all_of(running_.begin(), running_.end(),
                       [](Task* task) { return task->blocked(); });
}

std::vector<int> Round::awaited() const {
    std::vector<int> ranks;
    for (const Task* task : running_) task->list_awaited(ranks);
    return ranks;
}

std::vector<int> Round::silent() const {
    std::vector<int> ranks;
    for (const Task* task : running_) task->list_silent(ranks);
    return ranks;
}

bool Round::abandon() {
    bool held = false;
    for (Task* task : running_) held |= task->abandon();
    running_.clear(), refills_.clear();
    end();
    return held;
}

void Round::end() {
    for (Task* task : tasks_) task->~Task();
    tasks_.clear(), heads_.clear();
    pairwise_ = nullptr, windows_[0].under_way.clear(), windows_[1].under_way.clear();
    trial_ = {}, written_ = 0, stores_ = Stores::cached, prefetching_ = swapping_ = false;
}

}  // namespace mpicoll

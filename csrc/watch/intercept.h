// What each kind of call notes, before and after the real one. Its arguments pass unchanged.
#pragma once

#include <utility>

#include "watch/state.h"

namespace mpicoll::watch {

// `large` says that the call's counts are of 64 bits.
template <Call call, bool large, class... Words>
class Interception {
  public:
    [[gnu::always_inline]] static int run(const void* caller, Words... words) {
        if (!next_.load(std::memory_order_relaxed)) find(caller);
        const auto real = [&] { return next_.load(std::memory_order_relaxed)(words...); };
        Thread* thread = watching.load(std::memory_order_acquire) ? this_thread() : nullptr;
        if (!thread) return real();
        const Interception made{*thread, reinterpret_cast<Word>(caller), {words...}};
        if constexpr (form.kind == Kind::release) return made.release(), real();
        else if constexpr (form.has('R')) return made.with_requests(real);
        else return made.communicate(real);
    }

    Thread& thread_;
    const Word caller_;
    const Word words_[sizeof...(Words)];

  private:
    using Function = int (*)(Words...);
    static constexpr Signature form = signature(call);
    static constexpr bool makes = form.has('o') || form.has('p') || form.has('q');
    static constexpr bool is_collective =
        form.kind == Kind::collective || form.kind == Kind::neighborhood;
    static inline std::atomic<Function> next_{nullptr};

    [[gnu::cold, gnu::noinline]] static void find(const void* caller) {
        next_ = reinterpret_cast<Function>(find_next(call, large, caller));
    }

    // 0 if the call has no such parameter.
    template <char role>
    Word word() const {
        if constexpr (form.has(role)) return words_[form.at(role)];
        else return 0;
    }
    template <char role>
    int number() const {
        return static_cast<int>(word<role>());
    }
    template <char role>
    int output(int index = 0) const {
        return reinterpret_cast<const int*>(word<role>())[index];
    }
    // A file is a pointer in every MPI.
    template <char role>
    Word pointee() const {
        if (!word<role>()) return 0;
        if (role == 'F' || role == 'p') return *reinterpret_cast<const Word*>(word<role>());
        return mpi.handle_at(word<role>());
    }
    Word subject() const {
        return mpi.handle(word<'c'>() | word<'w'>()) | word<'f'>() | pointee<'F'>() |
               pointee<'W'>();
    }

    void release() const {
        if constexpr (form.has('C')) return remove_comm(pointee<'C'>());
        Request* request = find_request(pointee<'R'>());
        const Request freed = request ? std::exchange(*request, {}) : Request{};
        if (freed.state == Request::State::active && freed.transfer.sends)
            keep_for_good(freed.transfer);
    }

    template <class Real>
    int communicate(Real real) const {
        using State = Request::State;
        using Sort = Comm::Sort;
        const Word handle = subject();
        Comm* comm = find_comm(handle);
        if (comm && comm->ignored && !makes) {
            const int error = real();
            if (form.has('r') && !error) new_request(State::ignored);
            return error;
        }
        const std::uint64_t name = comm ? comm->name : 0;
        if constexpr (form.kind == Kind::probe) {
            const int error = real();
            // A message that is only looked at is still there.
            if (form.has('g') && !error && output<'g'>()) return thread_.progress.add(), 0;
            describe(thread_.transfers[0], name, 0), thread_.polled = call, thread_.polls.add();
            return error;
        }
        const bool from_mpi4py = caller_ - python.checked_from < python.checked_bytes;
        if (!from_mpi4py || !comm || comm->sort != Sort::intra)
            ++thread_.calls[static_cast<int>(call)];

        const std::uint64_t ordinal = comm && is_collective ? comm->begin_collective(call) : 0;
        if (!form.has('r')) {
            describe(thread_.transfers[0], name, ordinal);
            if (form.has('d') && form.has('s')) describe<false>(thread_.transfers[1], name, 0);
            thread_.block(call);
        }
        const int error = real();
        thread_.unblock();
        if (form.has('F') || form.has('W')) remove_comm(handle);
        if (error && ordinal) comm->erred = true;
        if (error) return error;

        if (call == Call::Bsend || call == Call::Ibsend) {
            Transfer send;
            describe(send, name, 0), keep_for_good(send);
        }
        constexpr State state = form.kind == Kind::persistent ? State::inactive : State::active;
        if (form.has('r')) describe(new_request(state).transfer, name, ordinal);
        if (form.has('o')) add_comm(pointee<'o'>(), Sort::intra, comm, call, number<'k'>());
        if (form.has('p')) add_comm(pointee<'p'>(), Sort::file, comm, call, 0);
        if (form.has('q')) add_comm(pointee<'q'>(), Sort::window, comm, call, 0);
        return 0;
    }

    // In place: to copy a struct that has just been written would wait for all earlier stores, and
    // so for MPI's own to a peer's cache.
    template <bool sends = form.has('d')>
    void describe(Transfer& into, std::uint64_t comm, std::uint64_t ordinal) const {
        into.comm = comm, into.number = ordinal, into.call = call, into.sends = sends;
        into.count = large ? static_cast<std::int64_t>(word<'n'>()) : number<'n'>();
        into.peer = sends ? number<'d'>() : number<'s'>();
        into.tag = sends ? number<'t'>() : number<'u'>();
    }

    Request& new_request(Request::State state) const {
        const Word handle = pointee<'r'>();
        Request& request = requests[bucket_of(handle, request_bits)];
        return request.handle = handle, request.state = state, request;
    }

    // MPI overwrites the handles of complete requests, so they are copied first.
    template <class Real>
    int with_requests(Real real) const {
        const int count = form.has('N') ? number<'N'>() : 1;
        Word* handles = count > 0 && word<'R'>() ? thread_.make_room(count) : nullptr;
        if (!handles) return real();
        const Request* first = find_request(mpi.handle_at(word<'R'>()));
        if (first && first->state == Request::State::ignored) return real();
        bool any = false;
        for (int i = 0; i < count; ++i)
            any |= (handles[i] = mpi.handle_at(word<'R'>(), i)) != mpi.null_request;
        if (!any) return real();
        thread_.count = count;

        if (form.kind == Kind::wait) thread_.block(call);
        const int error = real();
        if (form.kind == Kind::test && !error && !(form.has('g') ? output<'g'>() : output<'O'>()))
            return thread_.polled = call, thread_.polls.add(), 0;
        thread_.unblock();

        const auto note = [&](int index) {
            if (Request* request = index >= 0 ? find_request(handles[index]) : nullptr)
                request->state =
                    form.kind == Kind::start ? Request::State::active : Request::State::inactive;
        };
        if (form.has('i') && !error) note(output<'i'>());
        else if (form.has('O') && !error)
            for (int i = 0; i < output<'O'>(); ++i) note(output<'I'>(i));
        else
            for (int i = 0; i < count; ++i) note(i);
        return error;
    }
};

}  // namespace mpicoll::watch

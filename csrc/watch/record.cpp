#include "watch/record.h"

#include <sys/time.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "watch/post.h"
#include "watch/tasks.h"

namespace mpicoll::watch {
namespace {

constexpr int most_probed = 64;  // Senders of one communicator.

// Writes the commas of a list.
class List {
  public:
    List(FILE* out, const char* name) : out_(out) { std::fprintf(out, ",\"%s\":[", name); }
    ~List() { std::fputc(']', out_); }
    FILE* item() { return std::fputs(items_++ ? "," : "", out_), out_; }

  private:
    FILE* out_;
    int items_ = 0;
};

void write_text(FILE* out, const char* name, const char* text) {
    std::fprintf(out, ",\"%s\":\"", name);
    for (; text && *text; ++text) {
        const unsigned char letter = *text;
        const bool plain = letter >= ' ' && letter != '"' && letter != '\\';
        std::fprintf(out, plain ? "%c" : "\\u%04x", letter);
    }
    std::fputc('"', out);
}

const char* truth(bool value) { return value ? "true" : "false"; }

void write_transfer(FILE* out, const Transfer& transfer) {
    const Signature& form = signature(transfer.call);
    const bool is_message = form.has('d') || form.has('s');
    const char* kind = is_message                        ? (transfer.sends ? "send" : "receive")
                       : form.kind == Kind::collective   ? "collective"
                       : form.kind == Kind::neighborhood ? "neighborhood"
                                                         : "other";
    const int peer = !is_message || transfer.peer == mpi.proc_null ? nobody
                     : transfer.peer == mpi.any_source             ? anyone
                                                                   : transfer.peer;
    std::fprintf(out, "[\"%s\",\"%s\",%lu,%lu,%d,%d,%ld]", form.name, kind, transfer.comm,
                 transfer.number, peer, transfer.tag == mpi.any_tag ? anyone : transfer.tag,
                 transfer.count);
}

void write_awaited(FILE* out, const Thread& thread, const Signature& form) {
    List list(out, "transfers");
    if (form.kind == Kind::none) return;
    if (!form.has('R')) {
        write_transfer(list.item(), thread.transfers[0]);
        if (form.has('d') && form.has('s')) write_transfer(list.item(), thread.transfers[1]);
        return;
    }
    for (int index = 0, count = thread.count; index < count; ++index) {
        const Word handle = thread.awaited[index];
        const Request* request = find_request(handle);
        if (request && request->state == Request::State::active)
            write_transfer(list.item(), request->transfer);
        else if (handle != mpi.null_request &&
                 !(request && signature(request->transfer.call).kind == Kind::persistent))
            write_transfer(list.item(), {});
    }
}

const Thread* find_thread(int task) {
    for (int index = 0; index < threads_used; ++index)
        if (threads[index].task == task) return &threads[index];
    return nullptr;
}

void write_thread(FILE* out, int task, const Stillness& still, bool stacks) {
    const Thread* thread = find_thread(task);
    const bool polls = thread && still.is_polling(*thread), is_main = task == getpid();
    const Call call = polls ? thread->polled : thread ? thread->blocked.load() : Call::none;
    const bool is_published =
        thread && thread->published && (thread->published_blocks || (polls && call == Call::none));
    const tasks::Sleep sleep = tasks::sleep_of(task);
    char name[32], status[8192];
    tasks::read_file(task, "comm", name, sizeof name), name[std::strcspn(name, "\n")] = 0;
    tasks::read_file(task, "status", status, sizeof status);
    const char* switches = std::strstr(status, "\nvoluntary_ctxt_switches:");

    std::fprintf(out, "{\"task\":%d,\"main\":%s,\"polling\":%s,\"polls\":%lu,\"parked\":%s", task,
                 truth(is_main), truth(polls), thread ? thread->polls.get() : 0,
                 truth(sleep.for_ever));
    std::fprintf(out, ",\"switches\":%ld,\"published\":%s",
                 switches ? std::atol(std::strchr(switches, ':') + 1) : -1,
                 is_published ? thread->published : "null");
    write_text(out, "name", name), write_text(out, "call", signature(call).name);
    const bool wanted = call != Call::none || is_main || (sleep.resumable && !sleep.for_ever);
    char* stack = stacks && wanted && !is_published ? tasks::python_stack(task) : nullptr;
    write_text(out, "stack", stack), std::free(stack);
    static const Thread idle{};
    write_awaited(out, thread ? *thread : idle, signature(call));
    std::fputc('}', out);
}

// MPI shows only the first message from each rank.
void write_unmatched(FILE* out, const Comm& comm) {
    List list(out, "unmatched");
    Mpi::Status status;
    const auto probe = [&](int source) {
        int found = 0;
        return !mpi.Iprobe(source, mpi.any_tag, comm.handle, &found, &status) && found;
    };
    if (!comm.probeable || !post::through_mpi || !probe(mpi.any_source)) return;
    const int first = comm.size > most_probed ? mpi.source_of(status) : 0;
    for (int source = first; source < comm.size && source < first + most_probed; ++source)
        if (probe(source)) std::fprintf(list.item(), "[%d,%d]", source, mpi.tag_of(status));
}

void write_comm(FILE* out, const Comm& comm) {
    char given[256] = "";
    int length;
    if (comm.probeable && post::through_mpi) mpi.Comm_get_name(comm.handle, given, &length);
    std::fprintf(out, "{\"name\":%lu,\"rank\":%d,\"size\":%d,\"inter\":%s,\"issued\":%lu",
                 comm.name, comm.rank, comm.size, truth(comm.sort == Comm::Sort::inter),
                 comm.issued);
    std::fprintf(out, ",\"erred\":%s,\"set_up\":%lu", truth(comm.erred), comm.set_up);
    write_text(out, "label", *given && std::strncmp(given, "MPI", 3) ? given : comm.label);
    write_unmatched(out, comm);
    {
        List list(out, "history");
        for (std::uint64_t calls = comm.history; calls; calls >>= 8)
            std::fprintf(list.item(), "\"%s\"", signatures[calls & 0xff].name);
    }
    std::fputc('}', out);
}

}  // namespace

char* make_record(char letter, long question, const Stillness& still, bool stacks, int markers) {
    char* text = nullptr;
    std::size_t bytes;
    FILE* out = open_memstream(&text, &bytes);
    if (!out) return nullptr;
    itimerval alarm{};
    getitimer(ITIMER_REAL, &alarm);
    std::fprintf(out, "%c{\"question\":%ld,\"rank\":%d,\"epoch\":%lu,\"markers\":%d", letter,
                 question, post::rank, still.epoch, markers);
    // No fractions, whose spelling depends on the program's locale.
    std::fprintf(out, ",\"still_ms\":%ld,\"alarm_ms\":%ld", static_cast<long>(still.seconds * 1e3),
                 alarm.it_value.tv_sec * 1000 + (alarm.it_value.tv_usec + 999) / 1000);
    {
        List list(out, "threads");
        tasks::for_each([&](int task) {
            if (!tasks::is_mpis(task)) write_thread(list.item(), task, still, stacks);
        });
    }
    {
        List list(out, "pending");
        for (const Request& request : requests)
            if (request.state == Request::State::active && request.transfer.call != Call::none)
                write_transfer(list.item(), request.transfer);
    }
    {
        List list(out, "comms");
        for (const auto& first : comms)
            for (const Comm* comm = first; comm; comm = comm->next)
                if (comm->handle && !comm->ignored) write_comm(list.item(), *comm);
    }
    std::fputc('}', out), std::fclose(out);
    return text;
}

}  // namespace mpicoll::watch

#include "watch/monitor.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "watch/post.h"
#include "watch/record.h"
#include "watch/tasks.h"

namespace mpicoll::watch::monitor {

Judge judge;
double timeout = INFINITY;

namespace {

// The first letter of a message. The judge writes the last five.
enum : char {
    roll_call = 'c',
    present = 'p',
    record = 'r',
    marker = 'm',
    ask = 'a',
    ask_with_stacks = 's',
    send_markers = 'f',
    reported = 'd',
    end_job = 'e',
};

// Seconds.
constexpr double answers_after = 1, second_look = 4, standstill_after = 10;
constexpr double longest_step = 0.5;  // In a longer one the process was suspended.
constexpr double stagger = 0.5;       // For each doubling of the rank.

constexpr int fan_out = 16, reports_kept = 8;

Stillness still;
double now = 0, last_look = 0, attentive_until = 0, overdue_at = 0;
bool handed_over = false, is_helper = false;
std::uint64_t reports[reports_kept];  // Digests of those that have been printed.
int report_count = 0;

// The answers to rank 0's question, who stands still?
struct Roll {
    bool is_open() const { return asked > 0; }

    int first, asked, answered, latest;
    double age;
    std::uint64_t epochs, collective;
    bool polls, in_mpi;
} roll;
double next_roll = 0;
// It grows with each false start, lest a program of long transfers pay for a judge in every step.
double first_look = 1.2;

// The standstill that a judge has last looked at.
struct {
    std::uint64_t epochs;
    double age;
    bool reported;
} judged;

// In a process that has been told to end, even MPI_Abort may hang.
[[noreturn]] void abort_job(int status) {
    pthread_t last_resort;
    pthread_create(&last_resort, nullptr, [](void*) -> void* { sleep(3), _exit(1); }, nullptr);
    usleep(300'000);  // For the launcher to pass the report on, which MPI's own notice would bury.
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    mpi.Abort(mpi.world, status);
    _exit(status);
}

void call_judge(bool overdue) {
    char line[64 + 20 * reports_kept];
    const long limit = std::isinf(timeout) ? -1 : static_cast<long>(std::min(timeout, 1e9) * 1e3);
    int length = std::sprintf(line, "%d %d %ld %d %d", post::rank, post::size, limit, overdue,
                              judged.reported);
    for (const std::uint64_t digest : reports)
        length += std::sprintf(line + length, " %lu", digest);
    judge.start(line);
}

void ask_more() {
    const int most = std::min<long>(post::size, 1 + long{roll.asked} * fan_out);
    for (const char text[] = {roll_call, 0}; roll.asked < most; ++roll.asked)
        post::send((roll.first + roll.asked) % post::size, text);
}

// The age of a standstill at which a judge is worth its start.
double next_due() {
    const bool may_be_proved = roll.in_mpi && !roll.polls && !roll.collective;
    double due = judged.age < standstill_after ? standstill_after : 2 * judged.age;
    if (may_be_proved && judged.age < second_look) due = judged.age ? second_look : first_look;
    return judged.age < timeout ? std::min(due, timeout) : due;
}

void conclude_roll() {
    if (roll.epochs != judged.epochs) judged = {roll.epochs, 0, false};
    const double early = next_due() - roll.age;
    if (early <= 0 && !judge.is_running()) {
        if (judged.age == 0) first_look = std::min(1.25 * first_look, standstill_after);
        judged.age = roll.age, call_judge(false);
    }
    next_roll = now + std::clamp(early, 0.2, std::max(1.0, still.seconds / 8));
    const int slowest = roll.latest;
    roll = {}, roll.first = slowest;
}

void count_answer(int from, const char* text) {
    long age_ms;
    std::uint64_t epoch, collective;
    int polls, in_mpi;
    if (std::sscanf(text, "%ld %lu %lu %d %d", &age_ms, &epoch, &collective, &polls, &in_mpi) < 5)
        return;
    if (!roll.answered++) roll.age = INFINITY, roll.collective = collective;
    if (age_ms * 1e-3 < roll.age) roll.age = age_ms * 1e-3, roll.latest = from;
    if (collective != roll.collective) roll.collective = 0;
    roll.epochs += mix(from, epoch), roll.polls |= polls, roll.in_mpi |= in_mpi;
    if (roll.answered == post::size) conclude_roll();
    else if (roll.answered == roll.asked) ask_more();
}

void handle(int from, char* message) {
    char* text = message + 1;
    if (*message == roll_call) {
        char answer[96];
        std::sprintf(answer, "%c%ld %lu %lu %d %d", present, static_cast<long>(still.seconds * 1e3),
                     still.epoch, still.collective, still.polls, still.in_mpi);
        post::send(from, answer);
    } else if (*message == present) {
        count_answer(from, text);
    } else if (*message == record) {
        judge.tell(text);
    } else if (*message == ask || *message == ask_with_stacks) {
        char* answer = make_record(record, std::atol(text), still, *message == ask_with_stacks,
                                   post::under_way(marker));
        if (answer) post::send(from, answer);
        std::free(answer);
        attentive_until = now + 1;
        overdue_at = std::max(overdue_at, now + 5 * (from < post::rank));
    } else if (*message == send_markers) {
        for (const char empty[] = {marker, 0}; *text;) {
            const char* before = text;
            const long peer = std::strtol(text, &text, 10);
            if (text == before || peer < 0 || peer >= post::size) break;
            post::send(peer, empty);
        }
    }
}

// A line is a rank, or -1 for all, and a message for it.
void obey(char* line) {
    char* message;
    const long to = std::strtol(line, &message, 10);
    if (*message == end_job) abort_job(std::atoi(message + 1));
    if (*message == reported) {
        reports[report_count++ % reports_kept] = std::strtoul(message + 1, nullptr, 10);
        judged.reported = true;
    } else if (to >= 0) {
        post::send(to, message);
    } else {
        for (int rank = 0; rank < post::size; ++rank) post::send(rank, message);
    }
}

// Open MPI's file I/O crashes if a second thread drives it, unless mpicoll's engine keeps it away.
bool may_use_post() {
    if (!is_helper && !handed_over && python.mark_helper_thread)
        python.mark_helper_thread(), is_helper = true;
    return !(mpi.is_open_mpi && post::through_mpi && still.transfers_file && !is_helper);
}

// Gives the seconds until the next step.
double step() {
    const double clock = tasks::seconds_on(CLOCK_MONOTONIC);
    if (const double elapsed = std::min(clock - last_look, longest_step); elapsed > 0.05)
        last_look = clock, now += elapsed, still.look(elapsed);
    const bool overdue = still.longest_call > timeout + 1 + stagger * std::log2(1 + post::rank);
    if (still.seconds < std::min(answers_after, timeout) && !overdue && !judge.is_running())
        return 0.2;
    if (!may_use_post()) return 0.2;

    while (char* line = judge.hear()) obey(line);
    for (int from; char* message = post::receive(from);) handle(from, message), std::free(message);
    if (!judge.is_running()) {
        if (overdue && now > overdue_at) overdue_at = now + 5, call_judge(true);
        else if (!post::rank && !roll.is_open() && now > next_roll)
            ask_more(), attentive_until = now + 0.5;
    }
    return judge.is_running() || now < attentive_until ? 0.01 : 0.1;
}

void* run(void*) {
    pthread_setname_np(pthread_self(), "mpicoll");
    for (;;) {
        pollfd input{-1, POLLIN, 0};
        double pause;
        {
            const Lock held;
            if (handed_over) return nullptr;
            pause = step(), input.fd = judge.fd();
        }
        poll(&input, pause < 0.1, static_cast<int>(pause * 1e3));
    }
}

}  // namespace

const char* start() {
    const bool reaches_all = post::open();
    last_look = tasks::seconds_on(CLOCK_MONOTONIC);
    sigset_t all, before;  // Signals are for the program's own threads.
    pthread_t thread;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(&thread, nullptr, run, nullptr);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (error) return "no thread can be started";
    pthread_detach(thread);
    return reaches_all ? nullptr : "between nodes that needs MPI_THREAD_MULTIPLE";
}

void hand_over() {
    const Lock held;
    handed_over = true;
}

void serve() {
    const Lock held;
    if (handed_over) step();
}

void finish() {
    hand_over();
    post::close(serve);
    judge.stop();
}

}  // namespace mpicoll::watch::monitor

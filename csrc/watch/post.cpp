#include "watch/post.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "watch/state.h"

namespace mpicoll::watch::post {

int rank, size;
bool through_mpi;

namespace {

struct Letter {
    Letter* next;
    char* text;
    Word request;
    int to;
};

Word comm = 0;
Letter* outbox = nullptr;
std::uint64_t job;  // It keeps the sockets of two jobs apart.
int local = -1;

// An abstract name, which leaves no file behind.
struct Address {
    explicit Address(int of) {
        std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "mpicoll-%lx-%d", job, of);
    }
    Address() = default;
    sockaddr* get() { return reinterpret_cast<sockaddr*>(&name); }
    int owner() const {
        const char* dash = std::strrchr(name.sun_path + 1, '-');
        return dash ? std::atoi(dash + 1) : -1;
    }

    sockaddr_un name{AF_UNIX, {}};
    static constexpr socklen_t bytes = sizeof name - 1;
};

int make_socket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

bool open_socket() {
    const int yes = 1;
    local = make_socket();
    setsockopt(local, SOL_SOCKET, SO_PASSCRED, &yes, sizeof yes);
    bool reached = !bind(local, Address(rank).get(), Address::bytes);
    mpi.Barrier(comm);
    if (rank) return true;
    const int trial = make_socket();
    for (int peer = 0; peer < size && reached; ++peer)
        reached = !connect(trial, Address(peer).get(), Address::bytes);
    ::close(trial);
    return reached;
}

// Any user of the node can write to the socket, so only this one's messages count.
char* receive_locally(int& from) {
    for (ssize_t bytes; (bytes = recv(local, nullptr, 0, MSG_PEEK | MSG_TRUNC)) >= 0;) {
        Address sender;
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(ucred))];
        iovec room{std::calloc(bytes + 1, 1), static_cast<std::size_t>(bytes)};
        msghdr message{sender.get(), Address::bytes, &room, 1, control, sizeof control, 0};
        if (!room.iov_base) return nullptr;
        ucred user{0, ~getuid(), 0};
        if (recvmsg(local, &message, 0) == bytes && CMSG_FIRSTHDR(&message))
            std::memcpy(&user, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof user);
        from = sender.owner();
        if (user.uid == getuid() && from >= 0 && from < size)
            return static_cast<char*>(room.iov_base);
        std::free(room.iov_base);
    }
    return nullptr;
}

// After an error too.
bool is_complete(Word& request) {
    Mpi::Status status;
    int complete = 0;
    return mpi.Test(&request, &complete, &status) || complete;
}

bool has_left(Letter& letter) {
    if (through_mpi) return is_complete(letter.request);
    return sendto(local, letter.text, std::strlen(letter.text), MSG_NOSIGNAL,
                  Address(letter.to).get(), Address::bytes) >= 0 ||
           errno != EAGAIN;
}

void flush() {
    for (Letter** place = &outbox; *place;) {
        if (Letter* letter = *place; has_left(*letter))
            *place = letter->next, std::free(letter->text), std::free(letter);
        else place = &letter->next;
    }
}

template <class Ready>
void serve_until(void (*serve)(), Ready ready) {
    for (long nap = 1000; !ready(); nap += nap < 1'000'000 ? nap / 8 : 0) {
        serve();
        const timespec length{0, nap};
        nanosleep(&length, nullptr);
    }
}

void meet(void (*serve)()) {
    Word request = 0;
    if (!mpi.Ibarrier(comm, &request)) serve_until(serve, [&] { return is_complete(request); });
}

void discard() {
    for (int from; char* text = receive(from);) std::free(text);
}

}  // namespace

bool open() {
    int level = 0;
    timespec now;
    mpi.Comm_dup(mpi.world, &comm), mpi.Comm_set_errhandler(comm, mpi.errors_return);
    mpi.Comm_rank(comm, &rank), mpi.Comm_size(comm, &size), mpi.Query_thread(&level);
    clock_gettime(CLOCK_REALTIME, &now);
    const std::uint64_t own[] = {level == mpi.multiple,
                                 rank ? UINT64_MAX : mix(mix(getpid(), now.tv_sec), now.tv_nsec)};
    std::uint64_t agreed[2];
    mpi.Allreduce(own, agreed, sizeof own, mpi.byte, mpi.bitwise_and, comm);
    through_mpi = agreed[0], job = agreed[1];
    return through_mpi || open_socket();
}

void close(void (*serve)()) {
    meet(serve);
    if (through_mpi) serve_until(discard, [] { return !outbox; }), meet(discard);
    else ::close(local);
    mpi.Comm_free(&comm);
}

void send(int to, const char* text) {
    auto* letter = static_cast<Letter*>(std::malloc(sizeof(Letter)));
    if (!letter) return;
    *letter = {outbox, strdup(text), 0, to};
    const int bytes = static_cast<int>(std::strlen(text));
    if (!letter->text ||
        (through_mpi ? mpi.Issend(letter->text, bytes, mpi.byte, to, 0, comm, &letter->request)
                     : has_left(*letter)))
        std::free(letter->text), std::free(letter);
    else outbox = letter;
}

char* receive(int& from) {
    Mpi::Status status;
    int found = 0, bytes = 0;
    char* text = nullptr;
    if (!through_mpi) {
        text = receive_locally(from);
    } else if (!mpi.Iprobe(mpi.any_source, 0, comm, &found, &status) && found) {
        from = mpi.source_of(status), mpi.Get_count(&status, mpi.byte, &bytes);
        text = static_cast<char*>(std::calloc(bytes + 1, 1));
        if (text) mpi.Recv(text, bytes, mpi.byte, from, 0, comm, &status);
    }
    if (!text) flush();
    return text;
}

int under_way(char letter) {
    int count = 0;
    flush();
    for (const Letter* each = outbox; each; each = each->next) count += *each->text == letter;
    return count;
}

}  // namespace mpicoll::watch::post

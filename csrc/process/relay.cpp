#include "process/relay.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/thread.h"

namespace mpicoll {
namespace {

// False once the stream has ended.
bool pass_on(int source, int sink, const std::string& from = "", const std::string& to = "") {
    char buffer[1 << 14];
    ssize_t count = read(source, buffer, sizeof buffer);
    if (count <= 0) return false;
    std::string message(buffer, static_cast<size_t>(count));
    if (size_t at = message.find(from); at != message.npos) message.replace(at, from.size(), to);
    return send(sink, message.data(), message.size(), MSG_NOSIGNAL) ==
           static_cast<ssize_t>(message.size());
}

}  // namespace

void relay(int client, int server, std::string from, std::string to) {
    start_deaf([=] {
        // The client is looked at last and served first, so its end is seen before any later
        // answer, which belongs to whoever uses the server's socket next.
        pollfd ends[] = {{server, POLLIN, 0}, {client, POLLIN, 0}};
        for (bool open = true; open;) {
            if (poll(ends, 2, -1) <= 0) continue;
            open = ends[1].revents ? pass_on(client, server) : pass_on(server, client, from, to);
        }
        close(client);
        close(server);
    }).detach();
}

}  // namespace mpicoll

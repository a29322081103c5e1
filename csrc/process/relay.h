#pragma once

#include <string>

namespace mpicoll {

// Passes messages between two sockets in the background, until one ends, and then closes both.
// In those from `server`, the text `from` is replaced by `to`.
void relay(int client, int server, std::string from, std::string to);

}  // namespace mpicoll

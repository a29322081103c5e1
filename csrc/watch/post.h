// Carries the monitors' messages between the ranks of MPI_COMM_WORLD. All calls need the lock.
//
// They go through MPI where a second thread may call it. Otherwise they go through local sockets,
// and reach only this node.
#pragma once

#include <cstddef>

namespace mpicoll::watch::post {

extern int rank, size;
extern bool through_mpi;

// Collective. False on rank 0 if some ranks are out of its reach.
bool open();
// Collective. Calls `serve` until all ranks have come, and leaves no message behind.
void close(void (*serve)());

void send(int to, const char* text);
// The text of a message, which the caller frees, or null.
char* receive(int& from);
// How many messages that start with this letter have not yet been received.
int under_way(char letter);

}  // namespace mpicoll::watch::post

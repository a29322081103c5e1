// The thread that notices when the whole job stands still, and has a judge look at it.
//
// While its process moves, it only reads counters, and neither sends nor receives. Once rank 0 has
// stood still for a second, it calls the roll: first of the rank that was the last to answer, and
// then of ever more. Ranks answer only while they stand still too. So a job that waits for one slow
// rank costs a few messages, however large it is.
#pragma once

#include "watch/judge.h"

namespace mpicoll::watch::monitor {

extern Judge judge;
extern double timeout;  // Seconds after which a standstill, or a call of MPI's, ends the job.

// Collective. It gives the reason if ranks will not be watched, or null.
const char* start();
// MPI_Finalize may drop its locks. So from here on the thread rests, and the one that finalises
// has to call `serve` while it waits.
void hand_over();
void serve();
// Collective.
void finish();

}  // namespace mpicoll::watch::monitor

// All that this process knows of its waits, as the line of JSON that _diagnosis/records.py reads.
#pragma once

#include "watch/stillness.h"

namespace mpicoll::watch {

// It starts with `letter`, and the caller frees it. With `stacks`, threads are interrupted for
// their Python stacks. It needs the lock.
char* make_record(char letter, long question, const Stillness& still, bool stacks, int markers);

}  // namespace mpicoll::watch

// Gets the GIL promptly for a thread that answers peers while the program computes.
//
// Python demands the GIL back only after a whole switch interval in which its holder never let go,
// so a loop that does let go, but only for an instant, can keep it for seconds. While any thread
// has priority, the main thread is therefore asked, by a pending call, to stand aside for a moment.
#pragma once

#include "bindings/python.h"

namespace mpicoll {

// Neither needs the GIL. A thread may repeat either.
void take_priority();
void drop_priority();

void bind_gil(nb::module_& module);

}  // namespace mpicoll

// Gives up the GIL for a scope.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace mpicoll {

class WithoutGil {
  public:
    explicit WithoutGil(bool release = true) : state_(release ? PyEval_SaveThread() : nullptr) {}
    WithoutGil(const WithoutGil&) = delete;
    // Before 3.14, Python ends a daemon thread that wakes during shutdown by unwinding it, which
    // would free its callers' objects without the GIL. It is parked instead, as 3.14 does.
    ~WithoutGil() {
        try {
            if (state_) PyEval_RestoreThread(state_);
        } catch (...) {
            for (;;) pause();
        }
    }

  private:
    PyThreadState* state_;
};

}  // namespace mpicoll

// Tells Python code the status with which the interpreter is about to exit.
#pragma once

#include <Python.h>

namespace mpicoll {

// Has `hook(exception)` called when a SystemExit has left the main program, before the interpreter
// joins threads or runs atexit handlers. Returns false with an exception set on failure.
bool set_exit_hook(PyObject* hook);

}  // namespace mpicoll

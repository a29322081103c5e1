"""The calls of a communicator, and the gate that they all pass.

Each call is a generator of the form ``name(call, **arguments)``. It checks its arguments, opens the
call with what the ranks must agree on, moves the data through a transport, and returns the result.
Until it has opened the call, it may raise whatever it likes: the gate tells the other ranks.
"""

"""What a running communicator needs around the native executor."""

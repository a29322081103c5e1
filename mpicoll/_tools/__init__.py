"""The ``mpicoll`` command, and what its subcommands run."""

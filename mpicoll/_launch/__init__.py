"""How a process joins a job and how it leaves: settings, launchers, hooks and signals."""

"""The public calls and their docstrings."""

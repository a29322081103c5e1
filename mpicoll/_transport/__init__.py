"""Moves data among ranks that have agreed on a call. ``base`` defines the interface."""

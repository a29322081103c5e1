"""Reads the traces that a job has written, and summarises them."""

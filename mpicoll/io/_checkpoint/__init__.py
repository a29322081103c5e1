"""Checkpoints. docs/checkpoint-format.md describes what is stored.

From the bottom up: ``manifest`` is the format; ``writer`` and ``reader`` move blocks; ``folder``
commits and removes; ``plan`` deals out the files; ``save`` and ``load`` are the collective calls.
"""

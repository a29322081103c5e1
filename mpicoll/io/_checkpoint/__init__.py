"""Checkpoints. docs/checkpoint-format.md describes what is stored.

From the bottom up: ``index`` and ``manifest`` are the format; ``writer`` and ``reader`` move
blocks; ``folder`` commits and removes; ``plan`` deals out the arrays; ``save`` and ``load`` are the
collective calls.
"""

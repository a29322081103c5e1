"""Checkpoints. docs/checkpoint-format.md describes what is stored.

From the bottom up: ``storage`` hides the file system; ``dtypes``, ``scalars`` and ``manifest`` are
the format; ``writer`` and ``reader`` move one block; ``folder`` commits and removes; ``values`` and
``plan`` turn what the ranks pass into files; ``save`` and ``load`` are the collective calls.
"""

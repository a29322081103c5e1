"""What checkpoints and ordinary files have in common: moving arrays between ranks and bytes.

``dtypes`` and ``plain`` spell values as JSON. ``values`` and ``joining`` check what ranks pass to
be stored, and ``blocks`` what they ask to read. ``memory`` copies within a process, ``ranges`` from
a file, and ``exchange`` between ranks, in the ``tiles`` that suit the file.
"""

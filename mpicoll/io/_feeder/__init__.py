"""``feed``, which is in ``batches``, and the readers of one variable's samples.

``stored`` reads arrays. ``text`` reads text, once ``form`` has made out its top with ``lines``,
``header`` and ``dialect``. Ranks share the work through ``dealer``.
"""

"""The constants that decide the store's speed, its memory use and its patience."""

KiB = 1 << 10
MiB = 1 << 20

LEAST_BLOCK_ELEMENTS = 8192

# A transfer is cut into pieces. Those that a host adds or gathers should stay in its cache, while
# those that it sends straight from a block need only outweigh the cost of a message.
SEND_PIECE_BYTES = 512 * KiB
GET_PIECE_BYTES = 4 * MiB
ROW_PIECE_BYTES = 512 * KiB

# A body up to this size rides with its header. The two must fit in an eager packet, or a host that
# had matched half a request would wait for its sender and hear no other worker.
INLINE_BYTES = 2000

# What one worker may have in flight to one host, and what all workers together may. A piece that
# would cross the limit is still sent, and each counts as LEAST_PIECE_COST or more.
WINDOW_BYTES = 12 * MiB
HOST_WINDOW_BYTES = 256 * MiB
LEAST_PIECE_COST = 64 * KiB

# Optimisers work through this many elements at a time, to keep their temporaries in the cache.
OPTIMISER_ELEMENTS = 1 << 15

WATCH_SECONDS = 0.1  # between looks for ranks that have failed or left
CATCH_UP_SECONDS = 0.05  # that an overdue operation may go without advancing
LAST_WORDS_SECONDS = 0.5  # for which messages may trail the news that their sender has left
ANSWER_SECONDS = 1.5  # that a host has, to say whom it is waiting for
LEAVE_SECONDS = 1.0  # without progress, after which a failing rank stops waiting for others
READER_SECONDS = 0.1  # that an update waits for replies from its block, plus the time for a copy
COPY_BYTES_PER_SECOND = 1e9

"""The host's test matrix, on device arrays."""

from ranks.test_generated import *  # noqa: F403
from ranks.test_matrix import *  # noqa: F403

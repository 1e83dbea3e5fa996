"""The encoder and the heads, as Paddle layers over a packed sequence of tokens."""

import ernie_mt.backend  # noqa: F401

"""A counter-based random number generator, whose values do not depend on the back end, the threads or restarts."""

from typing import Any

NOISE_BITS = 24


def generate_noise_bits(counter: Any, column: Any, stream: Any) -> Any:
    """Return a uniform integer in [0, 2^NOISE_BITS). The arguments may be of any wrapping 32-bit integer type."""
    return (_mix_bits(_mix_bits(counter) + (column + stream * 0x01000193) * 0x61C88647) >> 8) & ((1 << NOISE_BITS) - 1)


def _mix_bits(x: Any) -> Any:
    # The masks turn arithmetic shifts into logical shifts.
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    return (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97

"""The data that the Python tests send."""

import numpy as np

# These sizes lie on both sides of each change of protocol.
SIZES = [1, 8, 1000, 8193, 70_000, 5_000_000]


def payload(seed: int, size: int) -> np.ndarray:
    """Return bytes that differ with the seed and with their position."""
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)

"""What the tests share: patience, data, and other processes."""

import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# No wait should come near this, even on a busy machine.
PATIENCE = 60
LARGE = 8 << 20
BIN = Path(sys.executable).parent


def payload(size: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def python(program: str, *arguments: object) -> list[str]:
    source = f"import ucx_rs\nPATIENCE = {PATIENCE}\n{textwrap.dedent(program)}"
    return [sys.executable, "-c", source, *map(str, arguments)]


def run(*command: object, **options: object) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, timeout=2 * PATIENCE, **options)


def output(*command: object) -> str:
    """Runs a command that must succeed, with no complaint."""
    ended = run(*command)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


class DLPackOnly:
    """An array that has no buffer protocol, as a tensor of PyTorch has none."""

    def __init__(self, array: np.ndarray) -> None:
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__

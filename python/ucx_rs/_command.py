"""The C library and the commands that come with the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_TREE = Path(__file__).resolve().parent / "tree"


def library_path() -> Path:
    """The package's `libucp.so.0`, which `ucx-run` preloads."""
    return _TREE / "lib" / "libucp.so.0"


def run() -> NoReturn:
    _execute("ucx-run")


def perftest() -> NoReturn:
    _execute("ucx-perftest")


def info() -> NoReturn:
    _execute("ucx-info")


def _execute(name: str) -> NoReturn:
    # Python ignores these signals, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    path = str(_TREE / "bin" / name)
    os.execv(path, [path, *sys.argv[1:]])

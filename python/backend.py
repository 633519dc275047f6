"""The build backend. It puts the tools and the C library into the package, and then calls maturin.

`PREBUILT_TOOLS` names a folder in which cargo has built them already.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import get_requires_for_build_wheel, prepare_metadata_for_build_wheel

__all__ = ["build_wheel", "get_requires_for_build_wheel", "prepare_metadata_for_build_wheel"]

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
HERE = Path(__file__).resolve().parent
TREE = HERE / "ucx_rs" / "tree"
PLACES = {
    "ucx-perftest": "bin/ucx-perftest",
    "ucx-info": "bin/ucx-info",
    "libucp_capi.so": "lib/libucp.so.0",
}


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    built = Path(os.environ.get("PREBUILT_TOOLS") or _build_tools())
    try:
        for folder in ("bin", "lib"):
            (TREE / folder).mkdir(parents=True, exist_ok=True)
        for name, place in PLACES.items():
            shutil.copy(built / name, TREE / place)
        shutil.copy(HERE / "ucx-run", TREE / "bin")
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    finally:
        shutil.rmtree(TREE)


def _build_tools() -> Path:
    subprocess.run(["cargo", "build", "--locked", "--release"], cwd=HERE.parent, check=True)
    describe = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    metadata = json.loads(subprocess.check_output(describe, cwd=HERE.parent))
    return Path(metadata["target_directory"]) / "release"

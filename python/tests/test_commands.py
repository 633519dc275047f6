"""The commands, the examples and the manual."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ucx_rs
from support import BIN, PATIENCE, output, run

HERE = Path(__file__).parent
RUN = BIN / "ucx-run"


@pytest.fixture(scope="module")
def client(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A program whose RPATH leads to another libucp.so.0, on which it fails."""
    folder = tmp_path_factory.mktemp("client")
    names = re.findall(r"^int (ucp_\w+)", (HERE / "client.c").read_text(), re.MULTILINE)
    (folder / "other.c").write_text("".join(f"int {name}() {{ return -1; }}\n" for name in names))
    other = folder / "libucp.so.0"
    output("cc", "-shared", "-fPIC", "-Wl,-soname,libucp.so.0", "-o", other, folder / "other.c")
    rpath = f"-Wl,--disable-new-dtags,-rpath,{folder}"
    output("cc", "-o", folder / "client", HERE / "client.c", other, rpath)
    assert run(folder / "client").returncode == 42
    return folder / "client"


def test_a_program_and_its_children_are_switched_over(client: Path) -> None:
    assert output(RUN, client) == ""
    ended = run(RUN, "--check", "sh", "-c", f"cat && {client} && exit 5", input="passed on")
    assert (ended.returncode, ended.stdout) == (5, "passed on")
    assert ended.stderr.endswith("ucx-rs was in use, over: self\n")


def test_the_check_fails_if_the_library_was_not_used(client: Path) -> None:
    for command, status in [(["true"], 3), (["env", "-u", "LD_PRELOAD", client], 42)]:
        ended = run(RUN, "--check", *command)
        assert ended.returncode == status
        assert "carried no connection" in ended.stderr


def test_open_mpi_is_told_to_pass_the_library_on(tmp_path: Path) -> None:
    launcher = tmp_path / "mpirun"
    for name, flags in [("Open MPI", "-x LD_PRELOAD -x UCX_NET_DEVICES "), ("HYDRA", "")]:
        launcher.write_text(f'#!/bin/sh\necho "({name})" "$@" $OMPI_MCA_pml')
        launcher.chmod(0o755)
        assert output(RUN, launcher, "-n", 2) == f"({name}) {flags}-n 2 ucx\n"


@pytest.mark.parametrize("flags", [[], ["--check"]])
def test_a_signal_reaches_the_command(flags: list[str]) -> None:
    script = "trap 'exit 9' TERM; echo ready; for _ in $(seq 600); do sleep 0.1; done"
    with subprocess.Popen([RUN, *flags, "sh", "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 9


def test_bad_usage_is_explained() -> None:
    assert output(RUN, "--path") == f"{ucx_rs.library_path()}\n"
    for arguments, status, cause in [([], 2, "Usage"), (["-z"], 2, "no flag"), (["?"], 127, "?")]:
        ended = run(RUN, *arguments)
        assert ended.returncode == status and cause in ended.stderr


def test_the_tools_run() -> None:
    assert "shm" in output(BIN / "ucx-info", "-d")
    assert "put_lat" in output(BIN / "ucx-perftest", "--help")


@pytest.mark.parametrize("transport", ["all", "tcp"])
@pytest.mark.parametrize(
    ("name", "phrase"), [("prefill_decode", "has 100 blocks"), ("asyncio_server", "were sorted")]
)
def test_an_example_runs(name: str, phrase: str, transport: str) -> None:
    path = HERE.parent / "examples" / f"{name}.py"
    assert phrase in output("env", f"UCX_TLS={transport}", sys.executable, path)


def test_the_manuals_programs_run() -> None:
    programs = re.findall("```python\n(.*?)```", (HERE.parent / "python.md").read_text(), re.DOTALL)
    assert programs
    for program in programs:
        output(sys.executable, "-c", program)

"""Workers and other processes for the tests."""

import subprocess
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import pytest

import ucx_rs
from support import PATIENCE, python


@pytest.fixture(params=["shm", "tcp"])
def settings(request: pytest.FixtureRequest) -> dict[str, str]:
    return {"TLS": request.param}


@pytest.fixture
def pair(settings: dict[str, str]) -> Iterator[SimpleNamespace]:
    """Two workers, and an endpoint from `near` to `far`."""
    with ucx_rs.Worker(settings) as near, ucx_rs.Worker(settings) as far:
        endpoint = near.connect(far.address)
        endpoint.connected().wait(PATIENCE)
        assert settings["TLS"][:3] in endpoint.report()
        yield SimpleNamespace(near=near, far=far, endpoint=endpoint)


@pytest.fixture
def start() -> Iterator[Callable[..., subprocess.Popen[str]]]:
    """Starts Python programs, which are killed after the test."""
    processes = []

    def start(program: str, *arguments: object) -> subprocess.Popen[str]:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(python(program, *arguments), text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()

"""Checks NIXL's reads, writes and notifications between two processes."""

import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from nixl_cu12 import nixl_agent

from payloads import payload

BLOCK, BLOCKS = 64 << 10, 128
SIZE = BLOCK * BLOCKS
PATIENCE = 30


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it has waited too long"
        time.sleep(0.001)


def receive(pipe: Connection) -> Any:  # noqa: ANN401
    assert pipe.poll(PATIENCE), "the other process is silent"
    return pipe.recv()


def agent_with(name: str, memory: np.ndarray) -> nixl_agent:
    agent = nixl_agent(name)
    agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
    return agent


def reversed_blocks(memory: np.ndarray) -> np.ndarray:
    return memory.reshape(BLOCKS, BLOCK)[::-1].ravel()


def target(pipe: Connection) -> None:
    memory = payload(1, SIZE)
    agent = agent_with("target", memory)
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    notices = []

    def has_both_notices() -> bool:
        notices.extend(agent.get_new_notifs().get("initiator", []))
        return len(notices) == 2

    wait_until(has_both_notices)
    assert notices == [b"READ", b"WRITE"]
    # A notice must not overtake the data that it announces.
    assert np.array_equal(memory, reversed_blocks(payload(2, SIZE)))
    pipe.send("the data is right")
    receive(pipe)
    # NIXL crashes at a normal exit, on UCX too.
    os._exit(0)


def initiator(pipe: Connection) -> None:
    memory = np.zeros(SIZE, np.uint8)
    agent = agent_with("initiator", memory)
    metadata, address = receive(pipe)
    peer = agent.add_remote_agent(metadata)
    offsets = range(0, SIZE, BLOCK)
    local = agent.get_xfer_descs([(memory.ctypes.data + at, BLOCK, 0) for at in offsets], "DRAM")
    remote = agent.get_xfer_descs([(address + at, BLOCK, 0) for at in offsets[::-1]], "DRAM")

    def transfer(operation: str) -> None:
        handle = agent.initialize_xfer(operation, local, remote, peer, operation.encode())
        agent.transfer(handle)
        wait_until(lambda: agent.check_xfer_state(handle) != "PROC")
        assert agent.check_xfer_state(handle) == "DONE"
        handle.release()

    transfer("READ")
    assert np.array_equal(memory, reversed_blocks(payload(1, SIZE)))
    memory[:] = payload(2, SIZE)
    transfer("WRITE")
    assert receive(pipe) == "the data is right"
    pipe.send("done")
    print("all checks passed", flush=True)
    os._exit(0)


if __name__ == "__main__":
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    processes.Process(target=target, args=(theirs,), daemon=True).start()
    initiator(ours)

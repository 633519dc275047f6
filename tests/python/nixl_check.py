"""Checks NIXL's reads, writes and notifications between two processes.

With the argument VRAM, the memory is on a GPU.
"""

import ctypes
import multiprocessing
import os
import sys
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
KIND = sys.argv[1] if sys.argv[1:] else "DRAM"


class Memory:
    """SIZE bytes of the kind that is being checked."""

    def __init__(self, contents: np.ndarray) -> None:
        self.host = contents
        self.address = contents.ctypes.data
        if KIND == "VRAM":
            self.driver = ctypes.CDLL("libcuda.so.1")
            context, address = ctypes.c_void_p(), ctypes.c_uint64()
            assert self.driver.cuInit(0) == 0
            assert self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
            assert self.driver.cuCtxPushCurrent_v2(context) == 0
            assert self.driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(SIZE)) == 0
            self.address = address.value
            self.write(contents)

    def copy(self, to: int, source: int) -> None:
        if KIND == "VRAM":
            assert self.driver.cuMemcpy(*map(ctypes.c_uint64, [to, source, SIZE])) == 0
            assert self.driver.cuStreamSynchronize(None) == 0

    def write(self, contents: np.ndarray) -> None:
        self.host[:] = contents
        self.copy(self.address, self.host.ctypes.data)

    def read(self) -> np.ndarray:
        self.copy(self.host.ctypes.data, self.address)
        return self.host


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it has waited too long"
        time.sleep(0.001)


def receive(pipe: Connection) -> Any:  # noqa: ANN401
    assert pipe.poll(PATIENCE), "the other process is silent"
    return pipe.recv()


def agent_with(name: str, memory: Memory) -> nixl_agent:
    agent = nixl_agent(name)
    agent.register_memory([(memory.address, SIZE, 0, "")], KIND)
    return agent


def reversed_blocks(memory: np.ndarray) -> np.ndarray:
    return memory.reshape(BLOCKS, BLOCK)[::-1].ravel()


def target(pipe: Connection) -> None:
    memory = Memory(payload(1, SIZE))
    agent = agent_with("target", memory)
    pipe.send((agent.get_agent_metadata(), memory.address))
    notices = []

    def has_both_notices() -> bool:
        notices.extend(agent.get_new_notifs().get("initiator", []))
        return len(notices) == 2

    wait_until(has_both_notices)
    assert notices == [b"READ", b"WRITE"]
    # A notice must not overtake the data that it announces.
    assert np.array_equal(memory.read(), reversed_blocks(payload(2, SIZE)))
    pipe.send("the data is right")
    receive(pipe)
    # NIXL crashes at a normal exit, on UCX too.
    os._exit(0)


def initiator(pipe: Connection) -> None:
    memory = Memory(np.zeros(SIZE, np.uint8))
    agent = agent_with("initiator", memory)
    metadata, address = receive(pipe)
    peer = agent.add_remote_agent(metadata)
    offsets = range(0, SIZE, BLOCK)
    local = agent.get_xfer_descs([(memory.address + at, BLOCK, 0) for at in offsets], KIND)
    remote = agent.get_xfer_descs([(address + at, BLOCK, 0) for at in offsets[::-1]], KIND)

    def transfer(operation: str) -> None:
        handle = agent.initialize_xfer(operation, local, remote, peer, operation.encode())
        agent.transfer(handle)
        wait_until(lambda: agent.check_xfer_state(handle) != "PROC")
        assert agent.check_xfer_state(handle) == "DONE"
        handle.release()

    transfer("READ")
    assert np.array_equal(memory.read(), reversed_blocks(payload(1, SIZE)))
    memory.write(payload(2, SIZE))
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

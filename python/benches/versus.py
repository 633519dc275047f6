"""Measures ucx_rs beside ucxx, on its own UCX, and beside NIXL, on our libucp.so.0.

It needs two idle CPUs, and ucx_rs with the packages of tests/python/requirements.txt. Each figure
is the median of alternating runs between two processes, and the data of each run is checked.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ucx_rs

CACHE = 64 << 20
PATIENCE = 300
Bytes = NDArray[np.uint8]
Step = Callable[[Bytes], Awaitable[object]]


class Side(NamedTuple):
    """What one of a run's two processes is told."""

    is_server: bool
    pipe: Connection
    size: int
    rounds: int
    operation: str

    def hear(self) -> Any:  # noqa: ANN401
        assert self.pipe.poll(PATIENCE), "the other process is silent"
        return self.pipe.recv()


def pattern(size: int) -> Bytes:
    return np.random.default_rng(0).integers(0, 256, size, np.uint8)


async def bounce(side: Side, send: Step, receive: Step) -> float:
    """Returns the seconds of a round trip. A first pass warms up."""
    sent, received = pattern(side.size), np.zeros(side.size, np.uint8)
    for count in (side.rounds // 10 + 1, side.rounds):
        start = time.perf_counter()
        for _ in range(count):
            if side.is_server:
                await receive(received)
                await send(received)
            else:
                await send(sent)
                await receive(received)
        seconds = time.perf_counter() - start
    assert np.array_equal(sent, received)
    side.pipe.send("done")
    await asyncio.to_thread(side.hear)
    return seconds / side.rounds


async def our_messages(side: Side) -> float:
    worker = ucx_rs.Worker()
    if side.is_server:
        listener = worker.listen("127.0.0.1")
        side.pipe.send(listener.port)
        endpoint = await listener.accept()
    else:
        endpoint = worker.connect(("127.0.0.1", side.hear()))
    return await bounce(side, endpoint.send, worker.receive_into)


async def ucxx_messages(side: Side) -> float:
    import ucxx

    if not side.is_server:
        endpoint = await ucxx.create_endpoint("127.0.0.1", side.hear())
        return await bounce(side, endpoint.send, endpoint.recv)
    result: asyncio.Future[float] = asyncio.Future()

    async def on_client(endpoint: Any) -> None:  # noqa: ANN401
        result.set_result(await bounce(side, endpoint.send, endpoint.recv))

    listener = ucxx.create_listener(on_client)
    side.pipe.send(listener.port)
    return await result


def move_blocks(side: Side, cache: Bytes, prepare: Callable[..., Callable[[], object]]) -> float:
    """Returns the seconds of a list of scattered blocks, from its posting until it has landed."""
    total = CACHE // side.size
    local, remote = (np.random.default_rng(seed).permutation(total)[:2048] for seed in (1, 2))
    is_source = side.is_server == (side.operation == "READ")
    cache[:] = pattern(CACHE) if is_source else 0
    side.pipe.send("ready")
    side.hear()
    seconds = 0.0
    if not side.is_server:
        transfer = prepare(local, remote)
        transfer()
        start = time.perf_counter()
        for _ in range(side.rounds):
            transfer()
        seconds = time.perf_counter() - start
    side.pipe.send("done")
    side.hear()
    ours, theirs = (remote, local) if side.is_server else (local, remote)
    expected = pattern(CACHE).reshape(total, -1)[theirs]
    assert is_source or np.array_equal(cache.reshape(total, -1)[ours], expected)
    return seconds / side.rounds


async def our_blocks(side: Side) -> float:
    worker, cache = ucx_rs.Worker(), np.empty(CACHE, np.uint8)
    region = worker.register(cache, writable=True)
    side.pipe.send((worker.address, region.key))
    address, key = side.hear()

    def prepare(local: Bytes, remote: Bytes) -> Callable[[], object]:
        endpoint, blocks = worker.connect(address), ucx_rs.Blocks(local, remote, side.size)
        theirs = endpoint.open(key)
        if side.operation == "READ":
            return lambda: theirs.read_blocks(cache, blocks).wait(PATIENCE)
        return lambda: (theirs.write_blocks(cache, blocks), endpoint.flush().wait(PATIENCE))

    return move_blocks(side, cache, prepare)


async def nixl_blocks(side: Side) -> float:
    from nixl_cu12 import nixl_agent

    agent, cache = nixl_agent(f"side {side.is_server}"), np.empty(CACHE, np.uint8)
    agent.register_memory([(cache.ctypes.data, CACHE, 0, "")], "DRAM")
    side.pipe.send((agent.get_agent_metadata(), cache.ctypes.data))
    metadata, address = side.hear()

    def prepare(local: Bytes, remote: Bytes) -> Callable[[], object]:
        lists = [
            agent.get_xfer_descs([(base + int(at) * side.size, side.size, 0) for at in ids], "DRAM")
            for base, ids in [(cache.ctypes.data, local), (address, remote)]
        ]
        handle = agent.initialize_xfer(side.operation, *lists, agent.add_remote_agent(metadata))

        def transfer() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"

        return transfer

    seconds = move_blocks(side, cache, prepare)
    # NIXL crashes when its agent is destroyed.
    KEPT.append(agent)
    return seconds


KEPT: list[object] = []
Program = Callable[[Side], Any]


def play(program: Program, side: Side, results: Connection) -> None:
    # The other libraries log to standard output, where the table is.
    os.dup2(2, 1)
    results.send(asyncio.new_event_loop().run_until_complete(program(side)))
    os._exit(0)


def measure(program: Program, size: int, count: int, operation: str) -> float:
    os.environ["LD_PRELOAD"] = str(ucx_rs.library_path()) if program is nixl_blocks else ""
    context, runs = multiprocessing.get_context("spawn"), []
    for is_server, pipe in zip((False, True), context.Pipe(), strict=True):
        results, theirs = context.Pipe(duplex=False)
        side = Side(is_server, pipe, size, count, operation)
        process = context.Process(target=play, args=(program, side, theirs), daemon=True)
        process.start()
        theirs.close()
        runs.append((process, results))
    assert all(results.poll(PATIENCE) for _, results in runs), "a run has not ended"
    seconds = [results.recv() for _, results in runs]
    for process, _ in runs:
        process.join(PATIENCE)
    return seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="runs of each side (default 5)")
    parser.add_argument("--scale", type=float, default=1, help="factor on the length of a run")
    options = parser.parse_args()
    cases = [(our_messages, ucxx_messages, "round trip", 8, 3000)]
    cases += [(our_messages, ucxx_messages, "round trip", 64 << 20, 20)]
    for operation in ("READ", "WRITE"):
        cases += [(our_blocks, nixl_blocks, operation, size, 30) for size in (4 << 10, 64 << 10)]

    os.environ["UCX_NET_DEVICES"] = "lo"
    print("| Path | Operation | Bytes | ucx_rs, µs | Other | µs | Speed-up |")
    print("|---|---|--:|--:|---|--:|--:|")
    for path, transports in [("one host", "all"), ("tcp", "tcp")]:
        os.environ["UCX_TLS"] = transports
        for ours, other, operation, size, count in cases:
            arguments = (size, max(1, int(count * options.scale)), operation)
            runs = [[measure(it, *arguments) for it in (ours, other)] for _ in range(options.runs)]
            us, them = (1e6 * statistics.median(times) for times in zip(*runs, strict=True))
            name = other.__name__.partition("_")[0]
            figures = f"{us:,.1f} | {name} | {them:,.1f} | {them / us:.2f}"
            print(f"| {path} | {operation.lower()} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

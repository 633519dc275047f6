"""Connections, tagged messages, and the ways to wait."""

import asyncio
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace as Pair

import numpy as np
import pytest

import ucx_rs
from support import LARGE, PATIENCE, payload, wait_until


@pytest.mark.parametrize("size", [0, 8, 70_000, LARGE])
def test_a_message_arrives_in_both_forms(pair: Pair, size: int) -> None:
    sent, room = payload(size), np.zeros(size + 1, np.uint8)
    sends = [pair.endpoint.send(sent, tag) for tag in (0x15, 0x16)]
    assert pair.far.receive_into(room, 0x10, mask=0xF0).wait(PATIENCE) == (0x15, size)
    message = pair.far.receive(0x16).wait(PATIENCE)
    assert message.tag == 0x16
    assert message.data == room[:size].tobytes() == sent.tobytes()
    assert [send.wait(PATIENCE) for send in sends] == [None, None]


def test_a_listener_accepts_and_sees_the_close(settings: dict[str, str]) -> None:
    with ucx_rs.Worker(settings) as server, ucx_rs.Worker(settings) as client:
        listener = server.listen("localhost")
        with pytest.raises(ucx_rs.TimedOutError):
            listener.accept().wait(0.01)
        dialled = client.connect(("localhost", listener.port))
        accepted = listener.accept().wait(PATIENCE)
        accepted.send(b"welcome").wait(PATIENCE)
        assert client.receive().wait(PATIENCE).data == b"welcome"
        dialled.close().wait(PATIENCE)
        accepted.peer_closed().wait(PATIENCE)
        with pytest.raises(ucx_rs.ClosedError):
            dialled.send(b"late")


def test_an_address_pickles(pair: Pair) -> None:
    address = pickle.loads(pickle.dumps(pair.near.address))
    assert address == pair.near.address
    pair.far.connect(address).send(b"back")
    assert pair.near.receive().wait(PATIENCE).data == b"back"


def test_bad_input_names_its_cause(pair: Pair) -> None:
    with pytest.raises(ucx_rs.InvalidArgumentError, match="bad worker address"):
        pair.near.connect(ucx_rs.Address(b"nonsense"))
    for address in ["127.0.0.1:80", ("127.0.0.1", 70_000)]:
        with pytest.raises(ucx_rs.InvalidArgumentError, match="not a host and a port"):
            pair.near.connect(address)
    with pytest.raises(ucx_rs.InvalidArgumentError, match="RNDV_THRESH"):
        ucx_rs.Worker({"RNDV_THRESH": "many"})
    pair.endpoint.send(b"too long")
    with pytest.raises(ucx_rs.TruncatedError, match="8 bytes"):
        pair.far.receive_into(bytearray(3)).wait(PATIENCE)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(ucx_rs.UnreachableError):
            pair.near.connect(silent.getsockname()).connected().wait(PATIENCE)


def test_a_dead_peer_is_a_typed_error(settings: dict[str, str], start: Callable) -> None:
    with ucx_rs.Worker(settings) as worker:
        listener = worker.listen("127.0.0.1")
        program = f"kept = ucx_rs.Worker().connect(('127.0.0.1', {listener.port})); input()"
        peer = start(program)
        endpoint = listener.accept().wait(PATIENCE)
        endpoint.connected().wait(PATIENCE)
        unmatched = endpoint.send(payload(LARGE))
        peer.kill()
        with pytest.raises(ucx_rs.ConnectionLostError):
            unmatched.wait(PATIENCE)


def test_a_time_out_or_a_drop_loses_no_message(pair: Pair) -> None:
    request = pair.far.receive_into(bytearray(5))
    for _ in range(2):
        with pytest.raises(TimeoutError):
            request.wait(0.01)
    dropped = pair.far.receive_into(room := bytearray(5))
    pair.endpoint.send(b"first")
    pair.endpoint.send(b"second")
    wait_until(lambda: room == b"first")
    del dropped
    assert [pair.far.receive().wait(PATIENCE).data for _ in range(2)] == [b"first", b"second"]


@pytest.mark.parametrize("into", [False, True])
def test_receives_that_keep_timing_out_get_each_message_once(pair: Pair, into: bool) -> None:
    sent = [payload(size, size).tobytes() for size in [LARGE, 8, LARGE // 2, 70_000] * 2]
    room, received = bytearray(LARGE), []
    for message in sent:
        pair.endpoint.send(message)

    def has_all() -> bool:
        try:
            if into:
                received.append(room[: pair.far.receive_into(room).wait(0).length])
            else:
                received.append(pair.far.receive().wait(0).data)
        except ucx_rs.TimedOutError:
            pass
        return len(received) == len(sent)

    wait_until(has_all)
    assert all(ours == theirs for ours, theirs in zip(map(bytes, received), sent, strict=True))


def test_a_cancelled_task_withdraws_its_operation(pair: Pair) -> None:
    async def main() -> None:
        for request in [pair.far.receive_into(bytearray(5), 1), pair.endpoint.send(payload(LARGE))]:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(request, 0.02)
            with pytest.raises(ucx_rs.CancelledError):
                await request
        await pair.endpoint.send(b"kept", 1)
        assert (await pair.far.receive(1)).data == b"kept"

    asyncio.run(main())


def test_many_tasks_wait_at_once(pair: Pair) -> None:
    async def main() -> None:
        rooms = [bytearray(2) for _ in range(500)]
        receives = asyncio.gather(*(pair.far.receive_into(it, at) for at, it in enumerate(rooms)))
        await asyncio.sleep(0.05)
        for tag in reversed(range(500)):
            await pair.endpoint.send(tag.to_bytes(2), tag)
        await receives
        assert list(map(int.from_bytes, rooms)) == list(range(500))

    asyncio.run(main())


def test_a_busy_task_lets_others_run(pair: Pair) -> None:
    async def main() -> None:
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(200):
            await pair.endpoint.connected()
        assert other.done()

    asyncio.run(main())


def test_an_idle_wait_takes_no_processor_time(pair: Pair) -> None:
    async def main() -> None:
        waits = asyncio.gather(pair.far.receive(), pair.far.notice(), pair.endpoint.peer_closed())
        await asyncio.sleep(0.2)
        before = time.process_time()
        await asyncio.sleep(0.5)
        assert time.process_time() - before < 0.025
        assert not waits.done()
        waits.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waits

    asyncio.run(main())


def test_threads_and_loops_share_a_worker(pair: Pair) -> None:
    async def with_asyncio(tag: int) -> None:
        for number in range(100):
            await pair.endpoint.send(bytes([number]) * 9000, tag)
            assert (await pair.far.receive(tag)).data == bytes([number]) * 9000

    def blocking(tag: int) -> None:
        for number in range(100):
            receive = pair.far.receive_into(room := bytearray(1), tag)
            pair.endpoint.send(bytes([number]), tag).wait(PATIENCE)
            receive.wait(PATIENCE)
            assert room[0] == number

    with ThreadPoolExecutor(8) as pool:
        shared = pair.far.receive(99)
        waiters = [pool.submit(shared.wait, PATIENCE) for _ in range(2)]
        work = [pool.submit(blocking, tag) for tag in range(3)]
        work += [pool.submit(asyncio.run, with_asyncio(tag)) for tag in range(3, 6)]
        for each in work:
            each.result(PATIENCE)
        pair.endpoint.send(b"for both", 99)
        assert [it.result(PATIENCE).data for it in waiters] == [b"for both"] * 2


def test_ctrl_c_ends_a_blocking_wait(pair: Pair) -> None:
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request = pair.far.receive()
    # The timer's thread can run only if the wait has released the GIL.
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        request.wait()
    signal.signal(signal.SIGINT, previous)


def test_closing_a_worker_ends_every_wait(pair: Pair) -> None:
    far, listener = pair.far, pair.far.listen("127.0.0.1")
    requests = [far.receive(), far.receive_into(bytearray(1)), far.notice(), listener.accept()]
    with ThreadPoolExecutor(len(requests)) as pool:
        waits = [pool.submit(request.wait, PATIENCE) for request in requests]
        time.sleep(0.05)
        far.close()
        for wait in waits:
            assert isinstance(wait.exception(), ucx_rs.ClosedError | ucx_rs.CancelledError)
    with pytest.raises(ucx_rs.ClosedError):
        far.receive()


def test_nothing_is_left_of_a_collected_worker(settings: dict[str, str]) -> None:
    def use() -> None:
        worker = ucx_rs.Worker(settings)
        worker.connect(worker.address).send(b"x")
        asyncio.run(asyncio.wait_for(worker.receive(), PATIENCE))

    def count(folder: str) -> int:
        return len(list(Path("/proc/self", folder).iterdir()))

    settings["TLS"] += ",self"
    use()
    before = count("fd"), count("task")
    for _ in range(10):
        use()
    wait_until(lambda: count("fd") <= before[0] and count("task") <= before[1])

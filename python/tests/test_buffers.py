"""The kinds of buffer on the host, and how long they are kept."""

import array
import mmap
import os
import signal
import weakref
from collections.abc import Callable
from types import SimpleNamespace as Pair

import numpy as np
import pytest

import ucx_rs
from support import LARGE, PATIENCE, DLPackOnly, payload, wait_until


class OldDLPack(DLPackOnly):
    """A producer from before DLPack had versions."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


KINDS = [lambda array: array, DLPackOnly, OldDLPack]


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_is_used_in_place(pair: Pair, kind: Callable) -> None:
    sent, room = np.arange(24.0).reshape(4, 2, 3), np.zeros((5, 6))
    pair.endpoint.send(kind(sent[1:3]))
    assert pair.far.receive_into(kind(room[2:4, None])).wait(PATIENCE).length == 96
    assert room.ravel().tolist() == [0] * 12 + list(range(6, 18)) + [0] * 6


def test_other_exporters_of_the_buffer_protocol(pair: Pair) -> None:
    record = np.zeros((), [("Offset", "i8")])
    for room in [array.array("i", [0, 0]), mmap.mmap(-1, 8), np.zeros((), np.int64), record]:
        pair.endpoint.send(b"12345678")
        pair.far.receive_into(room).wait(PATIENCE)
        assert memoryview(room).tobytes() == b"12345678"


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_strided_or_read_only_target_is_refused(pair: Pair, kind: Callable) -> None:
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    region = pair.far.allocate(64)
    remote, blocks = pair.endpoint.open(region.key), ucx_rs.Blocks([0], [0], 8)
    writers = [pair.far.receive_into, pair.far.register, remote.read]
    for write in [*writers, lambda buffer: remote.read_blocks(buffer, blocks)]:
        with pytest.raises(ucx_rs.InvalidArgumentError, match="read-only"):
            write(kind(frozen))
        for strided in [np.zeros(8)[::2], np.zeros((2, 3)).T, np.zeros(4)[::-1]]:
            with pytest.raises(ucx_rs.InvalidArgumentError, match="strided"):
                write(kind(strided))
    pair.endpoint.send(kind(frozen))
    assert len(pair.far.receive().wait(PATIENCE).data) == 32


def test_what_is_not_bytes_is_refused(pair: Pair) -> None:
    with pytest.raises(TypeError, match="str has none of the buffer protocol"):
        pair.endpoint.send("text")
    with pytest.raises(ucx_rs.InvalidArgumentError, match="Python objects"):
        pair.far.receive_into(np.array([None]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropped_send_keeps_its_buffer_until_it_ends(pair: Pair, kind: Callable) -> None:
    sent = payload(LARGE)
    alive = weakref.ref(sent)
    pair.endpoint.send(kind(sent))
    del sent
    pair.endpoint.flush().wait(PATIENCE)
    assert alive() is not None
    assert pair.far.receive().wait(PATIENCE).data == payload(LARGE).tobytes()
    wait_until(lambda: pair.near.address and alive() is None)


def test_a_buffer_cannot_move_until_its_receive_is_over(pair: Pair) -> None:
    request = pair.far.receive_into(room := bytearray(8))
    with pytest.raises(BufferError):
        room.clear()
    request.cancel()
    room.clear()


def test_a_cancelled_read_keeps_its_buffer_while_the_peer_is_stopped(start: Callable) -> None:
    peer = start("""
        worker = ucx_rs.Worker({"TLS": "tcp"})
        region = worker.register(bytearray(1 << 20))
        print(worker.address.packed.hex(), region.key.packed.hex(), flush=True)
        input()
    """)
    address, key = map(bytes.fromhex, peer.stdout.readline().split())
    with ucx_rs.Worker({"TLS": "tcp"}) as worker:
        endpoint = worker.connect(ucx_rs.Address(address))
        remote = endpoint.open(ucx_rs.Key(key))
        remote.read(bytearray(1)).wait(PATIENCE)
        peer.send_signal(signal.SIGSTOP)
        os.waitpid(peer.pid, os.WUNTRACED)
        room = np.ones(1 << 20, np.uint8)
        alive, request = weakref.ref(room), remote.read(room)
        with pytest.raises(ucx_rs.TimedOutError):
            request.wait(0.05)
        del room, request
        assert worker.address and alive() is not None
        peer.send_signal(signal.SIGCONT)
        wait_until(lambda: worker.address and alive() is None)


def test_a_finalizer_may_call_the_library(pair: Pair) -> None:
    sent = payload(LARGE)
    weakref.finalize(sent, pair.endpoint.send, b"freed", 1)
    request = pair.endpoint.send(sent)
    del sent
    pair.far.receive().wait(PATIENCE)
    request.wait(PATIENCE)
    assert pair.far.receive(1).wait(PATIENCE).data == b"freed"

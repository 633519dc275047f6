"""Buffers on a GPU. They need the simulated driver, whose streams can be held still."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace as Pair

import numpy as np
import pytest

import ucx_rs
from support import PATIENCE, payload

DRIVER = ctypes.CDLL("libcuda.so.1")


def cuda(name: str, *arguments: object) -> None:
    assert getattr(DRIVER, name)(*arguments) == 0, name


def count(name: str) -> int:
    cuda("simCount", name.encode(), byref(calls := c_uint64()))
    return calls.value


class DeviceArray:
    def __init__(self, contents: np.ndarray, **entries: object) -> None:
        self.address, self.size = c_uint64(), c_size_t(contents.nbytes)
        cuda("cuMemAlloc_v2", byref(self.address), self.size)
        cuda("cuMemcpy", self.address, c_uint64(contents.ctypes.data), self.size)
        data = (self.address.value, False)
        layout = {"shape": contents.shape, "typestr": contents.dtype.str}
        self.__cuda_array_interface__ = {"version": 3, "data": data, "stream": None, **layout}
        self.__cuda_array_interface__ |= entries


def read(array: object, size: int) -> bytes:
    host, address = np.zeros(size, np.uint8), array.__cuda_array_interface__["data"][0]
    cuda("cuMemcpy", c_uint64(host.ctypes.data), c_uint64(address), c_size_t(size))
    return host.tobytes()


@pytest.fixture(autouse=True)
def context() -> Iterator[None]:
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), 0)
    cuda("cuCtxPushCurrent_v2", context)
    yield
    cuda("cuCtxPopCurrent_v2", byref(context))


@pytest.fixture(params=["shm,cuda", "tcp"])
def settings(request: pytest.FixtureRequest) -> dict[str, str]:
    return {"TLS": request.param}


def test_messages_and_blocks_move_between_gpus(pair: Pair) -> None:
    data = payload(1 << 20)
    first, second, third = DeviceArray(data), DeviceArray(0 * data), DeviceArray(0 * data)
    pair.endpoint.send(first)
    pair.far.receive_into(second).wait(PATIENCE)
    with pair.far.register(second) as region:
        blocks = ucx_rs.Blocks(range(16), range(15, -1, -1), 1 << 16)
        pair.endpoint.open(region.key).read_blocks(third, blocks).wait(PATIENCE)
    assert read(third, 1 << 20) == data.reshape(16, -1)[::-1].tobytes()


@pytest.mark.parametrize("named_by", ["interface", "argument", "object"])
def test_a_send_waits_for_the_producers_stream(pair: Pair, named_by: str) -> None:
    cuda("cuStreamCreate", byref(stream := c_void_p()), 1)
    array = DeviceArray(
        np.zeros(64, np.uint8), stream=stream.value * (named_by == "interface") or None
    )
    given = {"argument": stream.value, "object": Pair(cuda_stream=stream.value)}.get(named_by)
    # The held stream does its work only if someone waits for it.
    cuda("simSet", b"held", 1)
    try:
        cuda("cuMemsetD8Async", array.address, 7, array.size, stream)
        assert read(array, 64) == bytes(64)
        pair.endpoint.send(array, stream=given)
        assert read(array, 64) == b"\7" * 64
    finally:
        cuda("simSet", b"held", 0)
    assert pair.far.receive().wait(PATIENCE).data == b"\7" * 64


def test_a_tensor_comes_to_the_gpu_and_exports_both_protocols(pair: Pair) -> None:
    sent = np.arange(12, dtype=np.float32).reshape(3, 4)
    with ucx_rs.Exchange() as exchange:
        exchange.offer(0, "x", DeviceArray(sent))
        tensor = exchange.connect(exchange.address).request(0, "x", device=0).wait(PATIENCE)
    interface = tensor.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"], tensor.device) == ((3, 4), sent.dtype.str, 0)
    assert read(tensor, 48) == sent.tobytes()

    streams, before = [], count("cuStreamSynchronize")
    export = lambda **it: streams.append(it["stream"]) or tensor.__dlpack__(**it)  # noqa: E731
    pair.near.register(Pair(__dlpack__=export, __dlpack_device__=tensor.__dlpack_device__))
    assert streams == [1] and count("cuStreamSynchronize") > before
    pair.endpoint.send(tensor)
    assert pair.far.receive().wait(PATIENCE).data == sent.tobytes()


def test_a_bad_device_array_is_refused(pair: Pair) -> None:
    host = np.zeros(4, np.int32)
    address = DeviceArray(host).address.value
    for entries, cause in [
        ({"strides": (8,)}, "strided"),
        ({"data": (address, True)}, "read-only"),
        ({"data": (host.ctypes.data, False)}, "not in a GPU's memory"),
        ({"mask": host}, "masked"),
    ]:
        with pytest.raises(ucx_rs.InvalidArgumentError, match=cause):
            pair.far.receive_into(DeviceArray(host, **entries))

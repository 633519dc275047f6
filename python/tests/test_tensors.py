"""Named tensors on the host."""

import asyncio
from collections.abc import Callable, Iterator
from types import SimpleNamespace as Pair

import numpy as np
import pytest

import ucx_rs
from support import PATIENCE, DLPackOnly


@pytest.fixture
def pair(settings: dict[str, str]) -> Iterator[Pair]:
    with (
        ucx_rs.Exchange(("127.0.0.1", 0), settings, max_tensor_bytes=1 << 20) as producer,
        ucx_rs.Exchange(settings=settings) as consumer,
    ):
        peer = consumer.connect(("127.0.0.1", producer.port))
        yield Pair(producer=producer, consumer=consumer, peer=peer)


def test_each_type_and_shape_arrives(pair: Pair) -> None:
    arrays = [np.arange(6).reshape(2, 3).astype(code) for code in "?bhilBHILefdFD"]
    arrays += [np.array(2.5), np.zeros((0, 3), np.float32), np.arange(100_000.0)]
    for step, sent in enumerate([*arrays, *map(DLPackOnly, arrays)]):
        expected = arrays[step % len(arrays)]
        offer = pair.producer.offer(step, "x", sent)
        tensor = pair.peer.request(step, "x").wait(PATIENCE)
        offer.wait(PATIENCE)
        assert (tensor.dtype, tensor.shape) == (expected.dtype.name, expected.shape)
        assert tensor.data == expected.tobytes()
        for got in [np.asarray(tensor), np.from_dlpack(tensor)]:
            np.testing.assert_array_equal(got, expected, strict=True)


def test_views_share_a_tensor_and_keep_it(pair: Pair) -> None:
    async def fetch(step: int) -> ucx_rs.Tensor:
        request = pair.consumer.connect(pair.producer.address).request(step, "x")
        await pair.producer.offer(step, "x", np.full(100, step))
        return await request

    tensor = asyncio.run(fetch(1))
    unversioned = Pair(__dlpack__=lambda **_: tensor.__dlpack__())  # noqa: F821
    views = [np.asarray(tensor), np.from_dlpack(tensor), np.from_dlpack(unversioned)]
    assert np.shares_memory(views[0], views[1]) and np.shares_memory(views[0], views[2])
    del tensor, views[0]
    asyncio.run(fetch(2))
    pair.consumer.close()
    assert [view.tolist() for view in views] == [[1] * 100] * 2


def test_a_consumed_tensor_goes_back_to_the_pool(pair: Pair, settings: dict[str, str]) -> None:
    with ucx_rs.Exchange(settings=settings, max_pool_bytes=4 << 20) as consumer:
        peer = consumer.connect(pair.producer.address)
        for step in range(12):
            pair.producer.offer(step, "x", np.full(1 << 17, step))
            tensor = peer.request(step, "x").wait(PATIENCE)
            tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))
            assert np.from_dlpack(tensor)[-1] == step


def test_a_time_out_leaves_the_tensor_for_a_retry(pair: Pair) -> None:
    with pytest.raises(ucx_rs.TimedOutError):
        pair.peer.request(0, "x").wait(0.01)
    pair.producer.offer(0, "x", b"late")
    assert pair.peer.request(0, "x").wait(PATIENCE).data == b"late"

    with pytest.raises(ucx_rs.TimedOutError):
        pair.producer.offer(1, "x", b"withdrawn").wait(0.01)
    pair.producer.offer(1, "x", b"second")
    assert pair.peer.request(1, "x").wait(PATIENCE).data == b"second"


def test_errors_name_their_cause(pair: Pair) -> None:
    for array, cause in [(np.zeros(2, ">i4"), "cannot hold"), (np.zeros(1 << 18), "max_tensor")]:
        with pytest.raises(ucx_rs.InvalidArgumentError, match=cause):
            pair.producer.offer(0, "x", array)
    request = pair.peer.request(5, "x")
    pair.producer.abort_step(5).wait(PATIENCE)
    with pytest.raises(ucx_rs.CancelledError, match="step 5 was aborted"):
        request.wait(PATIENCE)
    request = pair.peer.request(6, "x")
    pair.peer.disconnect()
    for failed in [request, pair.peer.request(7, "x")]:
        with pytest.raises(ucx_rs.ConnectionLostError):
            failed.wait(PATIENCE)


def test_a_producers_death_fails_its_requests(pair: Pair, start: Callable) -> None:
    producer = start("""
        exchange = ucx_rs.Exchange(("127.0.0.1", 0))
        exchange.offer(0, "x", b"alive")
        print(exchange.port, flush=True)
        input()
    """)
    peer = pair.consumer.connect(("127.0.0.1", int(producer.stdout.readline())))
    assert peer.request(0, "x").wait(PATIENCE).data == b"alive"
    request = peer.request(1, "x")
    producer.kill()
    with pytest.raises(ucx_rs.ConnectionLostError):
        request.wait(PATIENCE)

"""Regions, and lists of blocks."""

import pickle
import weakref
from types import SimpleNamespace as Pair

import numpy as np
import pytest

import ucx_rs
from support import PATIENCE, payload, wait_until


@pytest.mark.parametrize("is_allocated", [False, True])
def test_a_region_is_served_while_its_owner_makes_no_call(pair: Pair, is_allocated: bool) -> None:
    if is_allocated:
        region = pair.far.allocate(4096, writable=True)
    else:
        region = pair.far.register(bytearray(4096), writable=True)
    remote = pair.endpoint.open(pickle.loads(pickle.dumps(region.key)))
    assert remote.length == 4096
    remote.write(b"written", 100, notice=9).wait(PATIENCE)
    pair.endpoint.flush().wait(PATIENCE)
    assert region.buffer[99:108] == b"\0written\0"
    remote.read(room := bytearray(4), 103).wait(PATIENCE)
    assert room == b"tten"
    assert pair.far.notice().wait(PATIENCE).value == 9


def test_blocks_move_both_ways(pair: Pair) -> None:
    theirs, ours = payload(3000 * 512).reshape(3000, 512), np.zeros((2000, 512), np.uint8)
    generator = np.random.default_rng(1)
    local, remote = generator.permutation(2000)[::2], generator.permutation(3000)[:1000]
    blocks = ucx_rs.Blocks(local, remote.astype(np.int32), 512)
    with pair.far.register(theirs, writable=True) as region:
        cache, expected = pair.endpoint.open(region.key), np.zeros_like(ours)
        cache.read_blocks(ours, blocks, notice=1).wait(PATIENCE)
        expected[local] = theirs[remote]
        assert np.array_equal(ours, expected)

        ours, expected = ~ours, theirs.copy()
        expected[remote] = ours[local]
        cache.write_blocks(ours, blocks, notice=2).wait(PATIENCE)
        assert [pair.far.notice().wait(PATIENCE).value for _ in range(2)] == [1, 2]
        assert np.array_equal(theirs, expected)


def test_bad_blocks_are_refused() -> None:
    for local, remote, size, cause in [
        ([0, 1], [0], 8, "2 local blocks meet 1"),
        ([-1], [0], 8, "-1 is not the index"),
        ([0], [1 << 62], 8, "is not the index"),
        ([0], [0], 0, "positive"),
        (np.array([True]), [0], 8, "mask"),
    ]:
        with pytest.raises(ucx_rs.InvalidArgumentError, match=cause):
            ucx_rs.Blocks(local, remote, size)
    with pytest.raises(TypeError, match="float"):
        ucx_rs.Blocks(np.zeros(1), [0], 8)


def test_a_forbidden_access_fails(pair: Pair) -> None:
    region = pair.far.register(bytearray(64))
    remote = pair.endpoint.open(region.key)
    for request, cause in [
        (remote.write(b"x"), "does not permit"),
        (remote.read(bytearray(8), 60), "leave a region"),
        (remote.read_blocks(bytearray(8), ucx_rs.Blocks([1], [0], 8)), "leave a region"),
    ]:
        with pytest.raises(ucx_rs.AccessError, match=cause):
            request.wait(PATIENCE)
    region.close()
    with pytest.raises(ucx_rs.AccessError, match="released"):
        remote.read(bytearray(8)).wait(PATIENCE)
    with pytest.raises(ucx_rs.InvalidArgumentError, match="bad remote key"):
        pair.endpoint.open(ucx_rs.Key(b"nonsense"))


def test_a_region_holds_its_object_and_a_view_holds_its_region(pair: Pair) -> None:
    array = np.zeros(8)
    alive, region = weakref.ref(array), pair.far.register(array)
    del array
    assert alive() is not None
    region.close()
    wait_until(lambda: pair.far.address and alive() is None)

    view = pair.far.allocate(1 << 20).buffer
    pair.far.close()
    view[-1] = 7
    assert view[-2:] == b"\0\7"

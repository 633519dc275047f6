"""Calls."""

from collections.abc import Iterator
from types import SimpleNamespace as Pair

import pytest

import ucx_rs
from support import LARGE, PATIENCE, payload, wait_until


@pytest.fixture
def pair(settings: dict[str, str]) -> Iterator[Pair]:
    with (
        ucx_rs.Server("127.0.0.1", settings=settings) as server,
        ucx_rs.Client.connect("127.0.0.1", server.port, settings).wait(PATIENCE) as client,
    ):
        yield Pair(server=server, client=client)


@pytest.mark.parametrize("size", [0, 8, LARGE])
def test_a_reply_outlasts_its_server(pair: Pair, size: int) -> None:
    with pytest.raises(ucx_rs.TimedOutError):
        pair.server.next().wait(0.01)
    request = pair.client.call(3, payload(size))
    call = pair.server.next().wait(PATIENCE)
    assert (call.method, call.client[0], call.body) == (3, "127.0.0.1", payload(size).tobytes())
    call.reply(payload(size, 1)).wait(PATIENCE)
    pair.server.close()
    assert request.wait(PATIENCE) == payload(size, 1).tobytes()
    with pytest.raises(ucx_rs.ClosedError):
        call.reply(b"again")


def test_a_failed_or_forgotten_call_is_an_error(pair: Pair) -> None:
    failed, forgotten = pair.client.call(1), pair.client.call(2)
    pair.server.next().wait(PATIENCE).fail("no such key")
    pair.server.next().wait(PATIENCE)
    for request, cause in [(failed, "no such key"), (forgotten, "no reply")]:
        with pytest.raises(ucx_rs.RemoteError, match=cause):
            request.wait(PATIENCE)


def test_the_server_hears_of_a_time_out(pair: Pair) -> None:
    request = pair.client.call(1)
    call = pair.server.next().wait(PATIENCE)
    assert not call.cancelled()
    with pytest.raises(ucx_rs.TimedOutError):
        request.wait(0.01)
    wait_until(call.cancelled)


def test_calls_beyond_the_open_limit_wait_their_turn(pair: Pair) -> None:
    requests = [pair.client.call(number) for number in range(600)]
    for _ in requests:
        call = pair.server.next().wait(PATIENCE)
        call.reply(call.method.to_bytes(2))
    replies = [int.from_bytes(request.wait(PATIENCE)) for request in reversed(requests)]
    assert replies == list(reversed(range(600)))


def test_a_close_ends_the_open_calls(pair: Pair) -> None:
    request, waiting = pair.client.call(1), pair.server.next()
    unanswered = waiting.wait(PATIENCE)
    pair.client.close()
    with pytest.raises(ucx_rs.ClosedError):
        request.wait(PATIENCE)
    wait_until(unanswered.cancelled)
    waiting = pair.server.next()
    pair.server.close()
    with pytest.raises(ucx_rs.ClosedError):
        waiting.wait(PATIENCE)

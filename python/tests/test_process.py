"""Forks, and the interpreter's exit."""

from collections.abc import Callable

import pytest

import ucx_rs
from support import PATIENCE, output, python, run

PENDING = """
    import asyncio, sys, threading, time
    worker, other, exchange = ucx_rs.Worker(), ucx_rs.Worker(), ucx_rs.Exchange()
    endpoint, server = worker.connect(other.address), ucx_rs.Server("127.0.0.1")
    client = ucx_rs.Client.connect("127.0.0.1", server.port).wait(PATIENCE)
    region = other.register(bytearray(1 << 20))
    remote = endpoint.open(region.key)
    pending = [
        worker.receive_into(bytearray(8), 5),
        endpoint.send(bytes(8 << 20), 6),
        client.call(1, bytes(1 << 20)),
        exchange.offer(0, "unwanted", b"x"),
        exchange.connect(exchange.address).request(0, "missing"),
    ]
    rounds = 0

    def keep(work):
        def loop():
            try:
                while True:
                    work()
            except ucx_rs.Error:
                pass
        threading.Thread(target=loop, daemon=True).start()

    def read():
        global rounds
        remote.read(bytearray(1 << 16)).wait()
        rounds += 1

    async def sleep():
        await other.receive(8)

    def advance():
        target = rounds + 5
        while rounds < target:
            time.sleep(0.001)

    keep(read)
    keep(lambda: worker.receive(7).wait())
    keep(lambda: asyncio.run(sleep()))
    advance()
"""


@pytest.mark.parametrize("transport", ["all", "tcp"])
def test_an_exit_with_operations_pending(transport: str) -> None:
    program = PENDING + "    keep(pending[0].done)\n    sys.exit(7)"
    ended = run("env", f"UCX_TLS={transport}", *python(program))
    assert (ended.returncode, ended.stderr) == (7, "")


def test_a_forked_child_starts_afresh_and_leaves_its_parent_alone() -> None:
    forks = """
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    for _ in range(8):
        if (child := os.fork()) == 0:
            uses = [lambda: endpoint.send(b"x"), server.next, lambda: client.call(1)]
            for use in [*uses, lambda: exchange.address, *(it.wait for it in pending)]:
                try:
                    use()
                    os._exit(1)
                except ucx_rs.ForkedError:
                    pass
            for inherited in [region, client, server, exchange, other]:
                inherited.close()
            del pending, uses
            with ucx_rs.Server("127.0.0.1") as own:
                ucx_rs.Client.connect("127.0.0.1", own.port).wait(PATIENCE)
            own = ucx_rs.Worker()
            own.connect(address).send(b"from a child", 9).wait(PATIENCE)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert other.receive(9).wait(PATIENCE).data == b"from a child"
        advance()
    print("done")
    """
    assert output(*python(PENDING + "    address = other.address" + forks)) == "done\n"


def test_completed_sends_survive_an_exit_with_no_close(
    settings: dict[str, str], start: Callable
) -> None:
    with ucx_rs.Worker(settings) as worker:
        program = f"""
            endpoint = ucx_rs.Worker().connect(ucx_rs.Address({worker.address.packed!r}))
            for number in range(300):
                endpoint.send(number.to_bytes(2) * 1000).wait(PATIENCE)
        """
        sender = start(program)
        assert sender.wait(PATIENCE) == 0
        for number in range(300):
            assert worker.receive().wait(PATIENCE).data == number.to_bytes(2) * 1000

"""Checks ucxx's settings, and its tagged, stream and active messages to another process."""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection

import numpy as np
import ucxx
from ucxx._lib_async import Endpoint

from payloads import SIZES, payload

PATIENCE = 40


async def echo(endpoint: Endpoint) -> None:
    for size in SIZES:
        data = np.zeros(size, np.uint8)
        await endpoint.recv(data)
        await endpoint.send(data)
        await endpoint.am_send(await endpoint.am_recv())
    await endpoint.send_multi(await endpoint.recv_multi())
    await endpoint.recv(bytearray(1))


async def serve(pipe: Connection) -> None:
    served = asyncio.Event()

    async def on_client(endpoint: Endpoint) -> None:
        await echo(endpoint)
        served.set()

    listener = ucxx.create_listener(on_client)
    pipe.send(listener.port)
    await served.wait()


def server(pipe: Connection) -> None:
    asyncio.run(asyncio.wait_for(serve(pipe), PATIENCE))


async def client(port: int) -> None:
    # The two ends first exchange their tags over a stream.
    endpoint = await ucxx.create_endpoint("127.0.0.1", port, connect_timeout=PATIENCE)
    for size in SIZES:
        sent, received = payload(size, size), np.zeros(size, np.uint8)
        await endpoint.send(sent)
        await endpoint.recv(received)
        assert np.array_equal(received, sent)
        await endpoint.am_send(sent)
        assert bytes(await endpoint.am_recv()) == bytes(sent)
    frames = [payload(0, size) for size in SIZES]
    await endpoint.send_multi(frames)
    assert list(map(bytes, await endpoint.recv_multi())) == list(map(bytes, frames))
    await endpoint.send(bytearray(1))
    await endpoint.close()


def settings() -> None:
    ucxx.init({"SEG_SIZE": "3m"})
    assert ucxx.get_config()["SEG_SIZE"] == "3M"


if __name__ == "__main__":
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=server, args=(theirs,), daemon=True)
    process.start()
    settings()
    assert ours.poll(PATIENCE), "the server is silent"
    asyncio.run(asyncio.wait_for(client(ours.recv()), PATIENCE))
    process.join(PATIENCE)
    assert process.exitcode == 0
    print("all checks passed")

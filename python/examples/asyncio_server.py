"""An asyncio server that sorts arrays, and ten clients that call it at once."""

import asyncio

import numpy as np

import ucx_rs

SORT = 1


async def answer(call: ucx_rs.Call) -> None:
    if call.method != SORT or len(call.body) % 8:
        return call.fail("the only method sorts an array of float64")
    await call.reply(await asyncio.to_thread(np.sort, np.frombuffer(call.body)))


async def serve(server: ucx_rs.Server) -> None:
    async with asyncio.TaskGroup() as answers:
        async for call in server:
            answers.create_task(answer(call))


async def ask(port: int, seed: int) -> None:
    numbers = np.random.default_rng(seed).random(100_000)
    with await ucx_rs.Client.connect("127.0.0.1", port) as client:
        reply = await client.call(SORT, numbers)
    assert np.array_equal(np.frombuffer(reply), np.sort(numbers))


async def main() -> None:
    async with asyncio.timeout(60):
        with ucx_rs.Server("127.0.0.1") as server:
            serving = asyncio.create_task(serve(server))
            await asyncio.gather(*(ask(server.port, seed) for seed in range(10)))
        await serving
    print("ten arrays were sorted")


if __name__ == "__main__":
    asyncio.run(main())

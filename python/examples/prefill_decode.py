"""A prefill process hands the blocks of its key-value cache to a decode process.

The caches are numpy arrays here. Tensors of PyTorch, on the host or on a GPU, work in the same way.
"""

import multiprocessing
import pickle

import numpy as np
from numpy.typing import NDArray

import ucx_rs

BLOCKS, BLOCK_VALUES = 256, 8192
PATIENCE = 60
REQUEST_ID = 7


def compute(block: int) -> NDArray[np.float16]:
    return np.random.default_rng(block).random(BLOCK_VALUES).astype(np.float16)


def decode(port: int) -> None:
    cache = np.zeros((BLOCKS, BLOCK_VALUES), np.float16)
    with ucx_rs.Worker() as worker:
        endpoint = worker.connect(("127.0.0.1", port))
        # Unpickling runs the sender's code, so use it only among processes that trust each other.
        key, theirs = pickle.loads(worker.receive().wait(PATIENCE).data)

        ours = np.arange(len(theirs))
        blocks = ucx_rs.Blocks(ours, theirs, cache[0].nbytes)
        endpoint.open(key).read_blocks(cache, blocks, notice=REQUEST_ID).wait(PATIENCE)
        endpoint.close().wait(PATIENCE)
    assert np.array_equal(cache[ours], [compute(block) for block in theirs])
    print(f"decode has {len(ours)} blocks")


def prefill() -> None:
    cache = np.zeros((BLOCKS, BLOCK_VALUES), np.float16)
    with ucx_rs.Worker() as worker, worker.register(cache) as region:
        listener = worker.listen("127.0.0.1")
        decoder = multiprocessing.get_context("spawn").Process(target=decode, args=[listener.port])
        decoder.start()
        endpoint = listener.accept().wait(PATIENCE)

        used = np.random.default_rng().permutation(BLOCKS)[:100]
        cache[used] = [compute(block) for block in used]
        endpoint.send(pickle.dumps((region.key, used))).wait(PATIENCE)
        notice = worker.notice().wait(PATIENCE)
        print(f"prefill may reuse the blocks of request {notice.value}")
        decoder.join(PATIENCE)
    assert decoder.exitcode == 0


if __name__ == "__main__":
    prefill()

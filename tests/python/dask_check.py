"""Checks a Dask cluster of two worker processes that talk through ucxx."""

import dask.array
import numpy as np
from distributed import Client, LocalCluster

from payloads import payload

SIDE = 2000
PATIENCE = 40


def check(client: Client) -> None:
    first, second = client.nthreads()
    assert first.startswith("ucx://127.0.0.1:"), first
    made = client.submit(payload, 1, SIDE * SIDE, workers=[first])
    moved = client.submit(np.flip, made, workers=[second])
    assert np.array_equal(moved.result(PATIENCE), np.flip(payload(1, SIDE * SIDE)))

    matrix = dask.array.arange(SIDE * SIDE).reshape(SIDE, SIDE).rechunk(SIDE // 4)
    total = client.compute((matrix + matrix.T).sum()).result(PATIENCE)
    assert total == SIDE**2 * (SIDE**2 - 1)


if __name__ == "__main__":
    cluster = LocalCluster(
        protocol="ucx",
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=1,
        dashboard_address=None,
    )
    with cluster, Client(cluster, timeout=PATIENCE) as client:
        check(client)
    print("all checks passed")

"""Checks mpi4py's objects, buffers, collectives and windows, on an even number of ranks."""

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from payloads import SIZES, payload

WORLD = MPI.COMM_WORLD
RANK, RANKS = WORLD.rank, WORLD.size
PARTNER = RANK ^ 1


def objects() -> None:
    """mpi4py receives an object with a matching probe, since it does not know the size."""
    for size in SIZES:
        received = WORLD.sendrecv({"data": payload(RANK, size)}, PARTNER, source=PARTNER)
        assert np.array_equal(received["data"], payload(PARTNER, size))
        received = pkl5.Intracomm(WORLD).sendrecv([payload(RANK, size)] * 2, PARTNER)
        assert np.array_equal(received[1], payload(PARTNER, size))
        WORLD.Barrier()


def strided_buffers() -> None:
    rows = 50_000
    column = MPI.BYTE.Create_vector(rows, 12, 20).Commit()
    received = np.zeros((rows, 20), np.uint8)
    send = WORLD.Isend([payload(RANK, rows * 20), 1, column], PARTNER)
    WORLD.Recv([received, 1, column], PARTNER)
    send.Wait()
    column.Free()
    assert np.array_equal(received[:, :12], payload(PARTNER, rows * 20).reshape(rows, 20)[:, :12])
    assert not received[:, 12:].any()


def collectives() -> None:
    assert WORLD.allgather(RANK) == list(range(RANKS))
    assert WORLD.alltoall([(RANK, to) for to in range(RANKS)]) == [(i, RANK) for i in range(RANKS)]
    numbers = np.arange(100_000)
    WORLD.Allreduce(MPI.IN_PLACE, numbers)
    assert np.array_equal(numbers, RANKS * np.arange(100_000))


def windows() -> None:
    size = SIZES[-1]
    window = MPI.Win.Allocate(size, comm=WORLD)
    window.Fence()
    sent, read = payload(RANK, size), np.zeros(size, np.uint8)
    window.Put(sent, PARTNER)
    window.Fence()
    assert np.array_equal(np.frombuffer(window.tomemory(), np.uint8), payload(PARTNER, size))
    window.Get(read, PARTNER)
    window.Fence()
    assert np.array_equal(read, sent)
    window.Free()
    # Both MPIs free the address of a mapping of no bytes.
    MPI.Win.Create_dynamic(comm=WORLD).Free()
    MPI.Win.Allocate(0, comm=WORLD).Free()


for check in [objects, strided_buffers, collectives, windows]:
    check()
    WORLD.Barrier()
if RANK == 0:
    print(f"{RANKS} ranks passed")

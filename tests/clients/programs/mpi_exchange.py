"""Every rank exchanges checked data with every other, by messages, collectives and windows."""

import numpy as np
from mpi4py import MPI

SIZES = [0, 1, 100, 8000, 9000, 70_000, 3 << 20]

world = MPI.COMM_WORLD
me, ranks = world.rank, range(world.size)
left, right = (me - 1) % world.size, (me + 1) % world.size


def payload(source, target, size):
    return np.random.default_rng([source, target, size]).integers(1, 256, size, np.uint8)


def all_pairs(size, send):
    """Sends first, so that some messages arrive before their receives."""
    sends = [send(payload(me, peer, size), peer) for peer in ranks]
    inboxes = np.zeros((world.size, size), np.uint8)
    MPI.Request.Waitall([world.Irecv(inboxes[peer], peer) for peer in ranks] + sends)
    for peer in ranks:
        assert np.array_equal(inboxes[peer], payload(peer, me, size))


def probed(size):
    send = world.Isend(payload(me, right, size), right, tag=1)
    status = MPI.Status()
    message = world.Mprobe(MPI.ANY_SOURCE, 1, status)
    inbox = np.zeros(status.Get_count(), np.uint8)
    message.Recv(inbox)
    send.Wait()
    assert np.array_equal(inbox, payload(left, me, size))


def strided(size):
    every_other = MPI.BYTE.Create_vector(size, 1, 2).Commit()
    outbox, inbox = np.repeat(payload(me, right, size), 2), np.zeros(2 * size, np.uint8)
    world.Sendrecv([outbox, 1, every_other], right, 2, [inbox, 1, every_other], left, 2)
    every_other.Free()
    assert np.array_equal(inbox[::2], payload(left, me, size))
    assert not inbox[1::2].any()


def collectives(size):
    total = np.zeros(size, np.uint8)
    world.Allreduce(payload(me, 0, size), total, MPI.BXOR)
    assert np.array_equal(total, np.bitwise_xor.reduce([payload(it, 0, size) for it in ranks]))
    inboxes = np.zeros((world.size, size), np.uint8)
    world.Alltoall(np.array([payload(me, peer, size) for peer in ranks]), inboxes)
    assert np.array_equal(inboxes, [payload(peer, me, size) for peer in ranks])


def one_sided(window):
    for size in SIZES[1:]:
        outbox, inbox = payload(me, right, size), np.zeros(size, np.uint8)
        window.Fence()
        window.Put(outbox, right)
        window.Fence()
        window.Get(inbox, left)
        window.Fence()
        assert np.array_equal(inbox, payload((left - 1) % world.size, left, size))

    one, ticket = np.ones(1, np.int64), np.zeros(1, np.int64)
    window.Fence(MPI.MODE_NOSUCCEED)
    window.Lock(0, MPI.LOCK_SHARED)
    window.Fetch_and_op(one, ticket, 0)
    window.Unlock(0)
    tickets = sorted(world.allgather(int(ticket[0])))
    assert tickets == [tickets[0] + peer for peer in ranks]
    window.Free()


for size in SIZES:
    all_pairs(size, world.Isend)
    all_pairs(size, world.Issend)
    probed(size)
    strided(size)
    collectives(size)
one_sided(MPI.Win.Allocate(SIZES[-1], comm=world))
one_sided(MPI.Win.Create(np.zeros(SIZES[-1], np.uint8), comm=world))
print(f"rank {me} verified\n", end="", flush=True)

"""Two NIXL agents read and write each other's memory, with notifications.

    ferrux-run --announce python nixl_transfer.py [--memory cuda]

Needs NumPy and NIXL's wheel (`pip install --no-deps nixl-cu13`), and for `--memory cuda` a GPU
with its driver. The agents are separate processes. Every byte is checked.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import sys
import time

import numpy as np
from nixl_cu13 import nixl_agent

LENGTH = 16 << 20
# The size and number of blocks in one transfer. Block i goes to the place of the last but i.
SHAPES = [(8, 1), (4096, 1), (16 << 10, 512), (LENGTH, 1)]
STEPS = [(operation, *shape) for shape in SHAPES for operation in ("READ", "WRITE")]
PATIENCE = 60


class HostMemory:
    kind = "DRAM"

    def __init__(self):
        self.array = np.zeros(LENGTH, np.uint8)
        self.address = self.array.ctypes.data

    def store(self, data):
        self.array[:] = data

    def load(self):
        return self.array.copy()


class CudaMemory:
    kind = "VRAM"

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, self.pointer = ctypes.c_void_p(), ctypes.c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self.pointer), ctypes.c_size_t(LENGTH))
        self.address = self.pointer.value

    def call(self, name, *arguments):
        result = getattr(self.driver, name)(*arguments)
        assert result == 0, f"{name} returned {result}"

    def store(self, data):
        self.call("cuMemcpyHtoD_v2", self.pointer, data.ctypes, ctypes.c_size_t(LENGTH))
        self.call("cuCtxSynchronize")

    def load(self):
        data = np.empty(LENGTH, np.uint8)
        self.call("cuMemcpyDtoH_v2", data.ctypes, self.pointer, ctypes.c_size_t(LENGTH))
        return data


MEMORIES = {"host": HostMemory, "cuda": CudaMemory}


def wait(done, what):
    deadline = time.monotonic() + PATIENCE
    while not done():
        assert time.monotonic() < deadline, f"no {what} after {PATIENCE} s"
        os.sched_yield()


class Side:
    def __init__(self, name, pipe, options):
        self.pipe, self.repeats = pipe, options.repeats
        self.memory = MEMORIES[options.memory]()
        self.agent = nixl_agent(name)
        self.registered = self.agent.register_memory(
            [(self.memory.address, LENGTH, 0, "")], self.memory.kind
        )
        pipe.send((self.agent.get_agent_metadata(), self.memory.address))
        metadata, self.peer_address = pipe.recv()
        self.peer = self.agent.add_remote_agent(metadata).decode()

    def meet(self):
        self.pipe.send(None)
        self.pipe.recv()

    def blocks(self, address, size, order):
        blocks = [(address + index * size, size, 0) for index in order]
        return self.agent.get_xfer_descs(blocks, self.memory.kind)

    def has_finished(self, transfer):
        state = self.agent.check_xfer_state(transfer)
        assert state != "ERR", "the transfer failed"
        return state == "DONE"

    def initiate(self, operation, size, count, notice):
        local = self.blocks(self.memory.address, size, range(count))
        remote = self.blocks(self.peer_address, size, reversed(range(count)))
        transfer = self.agent.initialize_xfer(operation, local, remote, self.peer, notice)
        seconds = []
        for _ in range(self.repeats):
            start = time.perf_counter()
            if self.agent.transfer(transfer) != "DONE":
                wait(lambda: self.has_finished(transfer), "completion")
            seconds.append(time.perf_counter() - start)
        transfer.release()
        median = statistics.median(seconds)
        rate = size * count / median / 1e6
        print(f"{operation:5} {count:3} x {size:8} B {median * 1e6:9.1f} us {rate:8.1f} MB/s")

    def step(self, initiator, seed, operation, size, count):
        data = np.random.default_rng(seed).integers(1, 256, LENGTH, np.uint8)
        expected = np.zeros(LENGTH, np.uint8)
        is_source = initiator == (operation == "WRITE")
        self.memory.store(data if is_source else expected)
        self.meet()

        notice = f"step {seed};".encode()
        if initiator:
            self.initiate(operation, size, count, notice)
        else:
            for _ in range(self.repeats):
                wait(lambda: self.agent.check_remote_xfer_done(self.peer, notice), "notification")
        found = self.memory.load()
        expected[: size * count] = data[: size * count].reshape(count, size)[::-1].ravel()
        assert np.array_equal(found, data if is_source else expected), "the data differs"
        self.meet()


def run(name, pipe, options):
    side = Side(name, pipe, options)
    for seed, step in enumerate(STEPS):
        side.step(name == "initiator", seed, *step)
    side.agent.remove_remote_agent(side.peer)
    side.meet()
    side.agent.deregister_memory(side.registered)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", choices=MEMORIES, default="host")
    parser.add_argument("--repeats", type=int, default=5, help="of each transfer")
    options = parser.parse_args()

    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    target = processes.Process(target=run, args=("target", theirs, options), daemon=True)
    target.start()
    theirs.close()
    run("initiator", ours, options)
    target.join()
    if target.exitcode != 0:
        sys.exit(f"the target ended with status {target.exitcode}")
    print(f"{len(STEPS)} transfers verified")


if __name__ == "__main__":
    main()

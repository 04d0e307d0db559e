"""Moves PyTorch tensors between two processes through the C library.

    ferrux-run python torch_tensors.py [--device cpu]

It works with each of PyTorch's allocators: try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,
and backend:cudaMallocAsync. The transfers run on a thread that never calls PyTorch.
"""

import argparse
import ctypes
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int8, c_size_t, c_uint64, c_void_p
from multiprocessing.connection import Connection

import torch  # type: ignore[import-not-found, unused-ignore]

IN_PROGRESS = 1
LAST_ERROR = -100
FEATURE_TAG = 1
SHAPES = [(2,), (1000, 33), (32, 1024, 1024), (3, 1024, 1024), (32, 1024, 1024)]


def parameters(*fields: int) -> ctypes.Array[c_uint64]:
    """A structure that starts with these words. The first says which of the others are set."""
    return (c_uint64 * 32)(*fields)


class Peer:
    """A worker, with an endpoint to the process at the other end of `pipe`."""

    def __init__(self, pipe: Connection) -> None:
        self.ucp = ctypes.CDLL("libucp.so.0")
        self.context, self.worker, self.endpoint = c_void_p(), c_void_p(), c_void_p()
        self.call("ucp_init_version", 1, 22, parameters(1, FEATURE_TAG), None, byref(self.context))
        self.call("ucp_worker_create", self.context, parameters(), byref(self.worker))
        address, length = c_void_p(), c_size_t()
        self.call("ucp_worker_get_address", self.worker, byref(address), byref(length))
        pipe.send_bytes(ctypes.string_at(address, length.value))
        self.ucp.ucp_worker_release_address(self.worker, address)
        theirs = ctypes.create_string_buffer(pipe.recv_bytes())
        remote = parameters(1, ctypes.addressof(theirs))
        self.call("ucp_ep_create", self.worker, remote, byref(self.endpoint))

    def check(self, name: str, status: int) -> None:
        if status < 0:
            self.ucp.ucs_status_string.restype = ctypes.c_char_p
            raise RuntimeError(f"{name}: {self.ucp.ucs_status_string(status).decode()}")

    def call(self, name: str, *arguments: object) -> int:
        status = c_int8(getattr(self.ucp, name)(*arguments)).value
        self.check(name, status)
        return status

    def finish(self, name: str, *arguments: object) -> None:
        """Starts an operation, and waits for its end."""
        start = getattr(self.ucp, name)
        start.restype = ctypes.c_ssize_t
        reply = start(*arguments, parameters())
        if LAST_ERROR <= reply <= 0:
            return self.check(name, reply)
        while self.call("ucp_request_check_status", c_void_p(reply)) == IN_PROGRESS:
            self.ucp.ucp_worker_progress(self.worker)
        self.ucp.ucp_request_free(c_void_p(reply))

    def send(self, address: int, size: int) -> None:
        buffer = c_void_p(address), c_size_t(size)
        self.finish("ucp_tag_send_nbx", self.endpoint, *buffer, c_uint64(0))

    def receive(self, address: int, size: int) -> None:
        buffer = c_void_p(address), c_size_t(size)
        self.finish("ucp_tag_recv_nbx", self.worker, *buffer, c_uint64(0), c_uint64(0))

    def close(self) -> None:
        self.finish("ucp_ep_close_nbx", self.endpoint)
        self.ucp.ucp_worker_destroy(self.worker)
        self.ucp.ucp_cleanup(self.context)


def run(pipe: Connection, device: str, sends: bool) -> None:
    with ThreadPoolExecutor(1) as thread:
        peer = thread.submit(Peer, pipe).result()
        for seed, shape in enumerate(SHAPES):
            torch.manual_seed(seed)
            expected = torch.rand(shape, device=device)
            # A view, which starts in the middle of its block.
            tensor = (expected if sends else torch.zeros_like(expected))[1:]
            for _ in ["the first maps the peer's memory", "the second is timed"]:
                # Ferrux does not wait for PyTorch's streams.
                if device != "cpu":
                    torch.cuda.synchronize()
                move, start = peer.send if sends else peer.receive, time.perf_counter()
                thread.submit(move, tensor.data_ptr(), tensor.nbytes).result()
                seconds = time.perf_counter() - start
            if not sends:
                assert torch.equal(tensor, expected[1:]), "the tensors differ"
                print(f"{tensor.nbytes:10} bytes in {seconds * 1e6:8.0f} us")
            # The next tensor may get the same address.
            del tensor, expected
            torch.cuda.empty_cache()
        thread.submit(peer.close).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device

    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    sender = processes.Process(target=run, args=(theirs, device, True), daemon=True)
    sender.start()
    theirs.close()
    run(ours, device, False)
    sender.join()
    if sender.exitcode != 0:
        sys.exit(f"the sender ended with status {sender.exitcode}")
    print(f"{len(SHAPES)} tensors verified")


if __name__ == "__main__":
    main()

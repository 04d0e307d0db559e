"""A UCXX listener echoes tagged and active messages to a client in another process."""

import asyncio
import multiprocessing
import sys

import numpy as np
import ucxx

SIZES = [1, 4096, 8192, 1 << 20]


async def serve(pipe):
    loop = asyncio.get_running_loop()
    served, closed = loop.create_future(), asyncio.Event()

    async def echo(endpoint):
        # After the last echo the client may have closed already, and UCXX then refuses a callback.
        endpoint.set_close_callback(lambda: loop.call_soon_threadsafe(closed.set))
        for size in SIZES:
            message = np.empty(size, np.uint8)
            await endpoint.recv(message)
            await endpoint.send(message)
            await endpoint.am_send(await endpoint.am_recv())
        served.set_result(endpoint)

    listener = ucxx.create_listener(echo)
    pipe.send(listener.port)
    await served
    await closed.wait()
    listener.close()


async def call(port):
    endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    for size in SIZES:
        message = np.random.default_rng(size).integers(1, 256, size, np.uint8)
        echo = np.zeros(size, np.uint8)
        await endpoint.send(message)
        await endpoint.recv(echo)
        assert np.array_equal(echo, message), f"the tagged echo of {size} bytes differs"
        await endpoint.am_send(message)
        echo = await endpoint.am_recv()
        assert bytes(echo) == bytes(message), f"the active echo of {size} bytes differs"
    await endpoint.close()


def server_main(pipe):
    asyncio.run(serve(pipe))


def main():
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    server = processes.Process(target=server_main, args=(theirs,), daemon=True)
    server.start()
    theirs.close()
    asyncio.run(call(ours.recv()))
    server.join()
    if server.exitcode != 0:
        sys.exit(f"the server ended with status {server.exitcode}")
    print(f"{len(SIZES)} sizes verified")


if __name__ == "__main__":
    main()

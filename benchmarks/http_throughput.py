"""Connector throughput against bare httpx behind a limiter, and memory under a gzip bomb.

Run it with `python -m benchmarks.http_throughput`. The server is in another process, and the two
clients take turns, so that a change in the machine's load falls on both.
"""

from __future__ import annotations

import argparse
import gzip
import multiprocessing
import os
import platform
import statistics
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

import httpx
import trio

from agentlab.connectors import Bearer, Connector, ConnectorError
from agentlab.testing.fault_server import FaultServer, Reply

MIB = 2**20
TARGET = 0.9
ORDER = {"id": 7, "items": ["widget"] * 20}

Fetch = Callable[[], Awaitable[object]]


def serve(pipe: Connection) -> None:
    async def run() -> None:
        bomb = gzip.compress(gzip.compress(bytes(256 * MIB)))
        async with FaultServer() as server:
            server.script("/order", Reply(json=ORDER))
            server.script("/bomb", Reply(body=bomb, headers={"Content-Encoding": "gzip, gzip"}))
            pipe.send((server.url, len(bomb)))
            while True:
                await trio.sleep(1)
                server.requests.clear()

    trio.run(run)


async def rate_of(fetch: Fetch, requests: int) -> float:
    async def checked() -> None:
        if await fetch() != ORDER:
            raise RuntimeError("a request gave the wrong answer")

    started = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(requests):
            nursery.start_soon(checked)
    return requests / (time.perf_counter() - started)


async def compare(url: str, connections: int, requests: int, pairs: int) -> float:
    limiter = trio.CapacityLimiter(connections)
    limits = httpx.Limits(max_connections=connections, max_keepalive_connections=connections)
    headers = {"Authorization": "Bearer token"}
    async with (
        httpx.AsyncClient(
            base_url=url, headers=headers, limits=limits, timeout=120, trust_env=False
        ) as client,
        Connector(
            "bench", url, auth=Bearer("token"), max_connections=connections, timeout=120
        ) as connector,
    ):

        async def bare() -> object:
            async with limiter:
                return (await client.get("/order")).json()

        async def ours() -> object:
            return await (await connector.request("GET", "/order")).json()

        rates: dict[Fetch, list[float]] = {bare: [], ours: []}
        for fetch in rates:
            await rate_of(fetch, 2 * connections)
        for pair in range(pairs):
            for fetch in (bare, ours) if pair % 2 else (ours, bare):
                rates[fetch].append(await rate_of(fetch, requests))

    ratios = [mine / theirs for mine, theirs in zip(rates[ours], rates[bare], strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"{connections:>11}  {statistics.median(rates[bare]):>7.0f}/s"
        f"  {statistics.median(rates[ours]):>7.0f}/s"
        f"  {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    return ratio


async def refuse_bomb(url: str, wire_size: int) -> None:
    print(f"\n{wire_size} bytes of gzip that inflate to 256 MiB; peak of Python's allocations")
    async with Connector("bench", url) as connector:

        async def iterate() -> None:
            async with connector.stream("GET", "/bomb") as response:
                async for _ in response:
                    pass

        ways: dict[str, Fetch] = {
            "request()": lambda: connector.request("GET", "/bomb"),
            "request(max_body_size=1 MiB)": lambda: connector.request(
                "GET", "/bomb", max_body_size=MIB
            ),
            "stream(), chunk by chunk": iterate,
        }
        for label, fetch in ways.items():
            tracemalloc.start()
            try:
                await fetch()
            except ConnectorError as error:
                if "max_body_size" not in str(error):
                    raise
                print(f"{label:<29} refused at {tracemalloc.get_traced_memory()[1] / MIB:.1f} MiB")
            else:
                raise RuntimeError(f"{label} did not refuse the body")
            finally:
                tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="started at once, per round")
    parser.add_argument("--pairs", type=int, default=7, help="rounds for each client")
    parser.add_argument("--connections", type=int, nargs="+", default=[1, 10, 100])
    arguments = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    server = context.Process(target=serve, args=(sender,), daemon=True)
    server.start()
    sender.close()
    try:
        url, bomb_size = receiver.recv()
        print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
        print(f"{arguments.requests} requests at once; medians of {arguments.pairs} pairs")
        print("connections      httpx  Connector  ratio")
        ratios = [
            trio.run(compare, url, connections, arguments.requests, arguments.pairs)
            for connections in arguments.connections
        ]
        trio.run(refuse_bomb, url, bomb_size)
    finally:
        server.terminate()
        server.join()
    if min(ratios) < TARGET:
        raise SystemExit(f"the connector fell below {TARGET}x")


if __name__ == "__main__":
    main()

"""One port for all ranks, which outlives any of them.

It relays TCP connections, so it needs to know nothing of HTTP or TLS.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import resource
import socket
import threading
from collections.abc import Sequence

from expertd.serving import Failure
from expertd.serving.vllm_api import Server

BACKLOG = 2048
# How long a connection waits before it tries again, if the rank that it was given refuses it.
RETRY_SECONDS = 0.05


async def _relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()
    # vLLM abandons a request once it sees that the client has gone.
    sink.close()


class Balancer:
    def __init__(self, host: str, port: int) -> None:
        """Takes the port now, so that a conflict shows before the model loads."""
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._socket.bind((host, port))
        except OSError as error:
            self._socket.close()
            raise Failure(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        self._loop = asyncio.new_event_loop()
        self._serving = asyncio.Event()
        # The one that has gone longest without a new connection is first.
        self._servers: list[Server] = []
        self._connections: collections.Counter[Server] = collections.Counter()

    def listen(self) -> None:
        # Each connection takes two descriptors, and the usual limit is 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        start = asyncio.start_server(self._serve, sock=self._socket, backlog=BACKLOG)
        self._listener = self._loop.run_until_complete(start)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def route_to(self, servers: Sequence[Server]) -> None:
        """While there is none, new connections wait."""

        def change() -> None:
            self._servers = list(servers)
            (self._serving.set if servers else self._serving.clear)()

        self._loop.call_soon_threadsafe(change)

    async def _serve(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        while True:
            while not self._servers:
                await self._serving.wait()
            server = min(self._servers, key=self._connections.__getitem__)
            self._servers.remove(server)
            self._servers.append(server)
            self._connections[server] += 1
            try:
                answers, rank = await asyncio.open_connection(server.host, server.port)
                await asyncio.gather(_relay(requests, rank), _relay(answers, client))
                return
            except OSError:
                await asyncio.sleep(RETRY_SECONDS)
            finally:
                self._connections[server] -= 1

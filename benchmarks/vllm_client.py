"""Talks to vLLM servers on this host."""

import contextlib
import http.client
import json
import random
import socket
from collections.abc import Iterator, Sequence

HOST = "127.0.0.1"
# With these a server reaches for nothing beyond this host.
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
}


class Unavailable(Exception):
    """The server does not listen, or takes no request at present."""


def free_ports(count: int) -> range:
    """They lie below those that the system hands out, which the servers' own connections take."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server((HOST, port)).close()
            return range(first, first + count)


@contextlib.contextmanager
def request(
    port: int, path: str, body: object = None, seconds: float = 120
) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=seconds)) as connection:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            connection.request(method, path, text, {"Content-Type": "application/json"})
        except ConnectionRefusedError as error:
            raise Unavailable(error) from None
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            refused = response.status == http.HTTPStatus.SERVICE_UNAVAILABLE
            raise (Unavailable if refused else RuntimeError)(response.read().decode())
        yield response


def is_ready(port: int) -> bool:
    with contextlib.suppress(Unavailable, OSError), request(port, "/health"):
        return True
    return False


def greedy(port: int, prompt: Sequence[int], count: int) -> Iterator[int]:
    """Yields the tokens as they come."""
    body = {"prompt": list(prompt), "max_tokens": count, "temperature": 0, "ignore_eos": True}
    with request(
        port, "/v1/completions", body | {"stream": True, "return_token_ids": True}
    ) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    refused = chunk["error"]["code"] == http.HTTPStatus.SERVICE_UNAVAILABLE
                    raise (Unavailable if refused else RuntimeError)(chunk["error"]["message"])
                yield from chunk["choices"][0]["token_ids"] or ()

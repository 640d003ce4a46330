"""The fault-tolerance interface of one vLLM server."""

from __future__ import annotations

import enum
import http.client
import json
import ssl
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from expertd.serving import Failure, Refusal

STATUS_PATH = "/v1/fault_tolerance/status"
APPLY_PATH = "/v1/fault_tolerance/apply"
ANSWER_SECONDS = 2.0


class State(enum.Enum):
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    """It has a fault or has been paused, and has not yet left its step."""
    WAITING = enum.auto()
    """It takes an instruction."""
    RECOVERING = enum.auto()
    SILENT = enum.auto()
    GONE = enum.auto()
    """Its engine has ended, or nothing listens at its port."""


_STATES = {"healthy": State.RUNNING, "unhealthy": State.WAITING, "dead": State.GONE}


class Status(NamedTuple):
    state: State
    failed_request: str | None = None
    """The id of the last instruction, if that failed, and then why it did."""
    error: str = ""


class Server:
    def __init__(self, url: str, api_key: str | None, *, trusted: bool = False) -> None:
        """A `trusted` server is a child of this process, whose certificate names another host."""
        try:
            parts = urllib.parse.urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or parts.scheme not in ("http", "https") or parts.path not in ("", "/"):
            raise Refusal(f"{url!r} is not the address of a server, such as http://host:8000")
        self.url, self.host = url, host
        self.port = port or (443 if parts.scheme == "https" else 80)
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        if self._tls and trusted:
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE

    def status(self) -> Status:
        try:
            (engine,) = self._request("GET", STATUS_PATH)["engines"]
        except ConnectionRefusedError:
            return Status(State.GONE)
        except (OSError, http.client.HTTPException):
            return Status(State.SILENT)
        except (KeyError, TypeError, ValueError):
            raise Failure(f"{self.url} is not a vLLM server with one rank") from None
        state = _STATES.get(engine["status"], State.STOPPING)
        if engine.get("ft_state") == "recovering" and state is State.WAITING:
            return Status(State.RECOVERING)
        if engine.get("ft_state") == "failed":
            return Status(state, engine["last_ft_request_id"], str(engine["ft_error"]))
        return Status(state)

    def instruct(self, instruction: str, request: str, parameters: Mapping[str, Any]) -> None:
        """Returns before the server acts. Only its status tells whether it has."""
        body = {"instruction": instruction, "request_id": request, "params": parameters}
        try:
            self._request("POST", APPLY_PATH, json.dumps(body))
        except (OSError, http.client.HTTPException):
            return

    def _request(self, method: str, path: str, body: str | None = None) -> Any:
        connection = (
            http.client.HTTPSConnection(
                self.host, self.port, timeout=ANSWER_SECONDS, context=self._tls
            )
            if self._tls
            else http.client.HTTPConnection(self.host, self.port, timeout=ANSWER_SECONDS)
        )
        try:
            connection.request(method, path, body, self._headers)
            response = connection.getresponse()
            text = response.read()
        except ssl.SSLCertVerificationError as error:
            raise Failure(f"{self.url} is not trusted: {error.verify_message}") from None
        finally:
            connection.close()
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            raise Failure(f"{self.url} wants its API key: set VLLM_API_KEY")
        if response.status == http.HTTPStatus.NOT_FOUND:
            raise Failure(f"{self.url} was not started with --enable-fault-tolerance")
        if response.status >= http.HTTPStatus.MULTIPLE_CHOICES:
            raise http.client.HTTPException(response.status)
        return json.loads(text)

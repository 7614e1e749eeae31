"""A relay on loopback between a binary and the service, which notes every error that passes.

A binary's own account is not evidence: it may retry in silence, or stop without saying why.
"""

import http.client
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.service import Service

CHUNK_BYTES = 1 << 18
# These describe one connection, so each side of the relay has its own.
HOP_HEADERS = {"connection", "host", "keep-alive", "transfer-encoding"}


def is_error(status: int) -> bool:
    """404, 413 and 501 are how a service says that it lacks a route or wants smaller requests."""
    return status in (401, 403, 407, 408, 429) or (status >= 500 and status != 501)


@dataclass(frozen=True)
class Witness:
    # The same service, at the relay's address.
    service: Service
    errors: list[str]


class _ServiceFailed(Exception):
    """Tells a failure of the service from the binary hanging up, which it is free to do."""


@contextmanager
def _blaming_the_service() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        raise _ServiceFailed(error) from error


class _Relay(ThreadingHTTPServer):
    # Upstream's launchers ask for up to 64 reads at once.
    request_queue_size = 128

    def __init__(self, service: Service) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.service = service
        self.errors: list[str] = []


class _Handler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, in which a reply ends with its connection."""

    server: _Relay

    def relay(self) -> None:
        try:
            with suppress(ConnectionError):
                self._forward()
        except _ServiceFailed as failure:
            self._note(str(failure))

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def _forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_HEADERS}
        with _blaming_the_service():
            response = self.server.service.send(self.command, self.path, headers, body)
        with response:
            if is_error(response.status):
                self._note(f"HTTP {response.status}")
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in HOP_HEADERS:
                    self.send_header(name, value)
            self.end_headers()
            for chunk in _chunks(response):
                self.wfile.write(chunk)

    def _note(self, what: str) -> None:
        # A query can hold a token.
        self.server.errors.append(f"{what} on {self.command} {self.path.partition('?')[0]}")


def _chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    with _blaming_the_service():
        yield from iter(lambda: response.read(CHUNK_BYTES), b"")
    if response.length:
        raise _ServiceFailed("a reply cut short")


@contextmanager
def witnessing(service: Service) -> Iterator[Witness]:
    with _Relay(service) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield Witness(replace(service, url=f"http://127.0.0.1:{relay.server_port}"), relay.errors)
        finally:
            relay.shutdown()

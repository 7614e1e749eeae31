"""A sandbox's network in miniature, on loopback: a name server, and an egress proxy in front of TLS."""

import select
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

# A reserved name, which no real name server knows.
HOST = "relayfile.test"
# Not 127.0.0.53 or 127.0.0.1, where the machine's own resolver may be listening.
NAME_SERVER = "127.83.83.83"
DNS_HEADER_BYTES = 12
TYPE_A = b"\0\1"


@contextmanager
def _serving(server: socketserver.BaseServer) -> Iterator[None]:
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Resolver(socketserver.DatagramRequestHandler):
    """Says that every name is 127.0.0.1, and has no other address."""

    def handle(self) -> None:
        query = self.rfile.read()
        question = query[DNS_HEADER_BYTES : query.index(0, DNS_HEADER_BYTES) + 5]
        record = struct.pack("!HHHIH4B", 0xC000 | DNS_HEADER_BYTES, 1, 1, 60, 4, 127, 0, 0, 1)
        answers = [record] if question[-4:-2] == TYPE_A else []
        self.wfile.write(query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0) + question + b"".join(answers))


@contextmanager
def name_server() -> Iterator[str]:
    """Yields its address. Port 53 needs root."""
    with _serving(socketserver.UDPServer((NAME_SERVER, 53), _Resolver)):
        yield NAME_SERVER


@contextmanager
def tls_proxy(plain_url: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """A CONNECT proxy behind which `HOST` serves `plain_url` over TLS. Yields its URL and the CA's certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*_issue(folder))

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            request = self.rfile.readline()
            while self.rfile.readline().strip():
                pass
            if not request.startswith(f"CONNECT {HOST}:443 ".encode()):
                self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
                return
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            # Either side may hang up at any time, as a client that distrusts the certificate does.
            with (
                suppress(OSError),
                context.wrap_socket(self.connection, server_side=True) as client,
                socket.create_connection(("127.0.0.1", urlsplit(plain_url).port)) as service,
            ):
                _relay(client, service)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)
    server.daemon_threads = True
    with _serving(server):
        yield f"http://127.0.0.1:{server.server_address[1]}", folder / "ca.pem"


def _relay(client: socket.socket, service: socket.socket) -> None:
    while True:
        for source in select.select([client, service], [], [])[0]:
            # More than a TLS record, so that nothing stays in a buffer that select cannot see.
            data = source.recv(1 << 16)
            if not data:
                return
            (service if source is client else client).sendall(data)


def _issue(folder: Path) -> tuple[Path, Path]:
    """Makes a CA, and returns the certificate and key that it issues for `HOST`."""

    def certificate(name: str, *options: str) -> None:
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key")
        command = ("openssl", "req", "-x509", "-days", "1", "-subj", f"/CN={name}", "-out", f"{name}.pem", *key)
        subprocess.run([*command, *options], cwd=folder, check=True, capture_output=True)

    certificate("ca")
    extensions = ("-addext", f"subjectAltName=DNS:{HOST}", "-addext", "basicConstraints=CA:FALSE")
    certificate(HOST, "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    return folder / f"{HOST}.pem", folder / f"{HOST}.key"

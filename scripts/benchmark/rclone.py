"""`rclone mount` with a limited cache, behind a round trip like the fixture's."""

import os
import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from support.mirror import is_mounted, scratch
from support.process import running, wait_until

START_SECONDS = 30
LOOPBACK = "127.0.0.1"


def _carry(source: socket.socket, destination: socket.socket, delay: float) -> None:
    """Passes bytes on, each `delay` seconds after it came, with no limit on their rate."""
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            while (item := on_the_way.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                destination.sendall(item[1])
            destination.shutdown(socket.SHUT_WR)

    deliverer = threading.Thread(target=deliver, daemon=True)
    deliverer.start()
    # Either side may hang up at any time.
    with suppress(OSError):
        while data := source.recv(1 << 20):
            on_the_way.put((time.monotonic() + delay, data))
    on_the_way.put((0, b""))
    deliverer.join()


@contextmanager
def _slow_link(port: int, round_trip_ms: int) -> Iterator[int]:
    class Link(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((LOOPBACK, port)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_carry, args=(self.request, server, round_trip_ms / 2000), daemon=True).start()
                _carry(server, self.request, round_trip_ms / 2000)

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Link) as link:
        link.daemon_threads = True
        threading.Thread(target=link.serve_forever, daemon=True).start()
        try:
            yield link.server_address[1]
        finally:
            link.shutdown()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def mounted(source: Path, cache_bytes: int, round_trip_ms: int) -> Iterator[Path]:
    """Serves `source` over WebDAV, and yields a mount of that."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    with scratch() as home, _slow_link(port, round_trip_ms) as slow_port:
        point, environment = Path(home, "mount").resolve(), {"PATH": os.environ.get("PATH", os.defpath), "HOME": home}
        point.mkdir()
        serve = ["rclone", "--quiet", "serve", "webdav", f"--addr={LOOPBACK}:{port}", str(source)]
        mount = [
            *("rclone", "mount", ":webdav:", str(point), f"--webdav-url=http://{LOOPBACK}:{slow_port}"),
            f"--log-file={home}/log",
            *("--vfs-cache-mode=full", f"--vfs-cache-max-size={cache_bytes}B"),
            # By default it trims its cache once a minute, and would keep everything until then.
            "--vfs-cache-poll-interval=100ms",
        ]
        with running(serve, env=environment):
            wait_until("rclone serves", lambda: _listens(port), START_SECONDS)
            with running(mount, env=environment):
                wait_until("rclone has mounted", lambda: is_mounted(point), START_SECONDS)
                yield point

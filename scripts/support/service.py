"""A Relayfile service as the scripts see it, with no help from the binary under test."""

import base64
import hashlib
import http.client
import json
import subprocess
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from support.process import Failure, running

# The most that every kind of service will list in one walk.
LIST_DEPTH = 10
REQUEST_SECONDS = 120


class _PassEveryStatus(urllib.request.HTTPErrorProcessor):
    """Raises for no status and follows no redirect, which could carry the token to another host."""

    def http_response(self, request: urllib.request.Request, response: http.client.HTTPResponse) -> Any:
        return response

    https_response = http_response


def stored_name(name: str, sha: str) -> str:
    """Where a clone has a file at a commit, below its root."""
    escaped = quote(name, safe="/!*'()")
    return f"{escaped}@{sha}.json"


@dataclass(frozen=True)
class Service:
    url: str
    workspace: str
    root: str
    token: str = field(repr=False)

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> http.client.HTTPResponse:
        """One request, whatever its status. The proxy variables apply, except on loopback."""
        on_loopback = urlsplit(self.url).hostname in ("127.0.0.1", "::1", "localhost")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if on_loopback else None), _PassEveryStatus)
        request = urllib.request.Request(self.url.rstrip("/") + target, body, dict(headers), method=method)
        response: http.client.HTTPResponse = opener.open(request, timeout=REQUEST_SECONDS)
        return response

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}", "X-Correlation-Id": "relayfile-scripts"}

    def target(self, route: str, **query: str | int) -> str:
        return f"/v1/workspaces/{quote(self.workspace, safe='')}/{route}?{urlencode(query)}"

    def call(self, target: str, body: object = None) -> Any:
        """The JSON answer to a GET, or with a body to a POST."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with self.send(method, target, self.headers, data) as response:
                if response.status not in (200, 202):
                    raise Failure(f"{self.url} answered {response.status} to {target}: {response.read(300)!r}")
                return json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Failure(f"no usable answer from {self.url}: {error}") from error

    def write(self, name: str, text: str) -> None:
        self.write_all({name: text})

    def write_all(self, texts: Mapping[str, str]) -> None:
        files = [{"path": self._prefix + name, "content": text} for name, text in texts.items()]
        self.call(self.target("fs/bulk"), {"files": files})

    def push(self, sha: str, files: Mapping[str, str]) -> None:
        """Moves a clone's head as the service does after a push: the changed files first, and then the manifest."""
        for name, text in files.items():
            self.write(stored_name(name, sha), text)
        path = f"{self.root.removesuffix('/contents')}/.relayfile/clone.json"
        self.call(self.target("fs/bulk"), {"files": [{"path": path, "content": json.dumps({"headSha": sha})}]})

    def statistic(self, name: str) -> int:
        """One of the totals that only the fixture keeps."""
        return int(self.call("/fixture/stats")[name])

    def manifest(self) -> dict[str, str]:
        """The SHA-256 of each file below the root, by relative name. `.relay/` is never mirrored and is left out."""
        hashes = {}
        directories = [self.root]
        while directories:
            base = directories.pop()
            for entry in self._entries(base):
                path = entry["path"]
                if entry["type"] == "file" and ".relay" not in path.split("/"):
                    hashes[path.removeprefix(self._prefix)] = entry.get("contentHash") or self._hash_by_reading(path)
                elif entry["type"] == "dir" and path.count("/") - base.rstrip("/").count("/") == LIST_DEPTH:
                    directories.append(path)
        return hashes

    @property
    def _prefix(self) -> str:
        return self.root.rstrip("/") + "/"

    def _entries(self, base: str) -> Iterator[Any]:
        cursor = ""
        while True:
            page = self.call(self.target("fs/tree", path=base, depth=LIST_DEPTH, cursor=cursor))
            yield from page["entries"]
            if not page.get("nextCursor"):
                return
            if page["nextCursor"] == cursor:
                raise Failure(f"{self.url} lists {base} in a circle")
            cursor = page["nextCursor"]

    def _hash_by_reading(self, path: str) -> str:
        file = self.call(self.target("fs/file", path=path))
        text = file.get("content", "")
        content = base64.b64decode(text + "==") if file.get("encoding") == "base64" else text.encode()
        return hashlib.sha256(content).hexdigest()


@contextmanager
def fixture(binary: Path, *options: str | int | Path) -> Iterator[Service]:
    """Runs `relayfile-fixture` with these options."""
    with running([binary, *map(str, options)], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        announcement = child.stdout.readline()
        if not announcement:
            raise Failure("the fixture service did not start")
        facts = json.loads(announcement)
        yield Service(facts["url"], facts["workspace"], facts["root"], facts["token"])

"""A model hub with one repository, on the loopback interface, for the real hub client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import huggingface_hub


def _read(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _listing(files):
    return [
        {"type": "file", "path": path, "rfilename": path, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for path, body in files.items()
    ]


@contextmanager
def hub(name, folder, cache, gated=False, pushed=None):
    """Serves `folder` as the repository `name`. Yields the list of files downloaded so far. Its only tag is v1.

    The folder `pushed` is a second commit, to which the branch moves as soon as a file has been downloaded.
    """
    commits = {"1" * 40: _read(folder), **({"2" * 40: _read(pushed)} if pushed else {})}
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, code = unquote(urlsplit(self.path).path), 200, None
            commit = next((each for each in commits if each in path), max(commits) if fetched else min(commits))
            files = commits[commit]
            if "/revision/" in path and not path.endswith(("/main", "/v1", commit)):
                body, status, code = b"{}", 404, "RevisionNotFound"
            elif gated and "/resolve/" in path:
                body, status, code = b"{}", 403, "GatedRepo"
            elif path.startswith(f"/api/models/{name}/tree/"):
                body = json.dumps(_listing(files)).encode()
            elif path.startswith(f"/api/models/{name}"):
                body = json.dumps({"id": name, "sha": commit, "siblings": _listing(files)}).encode()
            elif (file := path.removeprefix(f"/{name}/resolve/{commit}/")) in files:
                body = files[file]
                fetched.extend([file] * (self.command == "GET"))
            else:
                body, status = b"{}", 404
            self.send_response(status)
            if code:
                self.send_header("x-error-code", code)
                self.send_header("x-error-message", "Ask its owner for access.")
            self.send_header("content-length", str(len(body)))
            self.send_header("etag", hashlib.sha1(body).hexdigest())
            self.send_header("x-repo-commit", commit)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": cache, "token": False}
        try:
            with mock.patch("huggingface_hub.snapshot_download", partial(huggingface_hub.snapshot_download, **place)):
                yield fetched
        finally:
            server.shutdown()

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

COMMIT = "1" * 40


@contextmanager
def hub(name, folder, cache, gated=False):
    """Serves `folder` as the repository `name`. Yields the list of files downloaded so far. Its only tag is v1."""
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    listing = [
        {"type": "file", "path": path, "rfilename": path, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for path, body in files.items()
    ]
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, code = unquote(urlsplit(self.path).path), 200, None
            if "/revision/" in path and not path.endswith(("/main", "/v1")):
                body, status, code = b"{}", 404, "RevisionNotFound"
            elif gated and "/resolve/" in path:
                body, status, code = b"{}", 403, "GatedRepo"
            elif path.startswith(f"/api/models/{name}/tree/"):
                body = json.dumps(listing).encode()
            elif path.startswith(f"/api/models/{name}"):
                body = json.dumps({"id": name, "sha": COMMIT, "siblings": listing}).encode()
            elif (file := path.removeprefix(f"/{name}/resolve/{COMMIT}/")) in files:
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
            self.send_header("x-repo-commit", COMMIT)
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

"""Readers of a run's folder, and a scripted stand-in for another maker's OpenAI server and for the hub."""

import hashlib
import io
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet

ROOT = Path(__file__).resolve().parents[2]
HANG_UP = object()


def command(*arguments):
    return [sys.executable, "-m", "acdir_server", *map(str, arguments)]


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_sums(path, count):
    return write_lines(path, [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(count)])


def predictions_of(folder):
    return list(map(json.loads, (Path(folder) / "predictions.jsonl").read_text().splitlines()))


def summary_of(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def results_of(folder):
    """All of a run that must not depend on how it was split, stopped or served."""
    figures = ("complete", "count", "accuracy", "accuracy_interval", "forward_passes_mean", "tokens_per_forward")
    summary = summary_of(folder)
    return {name: summary[name] for name in (*figures, "remask_count_mean", "problems_sha256")}, [
        (each["index"], each["text"], each["correct"], each["stats"]["forward_passes"], each["stats"]["seed"])
        for each in predictions_of(folder)
    ]


def question_of(body):
    return body["messages"][-1]["content"]


def add_up(body):
    return f"It is \\boxed{{{sum(map(int, re.findall('[0-9]+', question_of(body))))}}}."


def refusal(status, message, **headers):
    return status, {"error": {"message": message}}, headers


def reply(content, finish_reason, model="other", **usage):
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    return 200, {"model": model, "choices": [choice], "usage": usage}, {}


class Endpoint(ThreadingHTTPServer):
    """`answer` turns a request's body into a text, several, a `refusal` or `HANG_UP`. A token is a word."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.answer = add_up
        self.cards = [{"id": "other"}]
        self.aliases = {}  # Cards by names that the list lacks.
        self.key = None
        self.bodies = []
        self.files = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in self.server.files:
            content = self.server.files[self.path]
            commit = self.path.partition("/resolve/")[2].partition("/")[0]
            self._send(200, content, {"etag": hashlib.sha1(content).hexdigest(), "x-repo-commit": commit})
        elif self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            self._send(*refusal(401, "Wrong key."))
        elif self.path == "/v1/models":
            self._send(200, {"data": self.server.cards}, {})
        elif card := self.server.aliases.get(self.path.removeprefix("/v1/models/")):
            self._send(200, card, {})
        else:
            self._send(*refusal(404, "No such path."))

    do_HEAD = do_GET

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        answer = self.server.answer(body)
        if isinstance(answer, str | list):
            texts = [answer] if isinstance(answer, str) else answer
            choices = [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"} for text in texts]
            usage = {"prompt_tokens": len(question_of(body).split()), "completion_tokens": len(" ".join(texts).split())}
            self._send(200, {"model": body["model"], "choices": choices, "usage": usage}, {})
        elif answer is not HANG_UP:
            self._send(*answer)

    def _send(self, status, content, headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "content-length": len(content)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

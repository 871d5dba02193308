"""A real `acdir serve` in a child process, on a free port, for any test that wants one."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from acdir_server.networks.families.llada import LLaDAConfig
from prometheus_client.parser import text_string_to_metric_families

from acdir_server.config.engine_config import DEMO_ACTOR

ROOT = Path(__file__).resolve().parents[2]
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
JUDGE = "/v1/judge"
LOGLIKELIHOOD = "/v1/loglikelihood"
RESPONSES = "/v1/responses"
UPDATE = "/update_weights_from_disk"
QUESTION = "Tom has 12 apples. He buys 30 more apples. How many apples does Tom have now?"


def environment(**more):
    """The tests' environment, without the variables that would change a server."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("ACDIR_", "LLADA_"))}
    return {**inherited, **{name: str(value) for name, value in more.items()}}


def tiny_flags(folder, answer_layers=0, critic_config=None, **changes):
    """Flags for a random actor and critic with the demo's tokenizer and defaults, whose passes cost next to nothing."""
    from acdir_server.networks.critic.config import CriticConfig, actor_fit
    from acdir_server.networks.critic.store import random_critic, save_critic

    actor, critic = Path(folder) / "actor", Path(folder) / "critic"
    shutil.copytree(DEMO_ACTOR, actor, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"d_model": 32, "n_heads": 1, "n_kv_heads": 1, "n_layers": 3, "mlp_hidden_size": 32, **changes}
    (actor / "config.json").write_text(json.dumps(json.loads((actor / "config.json").read_text()) | sizes))
    fit = actor_fit(LLaDAConfig.read(actor).card)
    config = CriticConfig(fit, width=16, layers=1, answer_layers=answer_layers, **critic_config or {})
    save_critic(random_critic(config), critic)
    return ["--random_weights", "--ckpt_path", actor, "--critic_ckpt_path", critic]


def wait_for(condition, timeout_s=60, what="the condition"):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about within {timeout_s} s"
        time.sleep(0.01)
    return value


def chat_body(content=QUESTION, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {"model": "any", "messages": messages, **fields}


def error_of(response, status=400):
    """The error of a response, which must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["message"] and error["type"]
    return error


def data_of(stream_text):
    """The `data` fields of server-sent events: JSON objects, and the string [DONE]."""
    fields = [line.removeprefix("data: ") for line in stream_text.splitlines() if line.startswith("data: ")]
    return [field if field == "[DONE]" else json.loads(field) for field in fields]


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"]).get("content", "")


def joined(chunks, index=0):
    return "".join(text_of(choice) for chunk in chunks for choice in chunk["choices"] if choice["index"] == index)


class Server:
    """Use it in a `with`. `module` runs in place of `acdir_server`, for a test that injects faults."""

    def __init__(self, folder, *flags, env=None, module="acdir_server", key=None, prefix=(), cwd=ROOT):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.stats_path = self.folder / "stats" / "rows.jsonl"
        self._log_path = self.folder / "server.log"
        command = [*prefix, sys.executable, "-m", module, "serve", "--port", "0", "--device", "cpu", *map(str, flags)]
        variables = environment(**{"ACDIR_SERVER_STATS_JSONL": self.stats_path, **(env or {})})
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(command, cwd=cwd, env=variables, stdout=log, stderr=log)
        try:
            ready = wait_for(self._ready, 180, "the ready line")
        except BaseException:
            self.process.kill()
            raise
        self.port = int(ready[1])
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def _ready(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"is ready at http://\S+:(\d+)/v1", self.log())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def log(self):
        return self._log_path.read_text()

    def rows(self, **wanted):
        whole_lines = self.stats_path.read_text().split("\n")[:-1]
        return [row for row in map(json.loads, whole_lines) if wanted.items() <= row.items()]

    def health(self):
        return self.http.get("/health").json()

    def metrics(self):
        """Samples by name, or by name and label values."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {(each.name, *each.labels.values()) if each.labels else each.name: each.value for each in samples}

    def wait_until(self, **load):
        return wait_for(lambda: load.items() <= (now := self.health()).items() and now, what=f"the load {load}")

    def wait_idle(self):
        return self.wait_until(running=0, waiting=0, cache_tokens_used=0)

    def post(self, path, body):
        """The body goes as ASCII, which can carry lone surrogates and NaN."""
        return self.http.post(path, content=json.dumps(body))

    def ask(self, path, body):
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, content=QUESTION, **fields):
        return self.ask(CHAT, chat_body(content, **fields))

    def choice(self, content=QUESTION, **fields):
        return self.chat(content, **fields)["choices"][0]

    def complete(self, prompt, **fields):
        return self.ask(COMPLETIONS, {"prompt": prompt, **fields})

    def stream(self, path, body):
        """The chunks of a stream that ends well."""
        response = self.post(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *chunks, last = data_of(response.text)
        assert last == "[DONE]", last
        return chunks

    @contextlib.contextmanager
    def pending(self, body, path=CHAT, missing_bytes=0):
        """A socket that has sent a request and reads nothing by itself. Leaving the `with` hangs up."""
        payload = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.0\r\nhost: localhost\r\ncontent-length: {len(payload) + missing_bytes}\r\n\r\n"
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            connection.settimeout(120)
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(head.encode() + payload)
            yield connection


def read_reply(connection):
    """The status and body that a `pending` socket gets."""
    with connection.makefile("rb") as file:
        head, _, body = file.read().decode().partition("\r\n\r\n")
    return int(head.split()[1]), body

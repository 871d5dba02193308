"""The flags that belong to the HTTP server alone."""

import os
import re
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from acdir_server.settings import Length

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_OWN_PREFIXES = (
    *("/v1", "/v1/chat", "/v1/models", "/docs", "/playground"),
    *("/health", "/ping", "/metrics", "/load", "/version"),
)


class ServerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field("127.0.0.1", description="The address to listen on. Beyond loopback, it needs `api_key`.")
    port: int = Field(23333, ge=0, le=65535, description="The port. 0 takes a free one, which the ready line names.")
    api_key: str | None = Field(
        default_factory=lambda: os.environ.get("ACDIR_API_KEY"),
        validate_default=True,
        repr=False,
        description="The bearer token that requests must bring. Default: `$ACDIR_API_KEY`, else none.",
    )
    allow_unauthenticated: bool = Field(
        False, description="Without a key, serve on any address, and under any host name unless `allowed_hosts` is set."
    )
    allowed_hosts: list[str] = Field(
        default_factory=list,
        description="Host names that requests may use, beside `localhost` and IP addresses. "
        "Default: any with a key, else none.",
    )
    allowed_origins: list[str] = Field(
        default_factory=list,
        description="Pages that may call the server (CORS), such as `http://localhost:3000`, or `*`. Default: none.",
    )
    enable_admin: bool = Field(
        False, description="Serve the routes that reload weights, load adapters and sleep. They read the server's disk."
    )
    root_path: str = Field("", description="The path under which a proxy serves this server, such as `/llm`.")
    stats_jsonl: str | None = Field(
        default_factory=lambda: os.environ.get("ACDIR_SERVER_STATS_JSONL"),
        description="The file that gets one JSON line per choice. Default: `$ACDIR_SERVER_STATS_JSONL`, else none.",
    )
    drain_timeout_s: float = Field(
        60, ge=0, description="After SIGTERM, the seconds that accepted requests get before they are cancelled."
    )
    stream_keepalive_s: float = Field(10, gt=0, description="Seconds of silence after which a stream gets a comment.")

    max_body_bytes: Length = Field(8 * 2**20, description="The largest request body.")
    # The context length does not bound these routes, and tokenising takes some 300 bytes of memory for each token.
    max_tokenize_bytes: Length = Field(2**20, description="The largest body for `/tokenize` and `/detokenize`.")
    max_json_depth: int = Field(64, ge=1, le=512, description="The deepest nesting in a request body.")
    max_messages: Length = Field(1024, description="Messages in a chat request.")
    max_n: Length = Field(128, description="Choices for each prompt, or candidates under `best_of`.")
    max_prompts: Length = Field(256, description="Prompts in a completion request.")
    max_items: Length = Field(1024, description="Items in a likelihood request, and answers in one to judge.")
    max_stop_strings: Length = Field(64, description="Stop strings in a request.")
    max_stop_chars: Length = Field(4096, description="Characters in one stop string.")
    max_logit_biases: Length = Field(1024, description="Entries in `logit_bias`.")
    max_reply_bytes: Length = Field(
        32 * 2**20, description="The estimated size of a reply's stats rows, log-probabilities, traces and echoes."
    )
    max_waiting_sequences: Length = Field(4096, description="Sequences that may wait to join the batch; then 429.")

    @field_validator("host")
    @classmethod
    def _refuse_empty_host(cls, given: str) -> str:
        if not given.strip():
            raise ValueError("it is empty. Give an address such as 127.0.0.1, or leave the flag out")
        return given.strip()

    @field_validator("api_key")
    @classmethod
    def _refuse_empty_key(cls, given: str | None) -> str | None:
        if given is not None and not given.strip():
            raise ValueError("the key is empty. Give one, or leave the flag out and unset $ACDIR_API_KEY")
        return given and given.strip()

    @model_validator(mode="after")
    def _refuse_key_with_open_access(self) -> Self:
        if self.api_key and self.allow_unauthenticated:
            raise ValueError("--allow_unauthenticated contradicts --api_key or $ACDIR_API_KEY. Leave one out")
        return self

    @field_validator("allowed_hosts")
    @classmethod
    def _list_hosts(cls, given: list[str]) -> list[str]:
        hosts = [each.strip() for entry in given for each in entry.split(",")]
        if not all(re.fullmatch(r"[\w.-]+(:\d+)?", each, re.ASCII) for each in hosts):
            raise ValueError("give each as a name such as llm.example.org, without a scheme, a path or a wildcard")
        return hosts

    @field_validator("allowed_origins")
    @classmethod
    def _spell_origins(cls, given: list[str]) -> list[str]:
        """Normalise origins as browsers send them: lower case, with no trailing slash or default port."""
        origins = [each.strip().lower().rstrip("/") for entry in given for each in entry.split(",") if each.strip()]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", each) for each in origins):
            raise ValueError("give each as scheme://host or scheme://host:port, without a path, or give *")
        return [each.removesuffix(_DEFAULT_PORTS.get(each.partition(":")[0], "")) for each in origins]

    @field_validator("root_path")
    @classmethod
    def _spell_root_path(cls, given: str) -> str:
        path = f"/{given.strip().strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w.~@-]+)*", path, re.ASCII):
            raise ValueError("give a path such as /llm, not a whole URL")
        if path in _OWN_PREFIXES:
            raise ValueError("the server's own routes begin with this. Choose another prefix")
        return path

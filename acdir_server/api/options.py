"""The flags that belong to the HTTP server alone."""

import os

from pydantic import BaseModel, ConfigDict, Field

from acdir_server.settings import Length


class ServerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(23333, ge=0, le=65535, description="The port. 0 takes a free one, which the ready line names.")
    api_key: str | None = Field(
        default_factory=lambda: os.environ.get("ACDIR_API_KEY"),
        repr=False,
        description="The bearer token that requests must bring. Default: `$ACDIR_API_KEY`, else none.",
    )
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
    max_n: Length = Field(128, description="Choices for each prompt.")
    max_prompts: Length = Field(256, description="Prompts in a completion request.")
    max_stop_strings: Length = Field(64, description="Stop strings in a request.")
    max_stop_chars: Length = Field(4096, description="Characters in one stop string.")
    max_logit_biases: Length = Field(1024, description="Entries in `logit_bias`.")
    max_reply_bytes: Length = Field(
        32 * 2**20, description="The estimated size of a reply's stats rows, log-probabilities, traces and echoes."
    )
    max_waiting_sequences: Length = Field(4096, description="Sequences that may wait for a slot; then 429.")

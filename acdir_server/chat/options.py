"""The flags of `acdir chat`, besides the engine's."""

from pydantic import BaseModel, ConfigDict, Field

from acdir_server.settings import Length


class ChatOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    url: str | None = Field(None, description="A server, such as http://127.0.0.1:23333. Default: load the model here.")
    api_key: str | None = Field(
        None, repr=False, description="With `--url`. Default: $ACDIR_API_KEY, for loopback and $ACDIR_URL."
    )
    model: str | None = Field(None, description="One of the server's `--lora_modules`. Needs `--url`.")
    critic: str | None = Field(None, description="One of the server's `--critics`. Needs `--url`.")
    system: str | None = Field(None, description="A system message.")
    max_tokens: Length | None = Field(None, description="The longest answer; it also sets the canvas.")
    history: bool | None = Field(
        None, description="Send the earlier turns too. Default: on, except for the demo, which knows single turns only."
    )
    pace_s: float | None = Field(
        None, ge=0, le=10, description="The least time that a pass stays on screen. Default: 0, or 0.06 for the demo."
    )

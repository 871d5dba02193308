"""What an evaluation is told: the task, how to ask, and which share of the work is this process's."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, Json, field_validator, model_validator

from acdir_server.errors import UsageError
from acdir_server.metrics import niah
from acdir_server.metrics.datafile import DecimalMark
from acdir_server.metrics.scorers import ScorerName
from acdir_server.options import EngineOptions
from acdir_server.settings import Count, DecodingSettings, Length, Share

TaskName = Literal["demo", "gsm8k", "math500", "math", "aime2025", "niah", "file"]
_TASK_SPELLINGS = {"aime25": "aime2025", "custom": "file"}
_GENERATOR_OPTIONS = {"demo": ("split", "operations"), "niah": ("lengths", "depths", "repeats")}
_FILE_OPTIONS = ("question_field", "answer_field", "decimal")
# Besides the decoding settings, these engine options can be put into a request.
_PORTABLE_OPTIONS = ("preset", "no_sample", "seed", "model_id")


class TaskOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    task: TaskName = Field(description="The task. `file` is your own questions and answers, from `--data`.")
    data: str | None = Field(None, description="A JSON Lines, JSON, CSV or Parquet file, in place of the task's own.")
    limit: Length | None = Field(None, description="Take the first N problems. Default: all; 200 for `demo`.")
    scorer: ScorerName | None = Field(None, description="How replies are judged. Default: the task's.")
    instruction: str | None = Field(
        None, description="Follows each question. Default: the public sets ask for steps and a boxed answer."
    )
    question_field: list[str] = Field([], description="The fields that make the question, if not the usual ones.")
    answer_field: str | None = Field(None, description="The field of the answer, if not a usual one.")
    decimal: DecimalMark | None = Field(None, description="The answers' decimal mark, if it is unclear.")
    split: Literal["test", "validation"] = Field("test", description="`demo`: tune on `validation`, report on `test`.")
    operations: list[Length] = Field(
        [], max_length=2, description="`demo`: the fewest and the most equations in a problem. Default: 2 5."
    )
    lengths: list[Length] = Field(
        [], description="`niah`: tokens of prompt and answer. Default: a quarter, half and all of the context."
    )
    depths: list[Annotated[int, Field(ge=0, le=100)]] = Field(
        [0, 25, 50, 75, 100], min_length=1, description="`niah`: where the needle lies, in percent."
    )
    repeats: Length = Field(4, description="`niah`: problems at each length and depth.")

    @model_validator(mode="before")
    @classmethod
    def _spell_task(cls, given: Any) -> Any:
        task, data = given.get("task"), given.get("data")
        if not isinstance(task, str):
            return {**given, "task": "file"} if task is None and data else given
        name = re.sub(r"[-_ ]", "", task.lower())
        name = _TASK_SPELLINGS.get(name, name)
        if name not in get_args(TaskName) and not data and (Path(task).suffix or os.path.isfile(task)):
            return {**given, "task": "file", "data": task}
        return {**given, "task": name}

    @field_validator("question_field", "operations", "lengths", "depths", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        values = value if isinstance(value, list) else [value]
        parts = [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]
        return [part for index, part in enumerate(parts) if part != "" and part not in parts[:index]]

    @model_validator(mode="after")
    def _check_use(self) -> "TaskOptions":
        if self.task == "file" and not self.data:
            raise ValueError("The task `file` needs --data, a file of questions and answers")
        for task, names in _GENERATOR_OPTIONS.items():
            for name in self.model_fields_set.intersection(names):
                if self.task != task or self.data:
                    raise ValueError(f"--{name} shapes the problems that `{task}` generates. Leave it out")
        for name in self.model_fields_set.intersection(_FILE_OPTIONS):
            if not self.data or self.task == "niah":
                raise ValueError(f"--{name} describes a --data file of questions and answers. Leave it out")
        return self


class ClientOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_tokens: Length | None = Field(None, description="The longest reply; it also sets the canvas.")
    top_p: Share | None = Field(None, description="Sample from the likeliest tokens with this much probability.")
    top_k: Count | None = Field(None, description="Sample from this many tokens.")
    stop: list[str] | None = Field(None, description="A reply ends before the first of these strings.")
    concurrency: Length | None = Field(None, description="Problems in flight. Default: 1024, or 64 with `--url`.")
    url: str | None = Field(None, description="An OpenAI endpoint to ask, such as http://127.0.0.1:23333/v1.")
    model: str | None = Field(None, description="With `--url`: the model to ask for. Default: the first it lists.")
    api_key: str | None = Field(None, repr=False, description="With `--url`. Default: $ACDIR_API_KEY.")
    extra_body: dict[str, Any] | Json[dict[str, Any]] | None = Field(
        None, description="With `--url`: a JSON object of more request fields. Null removes a field."
    )
    timeout: float = Field(3600, gt=0, description="With `--url`: seconds to wait for one reply.")
    retries: Count = Field(8, description="With `--url`: further tries of a request, with pauses that double.")

    @field_validator("url")
    @classmethod
    def _empty_is_none(cls, value: str | None) -> str | None:
        return value or None  # TOML has no null with which a matrix's setting could undo a default.


URL_OPTIONS = ("model", "api_key", "extra_body", "timeout", "retries")
LOCAL_OPTIONS = tuple(
    name for name in EngineOptions.model_fields if name not in (*DecodingSettings.model_fields, *_PORTABLE_OPTIONS)
)


@dataclass(frozen=True)
class Plan:
    """All the options of one evaluation."""

    task: TaskOptions
    client: ClientOptions
    engine: EngineOptions

    def __post_init__(self) -> None:
        if self.client.url is None and (names := sorted(self.client.model_fields_set.intersection(URL_OPTIONS))):
            raise UsageError(f"--{names[0]} needs --url. To run a checkpoint in this process, give --ckpt_path.")
        if self.client.url is not None and (names := sorted(self.engine.model_fields_set.intersection(LOCAL_OPTIONS))):
            raise UsageError(f"--{names[0]} cannot be sent to --url. Give it to the server when you start that.")
        if (
            self.client.url is None
            and self.client.max_tokens
            and not self.engine.with_preset().respect_request_max_tokens
        ):
            raise UsageError("--max_tokens would be ignored. Use --gen_length, or add --respect_request_max_tokens.")

    def request(self) -> dict[str, Any]:
        """The fields of every request, wherever it goes. A canvas that was asked for is never shortened to fit."""
        fields = self.client.model_dump(include={"max_tokens", "top_p", "top_k", "stop"}, exclude_none=True)
        if "gen_length" in self.engine.model_fields_set:
            fields["gen_length"] = self.engine.gen_length
        elif self.task.task == "niah" and "gen_length" not in self.engine.with_preset().model_fields_set:
            fields.setdefault("max_tokens", niah.RULER_ANSWER_TOKENS if self.task.data else niah.ANSWER_TOKENS)
        return fields

    @property
    def answer_tokens(self) -> int:
        request = self.request()
        return request.get("gen_length") or request.get("max_tokens") or self.engine.with_preset().gen_length


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    local_rank: int | None = None  # Under torchrun: which of this machine's GPUs is ours.

    @classmethod
    def choose(cls, flag: str | None, environment: Mapping[str, str] = os.environ) -> "Shard":
        """The flag's `I/N`, else torchrun's rank, else everything."""
        text, source, local_rank = flag or "0/1", "--shard", None
        if flag is None and environment.get("RANK") and environment.get("WORLD_SIZE"):
            text, source = f"{environment['RANK']}/{environment['WORLD_SIZE']}", "$RANK/$WORLD_SIZE"
            local_rank = int(rank) if (rank := environment.get("LOCAL_RANK", "")).isdecimal() else None
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or int(found[1]) >= int(found[2]):
            raise UsageError(f"{source} is {text!r}. Give I/N with I from 0 to N - 1: 0/2 and 1/2 make a whole.")
        return cls(int(found[1]), int(found[2]), local_rank)

    def holds(self, index: int) -> bool:
        return index % self.count == self.index

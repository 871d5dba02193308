"""An evaluation's options: the task, the requests, and this process's shard."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, Json, field_validator, model_validator

from acdir_server.errors import UsageError
from acdir_server.metrics import niah
from acdir_server.metrics.answer_meaning import ListAnswers
from acdir_server.metrics.choices import ChoiceAnswers
from acdir_server.metrics.datafile import DecimalMark
from acdir_server.metrics.public_sets import EVALPLUS_TASKS, PUBLIC_SETS, REASONING_TASKS
from acdir_server.options import EngineOptions
from acdir_server.settings import Count, DecodingSettings, Length, Share, canonical_name

TaskName = Literal[
    "demo",
    "gsm8k",
    "math500",
    "math",
    "aime2025",
    "mmlu",
    "mmlu_pro",
    "gpqa",
    "arc_challenge",
    "hellaswag",
    "humaneval",
    "humaneval_plus",
    "mbpp",
    "mbpp_plus",
    "niah",
    "file",
]
_TASK_SPELLINGS = {
    **{name.replace("_", ""): name for name in get_args(TaskName)},
    **{"aime25": "aime2025", "custom": "file", "arcc": "arc_challenge", "gpqadiamond": "gpqa"},
    **{"humaneval+": "humaneval_plus", "mbpp+": "mbpp_plus"},
}
_GENERATOR_OPTIONS = {"demo": ("split", "operations"), "niah": ("lengths", "depths", "repeats")}
_FILE_OPTIONS = (
    *("question_field", "answer_field", "decimal", "choices_field", "choice_answers"),
    *("ignore_fields", "list_answers", "encoding", "subject_field", "solution_field"),
)
# Besides the decoding settings, these engine options also apply with --url.
_PORTABLE_OPTIONS = ("preset", "no_sample", "seed", "model_id", "plugins")


class TaskOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    task: TaskName = Field(description="The task. `file` is your own questions and answers, from `--data`.")
    data: str | None = Field(None, description="A JSON Lines, JSON, CSV or Parquet file, in place of the task's own.")
    limit: Length | None = Field(None, description="Take the first N problems. Default: all; 200 for `demo`.")
    scorer: str | None = Field(
        None,
        description="How replies are judged: auto, math, number, exact, contains, contains_all, choice, likelihood, "
        "code, rouge, or the name of one of --plugins. Default: the task's.",
    )
    instruction: str | None = Field(
        None, description="Follows each question. Default: it asks for a boxed answer, a letter, code or a summary."
    )
    num_fewshot: Count | None = Field(
        None,
        validation_alias=AliasChoices("num_fewshot", "shots"),
        description="Solved examples before each problem. Default: 5 for both MMLUs, 3 for `mbpp`, else none.",
    )
    fewshot_data: str | None = Field(None, description="The examples' file. Default: the task's own, if it has one.")
    question_field: list[str] = Field([], description="The fields that make the question, if not the usual ones.")
    answer_field: str | None = Field(None, description="The field of the answer, if not a usual one.")
    subject_field: str | None = Field(None, description="The field that groups scores and examples, if not `subject`.")
    solution_field: str | None = Field(None, description="The field with which few-shot examples reply.")
    decimal: DecimalMark | None = Field(None, description="The answers' decimal mark, if it is unclear.")
    choices_field: str | None = Field(None, description="The field of the options, if not a usual one; or `none`.")
    choice_answers: ChoiceAnswers | None = Field(None, description="How answers name an option, if it is unclear.")
    ignore_fields: list[str] = Field([], description="Fields of the file that are no part of a problem.")
    list_answers: ListAnswers | None = Field(
        None, description="What a reply gives of an answer that is a list: any entry, all, all in order, or its text."
    )
    encoding: str | None = Field(None, description="The file's encoding, such as cp1252, if it is not Unicode.")
    likelihood_of: Literal["letter", "text"] | None = Field(
        None, description="What `--scorer likelihood` compares. Default: `text` for ARC and HellaSwag, else `letter`."
    )
    likelihood_samples: Length = Field(128, description="The most passes for the likelihood of one option.")
    allow_code_execution: bool = Field(False, description="Run the code that the model writes, on this machine.")
    allow_unconfined_code: bool = Field(False, description="Run it even if this system cannot confine it.")
    code_timeout_s: Length = Field(10, description="CPU seconds for one program and its tests. For EvalPlus, 60.")
    code_memory_gib: float = Field(2, ge=0.1, le=1e6, description="Memory for one program. For EvalPlus, 4.")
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

    @field_validator("scorer", mode="before")
    @classmethod
    def _spell_scorer(cls, value: Any) -> Any:
        return canonical_name(value)

    @field_validator("question_field", "ignore_fields", "operations", "lengths", "depths", mode="before")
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
            if not self.data or self.task in ("niah", "hellaswag"):
                raise ValueError(f"--{name} describes a --data file of questions and answers. Leave it out")
        if self.task in ("gpqa", *EVALPLUS_TASKS) and (self.num_fewshot or self.fewshot_data):
            raise ValueError(f"The published prompt of `{self.task}` has no examples. For some, use --task file")
        if self.fewshot_data and self.num_fewshot is None and not self.shots:
            raise ValueError("--fewshot_data needs --num_fewshot, the number of examples")
        if self.solution_field and not self.shots:
            raise ValueError("--solution_field needs --num_fewshot, the number of examples")
        if self.task == "niah" and self.num_fewshot:
            raise ValueError("Examples would change the lengths that `niah` measures. Leave --num_fewshot out")
        return self

    @property
    def shots(self) -> int:
        public = PUBLIC_SETS.get(self.task)
        return public.num_fewshot if public and self.num_fewshot is None else self.num_fewshot or 0

    @property
    def by_likelihood(self) -> bool:
        public = None if self.task in REASONING_TASKS else PUBLIC_SETS.get(self.task)
        return self.scorer == "likelihood" if self.scorer else bool(public and public.kind == "choice")


class ClientOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_tokens: Length | None = Field(None, description="The longest reply; it also sets the canvas.")
    top_p: Share | None = Field(None, description="Sample from the likeliest tokens with this much probability.")
    top_k: Count | None = Field(None, description="Sample from this many tokens.")
    stop: list[str] | None = Field(None, description="A reply ends before the first of these strings.")
    n: Length = Field(1, description="Samples for each problem, for pass@k and a majority vote.")
    best_of: Length | None = Field(None, description="Decode this many, and score the `n` that the critic likes best.")
    trace: bool = Field(False, description="Keep every pass's commits and remasks, for the HTML report.")
    concurrency: Length | None = Field(None, description="Problems in flight. Default: 1024, or 64 with `--url`.")
    url: str | None = Field(None, description="An OpenAI endpoint to ask, such as http://127.0.0.1:23333/v1.")
    model: str | None = Field(
        None, description="One of `--lora_modules`, or the model to ask `--url` for. Default: the first it lists."
    )
    critic: str | None = Field(None, description="One of `--critics`, here or on the server.")
    api_key: str | None = Field(
        None, repr=False, description="With `--url`. Default: $ACDIR_API_KEY, for loopback and $ACDIR_URL."
    )
    extra_body: dict[str, Any] | Json[dict[str, Any]] | None = Field(
        None, description="With `--url`: a JSON object of more request fields. Null removes a field."
    )
    timeout: float = Field(3600, gt=0, description="With `--url`: seconds to wait for one reply.")
    retries: Count = Field(8, description="With `--url`: further tries of a request, with pauses that double.")

    @field_validator("url", "model", "critic")
    @classmethod
    def _empty_is_none(cls, value: str | None) -> str | None:
        return value or None  # TOML has no null, so a matrix writes "" for the default.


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
    is_version_1: bool = False  # The run began in format version 1, and keeps that version's defaults.

    def __post_init__(self) -> None:
        remote = set(URL_OPTIONS) - ({"model"} if self.engine.lora_modules else set())
        if self.client.url is None and (names := sorted(self.client.model_fields_set & remote)):
            raise UsageError(f"--{names[0]} needs --url. To run a checkpoint in this process, give --ckpt_path.")
        if self.client.url is not None and (names := sorted(self.engine.model_fields_set.intersection(LOCAL_OPTIONS))):
            raise UsageError(f"--{names[0]} cannot be sent to --url. Give it to the server when you start that.")
        if (
            self.client.url is None
            and self.client.max_tokens
            and not self.engine.with_preset().respect_request_max_tokens
        ):
            raise UsageError("--max_tokens would be ignored. Use --gen_length, or add --respect_request_max_tokens.")

    @property
    def samples(self) -> int:
        n = (self.client.extra_body or {}).get("n", self.client.n) or 1
        if type(n) is not int or n < 1:
            raise UsageError(f"`n` in --extra_body is {n!r:.80}. Give a number of samples, or use --n.")
        return n

    def request(self) -> dict[str, Any]:
        """Return the fields of every request, local or remote. An explicit canvas is never shortened to fit."""
        names = {"max_tokens", "top_p", "top_k", "stop", "best_of", "critic"}
        fields = self.client.model_dump(include=names, exclude_none=True)
        if self.samples > 1:
            fields["n"] = self.samples
        if "gen_length" in self.engine.model_fields_set:
            fields["gen_length"] = self.engine.gen_length
        elif self.task.task == "niah" and "gen_length" not in self.engine.with_preset().model_fields_set:
            fields.setdefault("max_tokens", niah.RULER_ANSWER_TOKENS if self.task.data else niah.ANSWER_TOKENS)
        return fields

    def likelihood_request(self) -> dict[str, Any]:
        """Return the fields of every request of a task that is scored by likelihood."""
        bos = {} if self.engine.add_special_tokens else {"add_special_tokens": False}
        return {"samples": self.task.likelihood_samples, "cfg_scale": self.engine.cfg_scale, **bos}

    @property
    def answer_tokens(self) -> int:
        request = self.request()
        return request.get("gen_length") or request.get("max_tokens") or self.engine.with_preset().gen_length


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    local_rank: int | None = None  # Under torchrun: the index of this process's GPU.

    @classmethod
    def choose(cls, flag: str | None, environment: Mapping[str, str] = os.environ) -> "Shard":
        """Return the shard from the flag's `I/N`, else from torchrun's rank, else the whole run."""
        text, source, local_rank = flag or "0/1", "--shard", None
        # A job scheduler sets RANK and WORLD_SIZE too, also where only one process runs this command.
        if flag is None and all(map(environment.get, ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"))):
            text, source = f"{environment['RANK']}/{environment['WORLD_SIZE']}", "$RANK/$WORLD_SIZE"
            local_rank = int(rank) if (rank := environment.get("LOCAL_RANK", "")).isdecimal() else None
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or int(found[1]) >= int(found[2]):
            raise UsageError(f"{source} is {text!r}. Give I/N with I from 0 to N - 1: 0/2 and 1/2 make a whole.")
        return cls(int(found[1]), int(found[2]), local_rank)

    def holds(self, index: int) -> bool:
        return index % self.count == self.index

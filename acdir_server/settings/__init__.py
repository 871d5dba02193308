"""Decoding settings, defined once. Flags, request fields, the stats row and the reference page derive from them.

A field's default is the built-in one. `model_fields_set` holds the fields that a source set, which is how a request
overrides the flags, a preset and the checkpoint's defaults. Null counts as unset.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from acdir_server.settings.algorithms import REFUSED_UNDER
from acdir_server.settings.constraints import Choices, ResponseFormat, Schema, StructuredOutputs
from acdir_server.settings.tools import ToolChoice, Tools

FastMode = Literal["full_window", "block_cache", "dual_cache", "truncate_future"]
CACHED_MODES = ("block_cache", "dual_cache")
STEPLESS_POLICIES = ("threshold", "critic", "entropy_bounded")  # These policies choose how many tokens a step commits.
MAX_WINDOW = 3  # The widest window that a critic is trained on, and that a window head can choose.
MAX_REMASKS_PER_STEP = 2  # The default, and the largest count that a count head can output.
MAX_NAME_LENGTH = 64
USUAL_GEN_LENGTH = 512
USUAL_BLOCK_LENGTH = 32

_LARGEST_COUNT = 2**31 - 1
_OBJECT_CHARS = 4096  # Every stats row repeats `plugin_options` and `chat_template_kwargs`.
_BAD_WORDS_BYTES = 16384
_FAST_MODE_SPELLINGS = {
    "full": "full_window",
    "exact": "full_window",
    "prefix_cache": "block_cache",
    "lmdeploy_cache": "block_cache",
}
_ADD_SPECIAL_TOKENS = "Give text without a chat template Dream's `<|beginoftext|>`, or a masked LM's [CLS] and [SEP]."
_MODEL = "The name of an adapter. Default: the base model. A server without slots for adapters takes any name."
_CACHE_SALT = "Only requests with the same salt share cached prompts. It is never stored."
_FORM_SPELLINGS = ("guided_json", "guided_regex", "guided_choice", "response_format")
_ACTOR_ONLY_SPELLINGS = ("", "none", "baseline", "noop", "no_op")

Count = Annotated[int, Field(ge=0, le=_LARGEST_COUNT)]
Length = Annotated[int, Field(ge=1, le=_LARGEST_COUNT)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
CacheSalt = Annotated[str, Field(max_length=1024)] | None


def canonical_name(value: Any) -> Any:
    """Normalise the name of a mode, method or plug-in: lower case, with underscores for dashes."""
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def explain(error: ValidationError) -> str:
    """Format a validation error on one line, naming each bad field and its problem."""
    problems = [
        (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")) for problem in error.errors()
    ]
    return "; ".join(f"{field}: {message}" if field else message for field, message in problems)


def _as_structured_outputs(field: str, value: Any) -> StructuredOutputs | None:
    """Convert the value of one of `_FORM_SPELLINGS`."""
    if value is None:
        return None
    form = (
        value.as_structured_outputs() if isinstance(value, ResponseFormat) else {field.removeprefix("guided_"): value}
    )
    return StructuredOutputs.model_validate(form) if form else None


class DecodingSettings(BaseModel):
    """The settings that both flags and requests can set."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    algorithm: str = Field(
        "diffusion",
        max_length=MAX_NAME_LENGTH,
        description="`diffusion`, `autoregressive`, `self_speculation`, DiffusionGemma's `renoise` or a plug-in. "
        "Default: the model's fastest lossless one.",
    )
    gen_length: Length = Field(
        USUAL_GEN_LENGTH,
        description="Masks on the canvas, for requests without `max_tokens`. "
        "Default: 512; a block-causal model writes up to the end of its context.",
    )
    block_length: Count = Field(
        USUAL_BLOCK_LENGTH, description="Tokens in a block; the last may be shorter. 0 is one block over the canvas."
    )
    steps: Count = Field(0, description="Steps over the whole canvas. 0 is unset.")
    block_steps: Count = Field(0, description="Steps in a block; wins over `steps`. 0 is unset.")
    tokens_per_step: Count = Field(
        0, description="Tokens that a step commits, unless steps are given. 0 is unset, which gives one."
    )
    unmask_policy: str = Field(
        "confidence",
        max_length=MAX_NAME_LENGTH,
        description="What a step commits: `confidence`, `threshold`, `entropy`, `margin`, `sequential`, "
        "`entropy_bounded`, `random`, `critic` (the threshold, on the critic's score) or a plug-in.",
    )
    confidence_threshold: float = Field(
        0.85,
        ge=0,
        le=1e9,
        validation_alias=AliasChoices("confidence_threshold", "sdar_confidence_threshold"),
        description="The confidence at which the `threshold` and `critic` policies commit a token. "
        "DiffusionGemma: the mean entropy below which a canvas may end.",
    )
    entropy_bound: float = Field(
        0.35,
        ge=0,
        le=1e9,
        description="The sum of entropies, in nats, that an `entropy_bounded` step stays below. "
        "DiffusionGemma leaves the last token out of the sum.",
    )
    max_denoising_steps: int = Field(48, ge=1, le=4096, description="DiffusionGemma: the most steps in a canvas.")
    t_max: float = Field(0.8, gt=0, le=100, description="DiffusionGemma: the temperature of a canvas's first step.")
    t_min: float = Field(0.4, ge=0, le=100, description="DiffusionGemma: the temperature that the steps fall towards.")
    stability_threshold: Count = Field(1, description="DiffusionGemma: earlier steps that must agree to end a canvas.")
    edit_threshold: Share | None = Field(
        None,
        description="LLaDA2.1: replace a token of the open block by one more confident than this. 1 is off. "
        "Default: 0.5 where the model's name says 2.1, else off.",
    )
    max_edit_passes: int = Field(16, ge=0, le=256, description="Passes that may still edit a block once it is full.")
    llada_fast_mode: FastMode = Field(
        "full_window",
        validation_alias=AliasChoices("llada_fast_mode", "fast_mode"),
        description="What a pass computes. Only `full_window` is exactly the official sampler.",
    )
    cache_refresh_blocks: Count = Field(
        1,
        description="With a cache, only every Kth block begins with a whole pass, and the others refresh just the "
        "blocks beside them. 0 is the first block only. Any value but 1 changes answers.",
    )
    speculate: int = Field(
        0,
        ge=0,
        le=16,
        description="With a cache, a pass also computes up to this many drafts of later steps. Lossless.",
    )
    temperature: float = Field(0.0, ge=0, le=100, description="Sampling temperature. 0 is greedy.")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        "raw_logprobs", description="`raw_logprobs`, or `processed_logprobs`: after temperature and filters."
    )
    cfg_scale: float = Field(0.0, ge=0, le=100, description="Classifier-free guidance. Above 0 it doubles the work.")
    logits_eos_inf: bool = Field(False, description="Never choose the eos token. The end-of-turn token stays.")
    confidence_eos_eot_inf: bool = Field(False, description="Commit eos and end-of-turn tokens last in their block.")

    remask_method: str = Field(
        "actor_only",
        max_length=MAX_NAME_LENGTH,
        description="`count_set` (the critic; the default where there is one), `actor_only`, `low_confidence`, "
        "`random` or a plug-in.",
    )
    max_tries: int = Field(
        1, ge=1, le=64, description="Decode an answer that the critic doubts again, up to this often in all."
    )
    retry: Literal["backtrack", "restart"] = Field(
        "restart", description="`backtrack` to the commit that the critic blames, or `restart`."
    )
    max_remasks_per_step: Length = Field(MAX_REMASKS_PER_STEP, description="Tokens that one check may remask.")
    reforward_after_remask: bool = Field(
        True, description="Refill remasked tokens within the step, from an extra pass. Off: from the next pass."
    )
    deterministic_joint_argmax: bool = Field(
        True, description="Take the likeliest pair of count and tokens. Off: the count first, then the tokens."
    )
    count_logit_bias: tuple[Annotated[float, Field(ge=-1e9, le=1e9)], ...] = Field(
        (), description="Added to the logits of remasking 0, 1 and 2 tokens, as in `0,0.6,0.9`."
    )
    force_remask_window: int = Field(
        1,
        ge=-_LARGEST_COUNT,
        le=_LARGEST_COUNT,
        description="Blocks that a check covers; under `count_set`, up to 3. At 0 or less the critic chooses.",
    )
    max_remasks_per_position: int = Field(2, ge=1, le=64, description="How often one try may remask a position.")
    max_total_remask_per_sample: Count = Field(0, description="Remasks allowed in one answer. 0 is no limit.")
    remask_candidate_disagree_only: bool = Field(
        False, description="Remask only tokens that differ from the actor's present first choice."
    )
    remask_candidate_max_confidence: Share = Field(
        0.0, description="Above 0, remask only tokens whose present probability is below this."
    )
    remask_threshold: Share = Field(
        0.5, description="`low_confidence` remasks tokens whose present probability is below this."
    )
    remask_rate: Share = Field(0.1, description="The share of checks at which `random` remasks a token.")
    plugin_options: dict[str, JsonValue] = Field(
        default_factory=dict, description="A JSON object for the plug-ins in use."
    )

    use_chat_template: bool = Field(True, description="Render messages with the chat template.")
    chat_template_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict, description="A JSON object of variables for the chat template, such as `enable_thinking`."
    )
    add_special_tokens: bool = Field(True, description=_ADD_SPECIAL_TOKENS)
    flatten_messages: bool = Field(False, description="Join all message texts with newlines into one user turn.")
    prompt_style: Literal["default", "math"] = Field("default", description="`math` asks for steps and a boxed answer.")
    summary_truncate_repetition: bool = Field(
        False, description="Cut the answer at its first loop, and make it one line."
    )
    summary_truncate_max_sentences: Length = Field(6, description="Sentences kept by repetition truncation.")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, Mapping) else data

    @field_validator("llada_fast_mode", mode="before")
    @classmethod
    def _spell_fast_mode(cls, value: Any) -> Any:
        value = canonical_name(value)
        return _FAST_MODE_SPELLINGS.get(value, value) if isinstance(value, str) else value

    @field_validator("remask_method", mode="before")
    @classmethod
    def _spell_remask_method(cls, value: Any) -> Any:
        value = canonical_name(value)
        return "actor_only" if value in _ACTOR_ONLY_SPELLINGS else value

    @field_validator("unmask_policy", "algorithm", "retry", mode="before")
    @classmethod
    def _spell_policy(cls, value: Any) -> Any:
        return canonical_name(value)

    @field_validator("plugin_options", "chat_template_kwargs", mode="before")
    @classmethod
    def _parse_object(cls, value: Any) -> Any:
        try:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            parsed = json.loads(text) if len(text) <= _OBJECT_CHARS else None
            json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()  # Must be writable in a stats row.
        except (ValueError, TypeError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise ValueError(f'give a JSON object of at most {_OBJECT_CHARS} characters, as in {{"name": 3}}')
        return parsed

    @field_validator("count_logit_bias", mode="before")
    @classmethod
    def _split_bias(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [] if canonical_name(value) in ("", "none") else [part.strip() for part in value.split(",", 3)]
        if isinstance(value, list | tuple) and len(value) not in (0, MAX_REMASKS_PER_STEP + 1):
            raise ValueError("give three numbers, for remasking 0, 1 and 2 tokens, as in 0,0.6,0.9")
        return value

    @property
    def in_order(self) -> bool:
        """Whether the reply is written from left to right."""
        return self.algorithm in REFUSED_UNDER

    def named(self, among: type[BaseModel] | None = None) -> dict[str, Any]:
        """Return the fields that were set explicitly. With `among`, only those that this other model has too."""
        return {name: getattr(self, name) for name in self.model_fields_set if not among or name in among.model_fields}


class RequestSettings(DecodingSettings):
    """The decoding settings, plus the settings that only a request can set."""

    model: str | None = Field(None, exclude=True, description=_MODEL)
    critic: str | None = Field(None, exclude=True, description="One of `--critics`, with the defaults that it stores.")
    max_tokens: int | None = Field(None, description="The longest reply; it also sets the canvas. Below 0 is unset.")
    n: Count = Field(1, description="Choices for each prompt. 0 means 1.")
    best_of: Count = Field(0, description="Decode this many candidates, and return the `n` that are judged best.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64 + 2**31, description="Choice i uses seed + i.")
    top_p: Share = Field(1.0, description="Sample from the likeliest tokens that together have this probability.")
    top_k: int = Field(0, ge=-1, le=_LARGEST_COUNT, description="Sample from this many tokens. 0 or -1 is all.")
    min_p: Share = Field(0.0, description="Sample only tokens that have this share of the likeliest one's probability.")
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, description="Added to the logits, by token id."
    )
    repetition_penalty: float = Field(
        1.0, gt=0, description="Divides a positive logit, and multiplies a negative one, for tokens in prompt or reply."
    )
    frequency_penalty: Penalty = Field(0.0, description="Taken from a token's logit each time the reply has it.")
    presence_penalty: Penalty = Field(0.0, description="Taken from a token's logit if the reply has it.")
    bad_words: tuple[Annotated[str, Field(min_length=1, max_length=128)], ...] = Field(
        (), max_length=1024, fail_fast=True, description="Words or phrases that the reply never holds. Case counts."
    )
    allowed_token_ids: Annotated[tuple[Count, ...], Field(min_length=1, fail_fast=True)] | None = Field(
        None, description="Write only these tokens. List an end token, or the reply runs to its limit."
    )
    stop: tuple[str, ...] = Field((), description="The reply ends before the first of these strings or special tokens.")
    stop_token_ids: tuple[Count, ...] = Field(
        (), max_length=256, fail_fast=True, description="It also ends before any of these ids."
    )
    min_tokens: Count = Field(0, description="No end token or stop cuts the reply shorter than this.")
    # The stats row has the next two only where they are set.
    thinking_token_budget: Length | None = Field(
        None,
        exclude=True,
        validation_alias=AliasChoices("thinking_token_budget", "max_thinking_tokens"),
        description="Nemotron and autoregressive models: write `</think>` after this many tokens of an open thought.",
    )
    causal_context: bool = Field(
        True, exclude=True, description="Nemotron's `diffusion`. Off: the prompt and earlier blocks attend both ways."
    )
    structured_outputs: StructuredOutputs | None = Field(
        None, description="Hold the reply to a `json` schema, any `json_object`, a `regex` or a `choice` of strings."
    )
    response_format: ResponseFormat | None = Field(
        None, exclude=True, description="OpenAI's spelling of that: the type `json_schema`, `json_object` or `text`."
    )
    guided_json: Schema | None = Field(None, exclude=True, description="An older spelling of its `json`.")
    guided_regex: str | None = Field(None, exclude=True, description="An older spelling of its `regex`.")
    guided_choice: Choices | None = Field(None, exclude=True, description="An older spelling of its `choice`.")
    tools: Tools = Field(
        default_factory=list, exclude=True, description="In a chat: functions that the model may call."
    )
    tool_choice: ToolChoice = Field("auto", exclude=True, description="`none`, `auto`, `required` or a named function.")
    parallel_tool_calls: bool | None = Field(
        None,
        exclude=True,
        description="Allow several calls. Default: on, but for forced calls under the generic prompt.",
    )
    cache_salt: CacheSalt = Field(None, exclude=True, description=_CACHE_SALT)
    ignore_eos: bool = Field(False, description="Fill the whole canvas, and do not cut the reply at an end token.")
    top_logprobs: int | None = Field(
        None, ge=0, le=20, description="Return log-probabilities, with this many alternatives for each token."
    )
    return_token_ids: bool = Field(
        False,
        exclude=True,
        description="Return `prompt_token_ids`, `token_ids` and `commit_steps`.",
    )
    trace: bool = Field(False, description="Return the commits and remasks of every pass.")
    trace_scores: bool = Field(False, description="A `trace` that also has the critic's score for every visible token.")

    @property
    def candidates(self) -> int:
        """The number of answers decoded for each prompt."""
        return max(self.n, self.best_of)

    @property
    def needs_judge(self) -> bool:
        return self.max_tries > 1 or self.best_of > self.n

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def wants_processed_logprobs(self) -> bool:
        return self.top_logprobs is not None and self.logprobs_mode == "processed_logprobs"

    @field_validator("bad_words")
    @classmethod
    def _check_bad_words(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        if sum(len(word.encode()) for word in words) > _BAD_WORDS_BYTES:
            raise ValueError(f"the words may have {_BAD_WORDS_BYTES} bytes in all. Send fewer")
        if any("\N{REPLACEMENT CHARACTER}" in word for word in words):
            raise ValueError("a word holds U+FFFD, the mark of broken text. Check its encoding")
        return words

    @field_validator(*_FORM_SPELLINGS)
    @classmethod
    def _check_form(cls, value: Any, info: ValidationInfo) -> Any:
        """Check each spelling by itself, so that an error names the field that was sent."""
        try:
            _as_structured_outputs(str(info.field_name), value)
        except ValidationError as error:
            raise ValueError(explain(error)) from error
        return value

    @model_validator(mode="after")
    def _settle_form(self) -> Self:
        spelt = (_as_structured_outputs(name, getattr(self, name)) for name in _FORM_SPELLINGS)
        given = [each for each in (*spelt, self.structured_outputs) if each]
        if any(each != given[0] for each in given):
            raise ValueError("It asks for two forms of reply. Keep one")
        if given:
            vars(self)["structured_outputs"] = given[0]  # The model is frozen.
            self.model_fields_set.add("structured_outputs")
        return self

    @model_validator(mode="after")
    def _scores_imply_trace(self) -> Self:
        if self.trace_scores:
            vars(self)["trace"] = True  # The model is frozen.
            self.model_fields_set.add("trace")
        return self

    @field_validator("max_tokens")
    @classmethod
    def _unset_max_tokens(cls, value: int | None) -> int | None:
        return min(value, _LARGEST_COUNT) if value is not None and value >= 0 else None

    @field_validator("n")
    @classmethod
    def _at_least_one(cls, value: int) -> int:
        return max(value, 1)

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str) else value
        return [stop for stop in value if stop not in ("", None)] if isinstance(value, list | tuple) else value


class ScoringSettings(BaseModel):
    """The settings of a log-likelihood request. No flag changes them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = Field(None, description=_MODEL)
    samples: int = Field(128, ge=1, le=4096, description="Masks for each item. One that has no more is scored exactly.")
    cfg_scale: float = Field(0.0, ge=0, le=100, description="Classifier-free guidance. Above 0 it doubles the work.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="It decides which masks are drawn.")
    is_greedy: bool = Field(False, description="Also tell whether greedy decoding writes the continuation.")
    add_special_tokens: bool = Field(True, description=_ADD_SPECIAL_TOKENS)
    cache_salt: CacheSalt = Field(None, description=_CACHE_SALT)

"""Write reference/settings.md from the models of the flags and request fields: python docs/generate_settings.py"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel

from acdir_server.api.chat import ChatRequest
from acdir_server.api.completions import CompletionRequest
from acdir_server.api.judge import JudgeRequest
from acdir_server.api.likelihood import LoglikelihoodRequest
from acdir_server.api.options import ServerOptions
from acdir_server.api.responses import ResponsesRequest
from acdir_server.api.responses.request import UNSUPPORTED
from acdir_server.api.schemas import GenerationRequest
from acdir_server.cluster.options import ClusterOptions
from acdir_server.engine.stats_row import settings_row
from acdir_server.options import PRESETS, EngineOptions
from acdir_server.settings import DecodingSettings, RequestSettings
from acdir_server.settings.in_force import JUDGING_SETTINGS
from acdir_server.settings.introspection import choices, field_names, shown_default

PAGE = Path(__file__).parent / "reference" / "settings.md"
SET_BY_FAMILIES = ("block_length", "block_steps", "unmask_policy", "confidence_threshold", "entropy_bound")
STANDARD = (
    *("messages", "prompt", "input", "instructions", "metadata", "echo", "stream", "stream_options"),
    *("max_completion_tokens", "max_output_tokens", "top_p", "top_k", "min_p", "logit_bias", "repetition_penalty"),
    *("frequency_penalty", "presence_penalty", "stop_token_ids", "min_tokens", "logprobs", "top_logprobs"),
    "return_tokens_as_token_ids",
)
IN_OTHER_PAGES = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("structured_outputs", "response_format", "guided_json", "guided_regex", "guided_choice"),
)
TEXT = """\
<!-- Written by `python docs/generate_settings.py`. Edit that script or the fields' descriptions. -->
# Settings

Flags take underscores or dashes, and every switch has a `--no-` form. The first source that names a setting decides:
the request, a flag, the preset, `$LLADA_LMDEPLOY_FAST_MODE`, the critic's stored settings, the checkpoint (the object
`acdir` in its `generation_config.json`), the family, these tables.

## Decoding

Each flag here is also a top-level request field. Defaults marked † are LLaDA's, and
[depend on the family](models.md#diffusion-families).

{decoding}

Other spellings: `full` and `exact` for `full_window`; `prefix_cache` and `lmdeploy_cache` for `block_cache`; `none`,
`baseline`, `noop`, `no_op` and the empty string for `actor_only`.

## Request fields

Null is valid for every optional field. These are as in OpenAI's API or vLLM, and a server's `/docs` describes them:
{standard}. [Tools](../guides/agents.md) and
[structured output](api.md#structured-output) have their own sections.

{request}

Some routes have more:

{routes}

Beside its own, a likelihood request takes only {scoring}. A request to judge takes only `messages` or
`prompt`, and {judging}.

### In the stats row

A row holds every decoding setting but {unrecorded}, and these request fields:
{recorded}.

## Model and device

{engine}

## Presets

| `--preset` | sets |
|---|---|
{presets}

## Server and limits

{server}

`acdir serve --help` describes the limits on requests: {limits}.

## Environment variables

Besides those above:

| variable | meaning |
|---|---|
| `ACDIR_SERVER_LOG_LEVEL` | `debug`, `info` (the default), `warning`, `error` or `critical`. |
| `ACDIR_SERVER_REQUEST_LOG` | A log line for each request. On when unset, empty, `1`, `true`, `yes`, `y` or `on`. |
| `ACDIR_SERVER_PROMPT_PREVIEW_CHARS` | Characters of the prompt in that line. Default: 0, so prompts are not logged. |
| `OMP_NUM_THREADS` | A fixed number of CPU threads. Unset, float32 uses the free cores, since sharing one is slow. |
"""


def table(heading: str, rows: Iterable[str]) -> str:
    return "\n".join([f"| {heading} | default | meaning |", "|---|---|---|", *rows])


def rows(model: type[BaseModel], prefix: str = "", skip: Collection[str] = ()) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if name not in skip:
            names = ", ".join(f"`{prefix}{each}`" for each in field_names(name, field))
            meaning = field.description or ""
            if not all(f"`{value}`" in meaning for value in choices(field)):
                meaning += f" One of {_listed(choices(field))}."
            default = "required" if field.is_required() else shown_default(field)
            if name in SET_BY_FAMILIES:
                default += "†"
            yield f"| {names} | {default} | {meaning.replace('|', '&#124;')} |"


def route_rows() -> Iterator[str]:
    shared = {*GenerationRequest.model_fields, *STANDARD}
    for route, model, skip in (
        ("chat", ChatRequest, shared),
        ("responses", ResponsesRequest, {*shared, *UNSUPPORTED}),
        ("completions", CompletionRequest, shared),
        ("likelihood", LoglikelihoodRequest, shared),
        ("judge", JudgeRequest, shared),
    ):
        yield from (f"| {route}: {row.removeprefix('| ')}" for row in rows(model, skip=skip))


def render() -> str:
    presets = {
        name: ", ".join(f"`{key}` {_shown(value)}" for key, value in sets.items()) for name, sets in PRESETS.items()
    }
    recorded, decoding = settings_row(RequestSettings()), DecodingSettings.model_fields
    limits = {name: field for name, field in ServerOptions.model_fields.items() if name.startswith("max_")}
    return TEXT.format(
        recorded=_listed(name for name in recorded if name not in decoding),
        unrecorded=_listed(name for name in decoding if name not in recorded),
        decoding=table("flag", rows(DecodingSettings, "--")),
        standard=_listed(STANDARD),
        request=table("field", rows(GenerationRequest, skip={*decoding, *STANDARD, *IN_OTHER_PAGES})),
        routes=table("field", route_rows()),
        scoring=_listed(name for name in LoglikelihoodRequest.model_fields if name in GenerationRequest.model_fields),
        judging=_listed(name for name in RequestSettings.model_fields if name in JUDGING_SETTINGS),
        engine=table("flag", rows(EngineOptions, "--", decoding)),
        presets="\n".join(f"| `{name}` | {sets} |" for name, sets in presets.items()),
        server=table("flag", [*rows(ServerOptions, "--", limits), *rows(ClusterOptions, "--")]),
        limits=", ".join(f"`--{name}` {shown_default(field)}" for name, field in limits.items()),
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _shown(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


if __name__ == "__main__":
    PAGE.write_text(render())

"""Write reference/settings.md from the models of the flags and request fields: python docs/generate_settings.py"""

from collections.abc import Collection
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
TEXT = """\
<!-- Written by `python docs/generate_settings.py`. Edit that script or the fields' descriptions. -->
# Settings

Flags take underscores or dashes, and every switch has a `--no-` form. The first source that names a setting decides:
the request, a flag, the preset, `$LLADA_LMDEPLOY_FAST_MODE`, the checkpoint (the object `acdir` in its
`generation_config.json`), the family, these tables.

## Decoding

Each flag here is also a top-level request field. Defaults marked † are LLaDA's, and
[depend on the family](models.md#diffusion-families).

{decoding}

Other spellings: `full` and `exact` for `full_window`; `prefix_cache` and `lmdeploy_cache` for `block_cache`; `none`,
`baseline`, `noop`, `no_op` and the empty string for `actor_only`.

## Request fields

Null is valid for every optional field.

{request}

Chat only:

{chat}

Responses only:

{responses}

Completions only:

{completion}

A likelihood request has only these:

{likelihood}

A request to judge has these:

{judge}

Of the other settings, it takes only {judging}.

### In the stats row

A row holds every decoding setting but {unrecorded}, and these request fields:
{recorded}.

## Model and device

{engine}

## Presets

A preset fills in the flags that were not given.

| `--preset` | sets |
|---|---|
{presets}

## Server and limits

{server}

## Scale-out

{cluster}

## Environment variables

| variable | meaning |
|---|---|
| `ACDIR_API_KEY` | The default of `--api_key`. Unlike the flag, it does not show in `ps`. |
| `ACDIR_SERVER_STATS_JSONL` | The default of `--stats_jsonl`. |
| `LLADA_LMDEPLOY_FAST_MODE` | The default of `--llada_fast_mode`. |
| `ACDIR_SERVER_LOG_LEVEL` | `debug`, `info` (the default), `warning`, `error` or `critical`. |
| `ACDIR_SERVER_REQUEST_LOG` | A log line for each request. On when unset, empty, `1`, `true`, `yes`, `y` or `on`. |
| `ACDIR_SERVER_PROMPT_PREVIEW_CHARS` | Characters of the prompt in that line. Default: 0, so prompts are not logged. |
| `OMP_NUM_THREADS` | A fixed number of CPU threads. Unset, float32 uses the free cores, since sharing one is slow. |
"""


def table(model: type[BaseModel], prefix: str, skip: Collection[str] = ()) -> str:
    lines = [f"| {'flag' if prefix else 'field'} | default | meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        if name not in skip:
            names = ", ".join(f"`{prefix}{each}`" for each in field_names(name, field))
            meaning = field.description or ""
            if not all(f"`{value}`" in meaning for value in choices(field)):
                meaning += f" One of {', '.join(f'`{value}`' for value in choices(field))}."
            default = "required" if field.is_required() else shown_default(field)
            if name in SET_BY_FAMILIES:
                default += "†"
            lines.append(f"| {names} | {default} | {meaning.replace('|', '&#124;')} |")
    return "\n".join(lines)


def render() -> str:
    presets = {
        name: ", ".join(f"`{key}` {_shown(value)}" for key, value in sets.items()) for name, sets in PRESETS.items()
    }
    recorded = settings_row(RequestSettings())
    return TEXT.format(
        recorded=", ".join(f"`{name}`" for name in recorded if name not in DecodingSettings.model_fields),
        unrecorded=", ".join(f"`{name}`" for name in DecodingSettings.model_fields if name not in recorded),
        decoding=table(DecodingSettings, "--"),
        request=table(GenerationRequest, "", DecodingSettings.model_fields),
        chat=table(ChatRequest, "", GenerationRequest.model_fields),
        responses=table(ResponsesRequest, "", {*GenerationRequest.model_fields, *UNSUPPORTED}),
        completion=table(CompletionRequest, "", GenerationRequest.model_fields),
        likelihood=table(LoglikelihoodRequest, ""),
        judging=", ".join(f"`{name}`" for name in RequestSettings.model_fields if name in JUDGING_SETTINGS),
        judge=table(JudgeRequest, "", RequestSettings.model_fields),
        engine=table(EngineOptions, "--", DecodingSettings.model_fields),
        presets="\n".join(f"| `{name}` | {sets} |" for name, sets in presets.items()),
        server=table(ServerOptions, "--"),
        cluster=table(ClusterOptions, "--"),
    )


def _shown(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


if __name__ == "__main__":
    PAGE.write_text(render())

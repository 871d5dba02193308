"""The playground: static files, which need no API key, and routes that tell them what the server offers."""

import json
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from acdir_server.api.chat import ChatRequest
from acdir_server.api.context import Context
from acdir_server.api.wire import json_response
from acdir_server.config.engine_config import EngineConfig
from acdir_server.settings import STEPLESS_POLICIES, DecodingSettings, RequestSettings
from acdir_server.settings.algorithms import DIFFUSION_SETTINGS, REFUSED_BY_SAMPLERS, REFUSED_UNDER
from acdir_server.settings.in_force import IDLE_UNDER_RENOISE

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_UNCACHED_MODES = ("full_window", "truncate_future")
_POLICY_SETTINGS = {"unmask_policy", "confidence_threshold"}
_METHOD_SETTINGS = {*_POLICY_SETTINGS, "max_tries"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
# By URL path. The files are read once, so an upgrade on disk cannot change a running server's page.
FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": (file.read_bytes(), _TYPES[file.suffix])
    for file in (_FOLDER / "static").iterdir()
    if file.suffix in _TYPES
}
EXAMPLES: dict[str, list[dict[str, Any]]] = json.loads((_FOLDER / "examples.json").read_bytes())

router = APIRouter(include_in_schema=False)


async def _file(request: Request) -> Response:
    content, kind = FILES[request.scope["route"].path]
    return Response(content, headers=_HEADERS, media_type=kind)


for _path in FILES:
    router.add_api_route(_path, _file, methods=["GET", "HEAD"])


@router.get("/playground/about")
async def about(request: Request, model: str | None = None, critic: str | None = None) -> Response:
    """Describe the server as the requests with this `model` and `critic` find it."""
    planner = Context.of(request).planner.with_critic(critic)
    config, adapter = planner.config, planner.config.adapters.resolve(model)
    baseline = planner.merge(RequestSettings(remask_method="actor_only"))  # Without the critic's own method.
    methods = {"actor_only", *config.judges} if config.card.canvas_length else config.remask_methods
    checkpoint = config.state.checkpoint.name if config.state.checkpoint else config.options.ckpt_path
    checkpoint = None if config.is_demo and checkpoint == "demo" else checkpoint
    return json_response(
        {
            "model": adapter or config.model_id,
            "family": config.family_name,
            "checkpoint": checkpoint,
            "is_demo": config.is_demo,
            "remask_methods": sorted(methods),
            "unmask_policies": sorted(config.unmask_policies),
            "policies_without_steps": ["entropy_bounded"] if config.card.block_causal else STEPLESS_POLICIES,
            "fast_modes": config.card.fast_modes if config.card.supports_cache else _UNCACHED_MODES,
            "unavailable": unavailable_settings(config),
            "defaults": planner.defaults.model_dump(mode="json"),
            "baseline_defaults": baseline.model_dump(mode="json", include=_METHOD_SETTINGS),
            "actor_policy": actor_policy(config),
            "examples": offered_examples(config, bool(adapter or checkpoint)),
        }
    )


@router.post("/playground/plan")
async def plan(request: Request) -> Response:
    """Return the settings that a chat request would be decoded with, without decoding it."""
    _, jobs = await Context.of(request).parser.plan(request, ChatRequest, waiting=0)
    return json_response(jobs[0].settings.model_dump(mode="json", include=set(DecodingSettings.model_fields)))


def actor_policy(config: EngineConfig) -> dict[str, Any]:
    """Return the policy and threshold that the actor alone uses in place of the gate."""
    layers = (each for each in config.layers if each is not config.critic_settings)
    named = {name: value for each in layers if each.get("unmask_policy") != "critic" for name, value in each.items()}
    return DecodingSettings(**named).model_dump(include=_POLICY_SETTINGS)


def unavailable_settings(config: EngineConfig) -> dict[str, str]:
    """Return the page's fields that have no effect on this server, and why."""
    no_judge = not config.judges and "This server has no critic that judges whole answers."
    reasons = {
        "temperature": not config.options.respect_request_temperature
        and "This server ignores a request's temperature.",
        "max_tries": no_judge,
        "retry": no_judge,
        "edit_threshold": not config.card.edits and "Only LLaDA2.1 edits its tokens.",
    }
    if config.card.canvas_length:
        reasons |= dict.fromkeys((*IDLE_UNDER_RENOISE, "block_length"), "This model has a sampler of its own.")
    elif "diffusion" not in config.card.algorithms:
        reasons |= dict.fromkeys(DIFFUSION_SETTINGS, "This model is autoregressive.")
    elif config.defaults().get("algorithm") in REFUSED_UNDER:
        reasons |= dict.fromkeys(DIFFUSION_SETTINGS, "Start the server with --algorithm diffusion for this.")
    elif config.defaults().get("algorithm") in config.sampler_plugins:
        reasons |= dict.fromkeys(REFUSED_BY_SAMPLERS, "This server decodes with a sampler plug-in.")
    return {name: reason for name, reason in reasons.items() if reason}


def offered_examples(config: EngineConfig, has_other_actor: bool = False) -> list[dict[str, Any]]:
    """Return the examples. Those that predict the critic's outcome need the bundled weights and default settings."""
    if not config.is_demo:
        return EXAMPLES["any"]
    options = config.options
    other_weights = options.critic_ckpt_path is not None or options.adapter_path or options.random_weights
    as_bundled = not (has_other_actor or other_weights or any(config.layers[-2:]))  # The environment and the flags.
    return [example for example in EXAMPLES["demo"] if as_bundled or "outcome" not in example]

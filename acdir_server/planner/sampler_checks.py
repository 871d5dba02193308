"""Rejects the models, settings and requests that a sampler plug-in cannot serve."""

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.settings import RequestSettings
from acdir_server.settings.algorithms import REFUSED_BY_SAMPLERS

_REMEDY = "Leave it out, or set algorithm to diffusion."


def check_sampler_settings(config: EngineConfig, settings: RequestSettings) -> None:
    sampler = f"The sampler {settings.algorithm}"
    if config.card.block_causal:
        raise RequestError(
            f"{sampler} needs a bidirectional model, which {config.family_name} is not. "
            f"Use {' or '.join(config.card.algorithms)}.",
            "algorithm",
        )
    for name in (*REFUSED_BY_SAMPLERS, "critic"):
        neutral = (0, 1, settings.n) if name == "best_of" else (RequestSettings.model_fields[name].default,)
        if getattr(settings, name) not in neutral:
            raise RequestError(f"{sampler} does not take {name}. {_REMEDY}", name)


def check_sampler_job(job: Job) -> None:
    sampler = f"The sampler {job.settings.algorithm}"
    if job.grammar:
        raise RequestError(f"{sampler} cannot follow the grammar of a form or a tool call. {_REMEDY}", "algorithm")
    if job.canvas:
        raise RequestError(f"{sampler} does not take canvas. {_REMEDY}", "canvas")
    if job.hole:
        raise RequestError(f"{sampler} does not search for a hole's length. Give gen_length with a suffix.", "suffix")

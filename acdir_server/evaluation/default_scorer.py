"""The default scorer for MMLU, ARC and HellaSwag, which follows the models' authors.

An Instruct model writes the letter in its chat template. A base model's options are compared by likelihood.
"""

import dataclasses
import logging
import re
from collections.abc import Callable
from pathlib import PurePath

from acdir_server.evaluation.options import Plan

log = logging.getLogger(__name__)


def with_default_scorer(plan: Plan, is_chat_model: Callable[[], bool]) -> Plan:
    """Return the plan with the scorer that suits the model. `is_chat_model` is called only when needed."""
    task = plan.task
    is_asked_for = task.scorer or task.likelihood_of or "likelihood_samples" in task.model_fields_set
    if plan.is_version_1 or is_asked_for or not task.by_likelihood:
        return plan
    if not is_chat_model():
        log.info("%s: comparing likelihoods, as for a base model. For an Instruct one, add --scorer choice.", task.task)
        return plan
    log.info("%s: the model writes the letter. For a base model, add --scorer likelihood.", task.task)
    return dataclasses.replace(plan, task=task.model_copy(update={"scorer": "choice"}))


def is_named_base(name: str) -> bool:
    """Return whether a hub id, path or model id names a base model. Such models often carry a chat template too."""
    parts = PurePath(name).parts
    own = parts[-3] if parts[-2:-1] == ("snapshots",) and len(parts) > 2 else PurePath(name).name  # In the hub's cache.
    kinds = re.findall(r"(?<![a-z])(base|instruct|chat|sft)(?![a-z])", own.lower())
    return kinds[-1:] == ["base"]

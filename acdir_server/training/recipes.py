"""The options of the training commands. This module imports no torch, so that `--help` is quick."""

import copy
import math
import os
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from acdir_server.evaluation.options import ChoiceAnswers, ListAnswers, TaskName, TaskOptions
from acdir_server.metrics.datafile import DecimalMark
from acdir_server.settings import Count, Length, Share

NEVER_REMASK = -20  # A calibration offset low enough to turn remasking off.
_VALIDATION_SIZE, _MIN_VALIDATION = 1000, 50
# The fields that `scale` multiplies.
_SIZES = ("rollouts", "supervised_steps", "answer_rollouts", "answer_steps", "gate_steps")
# Each default is capped by the other field, if that was given.
_BOUNDS = (
    *(("answer_rollouts", "rollouts"), ("answer_steps", "supervised_steps")),
    *(("gate_steps", "supervised_steps"), ("gate_steps", "answer_steps")),
)


class DemoRecipe(BaseModel):
    """The defaults are those of the bundled demo."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    steps: int = Field(20000, ge=1, description="Optimiser steps.")
    max_seconds: float = Field(0, ge=0, description="Fit the whole schedule into this time. 0 is no limit.")
    batch_tokens: int = Field(32256, ge=64, description="Tokens in a batch.")
    learning_rate: float = Field(2.5e-3, gt=0, description="The peak learning rate.")
    layers: int = Field(6, ge=1, description="Transformer layers.")
    heads: int = Field(8, ge=1, description="Attention heads. The model's width is 32 for each.")
    vocab_size: int = Field(2048, ge=512, description="Tokens in the vocabulary.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights and the data.")
    workers: int = Field(
        default_factory=lambda: min(12, max(0, (os.cpu_count() or 1) - 2)),
        ge=0,
        description="Processes that write problems. Default: all cores but two, 12 at most.",
    )


def _as_in_eval(name: str) -> Any:
    return copy.deepcopy(TaskOptions.model_fields[name])


class TrainingData(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    data: str | None = Field(
        None,
        description="Questions, with or without answers: JSONL, JSON, CSV or Parquet. Default with the demo: `demo`.",
    )
    validation_data: str | None = Field(None, description="A second file. Default: a tenth of `data` is held out.")
    validation_size: int = Field(_VALIDATION_SIZE, ge=1, description="The most validation problems to use.")
    question_field: list[str] = Field(default_factory=list, description="Default: `question`, `prompt` or the like.")
    answer_field: str | None = Field(
        None, description="Default: `answer`, `target` or the like. `none` uses no answers."
    )
    decimal: DecimalMark | None = Field(None, description="A CSV file's decimal mark, where in doubt.")
    task: TaskName | None = Field(None, description="Treat `data` as `acdir eval` does this task.")
    instruction: str | None = _as_in_eval("instruction")
    num_fewshot: Count | None = _as_in_eval("num_fewshot")
    fewshot_data: str | None = _as_in_eval("fewshot_data")
    choices_field: str | None = _as_in_eval("choices_field")
    choice_answers: ChoiceAnswers | None = _as_in_eval("choice_answers")
    ignore_fields: list[str] = _as_in_eval("ignore_fields")
    list_answers: ListAnswers | None = _as_in_eval("list_answers")
    encoding: str | None = _as_in_eval("encoding")


class CriticData(TrainingData):
    scorer: str = Field("auto", description="As in `acdir eval`. Only full marks count as right.")
    allow_code_execution: bool = _as_in_eval("allow_code_execution")
    allow_unconfined_code: bool = _as_in_eval("allow_unconfined_code")
    code_timeout_s: int = _as_in_eval("code_timeout_s")
    code_memory_gib: float = _as_in_eval("code_memory_gib")

    def scaled(self, scale: float, usual: int = _VALIDATION_SIZE) -> "CriticData":
        """Return the options with `validation_size` reduced by a `scale` below 1, unless the size was given."""
        if "validation_size" in self.model_fields_set:
            return self
        return self.model_copy(update={"validation_size": max(round(usual * min(scale, 1)), _MIN_VALIDATION)})


class ActorData(TrainingData):
    data: str | None = Field(
        None, description="Questions, and for `diffusion` their answers: JSONL, JSON, CSV or Parquet, or `demo`."
    )
    validation_size: int = Field(
        default_factory=lambda: _VALIDATION_SIZE,
        ge=1,
        description="The most validation problems to use. Default: two batches.",
    )


class ActorRecipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    objective: Literal["diffusion", "drafter"] = Field(
        description="`diffusion`: learn the answers by filling masks; an autoregressive model becomes a diffusion one. "
        "`drafter`: an autoregressive model learns to draft its own replies."
    )
    max_minutes: float | None = Field(
        None, gt=0, description="Fit the whole schedule into this time, which starts once the model is loaded."
    )
    steps: int | None = Field(
        None,
        ge=1,
        description="The most optimiser steps. Default: 6000 for a drafter; else 60 epochs, but beyond one epoch at "
        "most 3000 steps.",
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        description="Examples in a step, in as many passes as memory needs. Default: 128, or 64 for a drafter; on a "
        "CPU a sixteenth of that.",
    )
    learning_rate: float | None = Field(
        None, gt=0, description="The peak learning rate. Default: 0.002, less for a drafter and for wide models."
    )
    lora_rank: int | None = Field(None, ge=1, le=1024, description="Default: 32, or 128 for a drafter.")
    gen_length: Length | None = Field(
        None,
        description="The longest reply to train on, in tokens. Default: the longest answer, in whole blocks; 128 for "
        "a drafter.",
    )
    block_length: int | None = Field(
        None, ge=2, le=4096, description="Tokens in a block. Default: the model's, else 32, or 16 for a drafter."
    )
    mask_id: Count | None = Field(
        None, description="The mask token of a model without one. Default: a special token that chats do not use."
    )


class CriticRecipe(BaseModel):
    """Batches are counted over all ranks together."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    pass_budget: float | None = Field(
        None,
        ge=1,
        description="The most mean passes that the stored settings may cost. "
        "Default: twice those at which the actor comes within a point of its best.",
    )
    scale: float = Field(
        1, gt=0, le=1000, description="Multiplies the default sizes, and so the time. Try 0.25 on a CPU."
    )
    rollouts: int = Field(4000, ge=1, description="Answers for the supervised stage to work on.")
    thresholds: list[Share] = Field(
        [0.7, 0.9], description="Rollouts take turns: at the threshold that suits the budget, and at each of these."
    )
    supervised_steps: int = Field(2000, ge=0, description="Steps of the supervised stage.")
    supervised_batch: int = Field(128, ge=1, description="Canvases in a supervised step.")
    supervised_learning_rate: float = Field(2e-3, gt=0, description="The supervised stage's peak learning rate.")
    labels: Literal["auto", "reference", "rejection"] = Field(
        "auto",
        description="What makes a token a mistake: that the reference has another, or that the actor rejects it when "
        "it is masked again. `auto` takes `reference` if other texts are nearly always scored wrong.",
    )
    example_reuse: int = Field(4, ge=1, description="Times that a supervised example is trained on.")
    late_share: Share = Field(
        0.3, description="The share of planted guesses that are judged passes later, not at once."
    )
    pass_cost: float = Field(
        0.2, ge=0, description="The price of passes when remasks are calibrated: at 0.2, 10% more must buy 2 points."
    )
    calibration_offsets: list[float] = Field(
        [NEVER_REMASK, -1.5, 0, 1.5],
        min_length=1,
        description="Calibration tries each as the count head's bias per remasked token.",
    )
    safe_confidence: Share = Field(
        0.97, description="Last commits that were all this confident get no closing pass. 1 nearly always spends it."
    )
    answer_rollouts: int = Field(
        5000, ge=1, description="Questions that are tried several times, in each of two rounds."
    )
    answer_steps: int = Field(1500, ge=0, description="Steps of the judge's training. 0 trains no judge and no gate.")
    gate_steps: int = Field(800, ge=0, description="Steps of the gate's training. 0 trains no gate.")
    answer_batch: int = Field(128, ge=1, description="Examples in a step of the judge or the gate.")
    accept_score: Share | None = Field(
        None, description="Under `max_tries`, an answer that scores below this is retried. Default: from validation."
    )
    sweep_thresholds: list[Share] = Field(
        [0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999], description="Validation runs the actor alone at these thresholds."
    )
    critic_width: int = Field(128, ge=1, description="The critic's width.")
    critic_layers: int = Field(2, ge=1, description="The critic's layers.")
    critic_heads: int = Field(4, ge=1, description="The critic's attention heads.")

    def scaled(self) -> "CriticRecipe":
        """Return the recipe with default sizes scaled. Explicit sizes cap the later stages' defaults."""
        given = self.model_fields_set
        sizes = {name: math.ceil(getattr(self, name) * self.scale) for name in _SIZES if name not in given}
        for name, bound in _BOUNDS:
            if name in sizes and bound in given and getattr(self, bound):
                sizes[name] = min(sizes[name], getattr(self, bound))
        return self.model_copy(update=sizes)

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.critic_width % self.critic_heads:
            raise ValueError("--critic_width must be a multiple of --critic_heads")
        return self

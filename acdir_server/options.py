"""Engine options: the model, the device, and the default settings of requests."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from acdir_server.settings import Count, DecodingSettings, Length
from acdir_server.settings.named_paths import as_entries

# The schedule of `original` has the same precedence as flags, as on the research server: `--steps` alone does not
# override its `block_steps`. No other preset sets a schedule, so a preset simply fills in the flags not given.
PRESETS: dict[str, dict[str, Any]] = {
    "original": {
        "flatten_messages": True,
        "respect_request_temperature": False,
        "respect_request_max_tokens": False,
        "no_sample": True,
        "remask_method": "count_set",
        "max_tries": 1,
        "steps": 256,
        "block_steps": 16,
        "gen_length": 512,
        "block_length": 32,
    },
    "fast": {"llada_fast_mode": "dual_cache", "unmask_policy": "threshold", "confidence_threshold": 0.9},
}
PATH_OPTIONS = ("ckpt_path", "critic_ckpt_path", "adapter_path", "drafter_path", "tokenizer_path", "chat_template")
NAMED_PATH_OPTIONS = ("lora_modules", "critics")
# The options that offer adapters and critics for a request to choose.
CHOICE_OPTIONS = (*NAMED_PATH_OPTIONS, "enable_lora", "max_loras", "max_lora_rank")
MAX_LORAS = 64  # A token's mode must be exact in bfloat16.
_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def _words(value: Any) -> list[str]:
    """Split a string, or a list of strings, at commas and spaces."""
    parts = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [word for part in parts for word in str(part).replace(",", " ").split()]


class EngineOptions(DecodingSettings):
    """The keyword arguments of `Engine`, and the model and decoding flags of every command."""

    ckpt_path: str | None = Field(None, description="The actor: a folder or hub id. Default: the bundled demo.")
    revision: str | None = Field(None, description="The branch, tag or commit of a `ckpt_path` on the hub.")
    critic_ckpt_path: str | None = Field(
        None, description="The critic: a folder, file or hub id. Empty is none. Default: the demo's, with the demo."
    )
    adapter_path: str | None = Field(
        None, description="A PEFT LoRA adapter: its folder, a trainer's output, or a hub id."
    )
    lora_modules: list[str] = Field(
        default_factory=list, description="`NAME=PATH` of unmerged LoRA adapters, which a request's `model` chooses."
    )
    enable_lora: bool = Field(False, description="Keep a slot for an adapter that is loaded while serving.")
    max_loras: int | None = Field(
        None, ge=1, le=MAX_LORAS, description="Slots for such adapters. Default: one for each of `lora_modules`."
    )
    max_lora_rank: int | None = Field(
        None, ge=1, le=1024, description="The rank that a slot holds. Default: 16, or the highest of `lora_modules`."
    )
    critics: list[str] = Field(
        default_factory=list,
        description="`NAME=PATH` of critics, which a request's `critic` chooses. The first is `critic_ckpt_path`, "
        "unless that is given.",
    )
    drafter_path: str | None = Field(
        None,
        description="A LoRA that acts only on the drafts of `self_speculation`, or `none`. "
        "Default: the checkpoint's `linear_spec_lora/`.",
    )
    tokenizer_path: str | None = Field(
        None, description="A folder or hub id. Default: the adapter's, else the checkpoint's."
    )
    chat_template: str | None = Field(None, description="A Jinja file that replaces the tokenizer's chat template.")
    reasoning_parser: Literal["none", "qwen3", "deepseek_r1", "gemma4"] | None = Field(
        None,
        description="Move a chat's thoughts out of `content`. Default: only if their markers are special tokens.",
    )
    plugins: list[str] = Field(
        default_factory=list, description="Python files or modules with rules, policies, samplers or scorers."
    )
    random_weights: bool = Field(False, description="For benchmarks: build actor and critic from their configs alone.")
    model_id: str | None = Field(
        None, description="The model name in replies. Default: `acdir:` and the critic's name, or else the actor's."
    )
    preset: Literal["original", "fast"] | None = Field(
        None, description="`original`: the research server's behaviour. `fast`: `dual_cache` with threshold 0.9."
    )

    actor_forward_backend: Literal["hf", "lmdeploy", "auto"] = Field(
        "hf",
        description="`hf`: our own modules, the tuned path. `lmdeploy`: LMDeploy's. "
        "`auto`: LMDeploy's where they run, else `hf` with a warning.",
    )
    actor_forward_dtype: Literal["bfloat16", "float16", "float32"] | None = Field(
        None, description="Default: `bfloat16` on a GPU, `float32` on a CPU."
    )
    device: str | None = Field(None, description="Such as `cpu`, `cuda` or `cuda:1`. Default: the best available.")
    devices: tuple[str, ...] = Field(
        default_factory=tuple, description="Such as `cuda:0,cuda:1,cpu`: split the layers over these, by their memory."
    )
    offload: list[Literal["weights", "cache"]] = Field(
        default_factory=list, description="`weights`, `cache` or both: keep them in host memory, and stream them."
    )
    quantization: Literal["none", "fp8", "int8", "int4"] = Field(
        "none", description="The layers' weight format. It changes answers."
    )
    kernels: Literal["auto", "triton", "torch"] = Field(
        "auto", description="`auto` is Triton under CUDA graphs, or oneDNN on an x86 CPU, else plain PyTorch."
    )
    max_batch_size: Length | None = Field(None, description="Sequences decoded at once. Default: from free memory.")
    max_batch_tokens: Length | None = Field(
        None,
        description="Tokens in one pass; a longer sequence runs alone. "
        "Default: 4096, less where memory is short, and up to 32768 with offloaded weights.",
    )
    max_memory_gib: float | None = Field(
        None,
        gt=0,
        description="Memory for weights, caches and passes together, on each GPU. Default: 90% of what is free.",
    )
    stall_timeout_s: float | None = Field(
        None, gt=0, le=1e6, description="A pass this long means that the engine has hung. Default: 300 on a GPU only."
    )
    max_model_len: Length | None = Field(
        None, description="The longest prompt plus canvas. Default: the checkpoint's; 2048 for Dream."
    )
    rope_scaling: float = Field(
        1.0,
        ge=1,
        le=1e6,
        description="Multiplies the RoPE base (NTK). If given, even as 1, `max_model_len` may pass the trained one.",
    )
    max_gen_length: Length | None = Field(
        None, description="Caps a canvas that comes from `max_tokens`. Default: the checkpoint's, else the context."
    )

    no_sample: bool = Field(
        False, description="Requests that set no temperature are greedy, whatever `temperature` is."
    )
    respect_request_temperature: bool = Field(True, description="Use a request's `temperature`.")
    respect_request_max_tokens: bool = Field(True, description="Use a request's `max_tokens`.")
    mask_id: Count | None = Field(None, description="The mask token, for a checkpoint that names none.")
    eos_id: int = Field(-1, ge=-1, description="The eos token. -1 takes the checkpoint's.")
    seed: int = Field(
        113,
        ge=-(2**63),
        lt=2**63,
        description="Makes the seeds of requests that bring none repeat. "
        "Default: fresh ones for a server or an `Engine`; 113 for evaluation, training and random weights.",
    )
    time_embed_dim: Count = Field(0, description="The size of the critic's time embedding, as a check. 0 accepts any.")

    @field_validator(*PATH_OPTIONS, mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return value.__fspath__() if hasattr(value, "__fspath__") else value

    @field_validator(*NAMED_PATH_OPTIONS, mode="before")
    @classmethod
    def _list_named_paths(cls, value: Any) -> Any:
        return as_entries(value)

    @field_validator("ckpt_path")
    @classmethod
    def _refuse_empty(cls, value: str | None) -> str | None:
        if value is not None and not value.strip():
            raise ValueError("It is empty, as an unset variable would be. Name a model, or leave it out for the demo")
        return value

    @field_validator("plugins", mode="before")
    @classmethod
    def _list_plugins(cls, value: Any) -> Any:
        return [cls._path_as_text(plugin) for plugin in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("devices", mode="before")
    @classmethod
    def _list_devices(cls, value: Any) -> Any:
        return _words(value)

    @field_validator("offload", mode="before")
    @classmethod
    def _list_offloaded(cls, value: Any) -> Any:
        if set(words := _words(value)) - {"weights", "cache"}:
            raise ValueError("It takes weights, cache or both. A prompt or a file goes before this flag")
        return sorted(set(words), reverse=True)

    @field_validator("devices")
    @classmethod
    def _name_each_device(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        if "auto" in value:
            raise ValueError("Name each device, as in cuda:0,cuda:1")
        return value

    @model_validator(mode="after")
    def _one_way_to_name_devices(self) -> Self:
        if self.devices and self.device:
            raise ValueError("--device and --devices both say where the model runs. Leave one out")
        return self

    @property
    def first_device(self) -> str | None:
        """The device of the head and the critic: under `devices`, the first GPU."""
        return min(self.devices, key=lambda name: name == "cpu") if self.devices else self.device

    @field_validator("actor_forward_dtype", mode="before")
    @classmethod
    def _spell_dtype(cls, value: Any) -> Any:
        return _DTYPE_SPELLINGS.get(value, value) if isinstance(value, str) else value

    def with_preset(self) -> "EngineOptions":
        """Return these options with the preset's values filled in wherever no value was given."""
        return EngineOptions(**{**PRESETS.get(self.preset or "", {}), **self.named(EngineOptions)})

"""Extract this folder's weights and token ids from the full reference data: python -m tests.golden.extract FULL_DATA"""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

MODELS = {
    "tiny-llada": "llada",
    "tiny-llada-lora": "llada",
    "tiny-dream": "dream",
    "tiny-sdar": "sdar",
    "tiny-llada2": "llada2",
    "tiny-diffusion-gemma": "diffusion_gemma",
}
# docs/reference/models.md names these as not implemented.
LEFT_OUT = {
    "dream": {"origin-one-step", "origin-replay", "threshold", "threshold-quota"},
    "llada2": {"2.0-steps-cut-to-gen-length"},
}
# Only names, settings, token ids and step numbers are kept.
SAMPLER_KEYS = ("name", "adapter", "settings", "prompt_ids", "output_ids", "commit_step", "edits")
CANVAS_KEYS = ("name", "settings", "seed", "prompt_ids", "output_ids", "accepted")
LIKELIHOOD_KEYS = ("name", "cfg_scale", "add_bos", "context_ids", "continuation_ids", "suffix_ids", "greedy_ids")


def read_weights(full_data, model):
    """Return the tensors of all of a model's shards."""
    shards = sorted((full_data / MODELS[model] / model).glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def full_sampler_cases(full_data, family):
    cases = json.loads((full_data / family / "golden.json").read_text())["cases"]
    return [case for case in cases if case["name"] not in LEFT_OUT.get(family, ())]


def full_likelihood_cases(full_data, family):
    return json.loads((full_data / "likelihood" / f"golden-{family}.json").read_text())["cases"]


def extract_cases(full_data):
    """Return the cases to store, by the stem of their file."""
    files = {}
    for family in ("llada", "dream", "sdar", "llada2"):
        passes = "reference_forwards" if family == "llada2" else "effective_steps"
        files[family] = [
            pick(case, SAMPLER_KEYS) | {"passes": case[passes]} for case in full_sampler_cases(full_data, family)
        ]
    files["diffusion_gemma"] = [pick(case, CANVAS_KEYS) for case in full_sampler_cases(full_data, "diffusion_gemma")]
    for family in ("llada", "dream"):
        files[f"{family}-likelihood"] = [
            pick(case, LIKELIHOOD_KEYS) for case in full_likelihood_cases(full_data, family)
        ]
    return files


def pick(case, keys):
    return {key: case[key] for key in keys if key in case}


def main(full_data, output):
    for model in MODELS:
        save_file(read_weights(full_data, model), output / f"{model}.safetensors", metadata={"format": "pt"})
    for stem, cases in extract_cases(full_data).items():
        lines = (json.dumps(case, separators=(",", ":")) + "\n" for case in cases)
        (output / f"{stem}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(__file__).parent)

"""Opens the training state of format versions 1 and 2. Their rollouts and token network are kept.

The judge replaces their answer head, so a head that was partly trained is not used.
"""

from collections.abc import Mapping
from typing import Any

from acdir_server.training.recipes import CriticData, CriticRecipe
from acdir_server.training.workspace import FORMAT_VERSION, Workspace

_VERSION_1_RECIPE = {"labels": "rejection", "example_reuse": 1}  # It had no such options.
_VALIDATION_SIZE = 500


def is_former(begun: Mapping[str, Any]) -> bool:
    return bool(begun) and begun.get("format_version", 1) < FORMAT_VERSION


def former_options(begun: Mapping[str, Any], data: CriticData, recipe: CriticRecipe) -> tuple[CriticData, CriticRecipe]:
    """Return the options with the defaults under which the run began."""
    stored = _VERSION_1_RECIPE | {name: begun[name] for name in CriticRecipe.model_fields if name in begun}
    return data.scaled(recipe.scale, _VALIDATION_SIZE), CriticRecipe(**stored | recipe.model_dump(exclude_unset=True))


def migrate_checkpoint(workspace: Workspace) -> None:
    """Write the token network's checkpoint in today's layout, unless that was done."""
    if workspace.has("supervised") or not (stored := workspace.read("checkpoint")):
        return
    (tensors, state), renamed = stored, {}
    parts = {"best" if state["kept"] else "critic": "network", "supervised": "optimizer"}
    for name, tensor in tensors.items():
        part, _, rest = name.partition(".")
        if part in parts:
            renamed[f"{parts[part]}.{rest}"] = tensor
    # The kept weights hold their calibration, which today's run makes again.
    for count in range(3) if state["kept"] else ():
        renamed["network.heads.bias"][1 + count] -= count * _total_offset(state)
    workspace.write("supervised", renamed, {"steps": state["steps"]["supervised"]})


def _total_offset(state: Mapping[str, Any]) -> float:
    offsets = state["offsets"]
    return offsets["supervised"] + (offsets["reward"] if state["kept"] == "reward" else 0)

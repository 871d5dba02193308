"""What a training run tells of its choice of settings: a table and a verdict, and a record for the critic's config."""

from typing import Any

from acdir_server.metrics.intervals import paired_difference, proportion
from acdir_server.metrics.tables import markdown_table
from acdir_server.settings.in_force import may_use_critic
from acdir_server.training.selection import Choice
from acdir_server.training.validation import Point


def report(choice: Choice, has_references: bool) -> str:
    chosen, rival, rows = choice.chosen, choice.rival, []
    for point in sorted(choice.points, key=lambda point: point.mean_passes):
        uses_critic = may_use_critic(point.settings)
        lead = paired_difference(rival.right, point.right).difference.percent(sign=True) if uses_critic else None
        figures = [proportion(sum(point.right), len(point.right)).percent(), f"{point.mean_passes:.1f}", lead]
        rows.append(
            [("critic" if uses_critic else "actor") + " (chosen)" * (point is chosen), described(point), *figures]
        )
    measure = "accuracy %" if has_references else "agreement %"
    table = markdown_table(["", "decoding", measure, "passes", "over the actor's best within the budget"], rows)

    change, budget = paired_difference(rival.right, chosen.right), f"{choice.budget:.1f} passes"
    if chosen is rival:
        verdict = (
            f"Within {budget}, nothing clearly beats the actor alone. Its best setting is stored: "
            f"{described(chosen)}, {chosen}. A larger --pass_budget or --scale may let the critic help."
        )
    else:
        verdict = (
            f"Within {budget}, the critic's best setting is stored: {described(chosen)}, {chosen}. The actor's best is "
            f"{rival}. On {change.count} validation problems the critic rescued {change.rescued} and broke "
            f"{change.broken}. The setting was chosen on them, so confirm the gain on others with `acdir eval`."
        )
    if chosen.mean_passes > choice.budget:
        verdict += " No setting fits the budget, so this is among the fastest."
    if not has_references:
        verdict += " The data has no answers, so right means that a reply agrees with one of the actor's careful ones."
    return f"{table}\n\n{verdict}"


def record(choice: Choice) -> dict[str, Any]:
    def figures(point: Point) -> dict[str, Any]:
        return {"decoding": described(point), "accuracy": point.accuracy, "passes": point.mean_passes}

    change = paired_difference(choice.rival.right, choice.chosen.right)
    return {
        "problems": change.count,
        "pass_budget": choice.budget,
        "chosen": figures(choice.chosen),
        "actor_only": figures(choice.rival),
        "rescued": change.rescued,
        "broken": change.broken,
        "tried": list(map(figures, choice.points)),
    }


def described(point: Point) -> str:
    settings = point.settings
    order = settings.get("unmask_policy") or settings["algorithm"]
    parts = ["gate" if order == "critic" else order]
    if "confidence_threshold" in settings:
        parts[0] += f" {settings['confidence_threshold']}"
    if settings["remask_method"] == "count_set":
        parts.append("remasks")
    if point.accept_score is not None:
        parts.append(f"{settings['max_tries']} tries that {settings['retry']} below {point.accept_score}")
    return ", ".join(parts)

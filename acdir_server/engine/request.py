"""A job inside the engine."""

from dataclasses import dataclass, field

from acdir_server.decoding.algorithms.base import DecodingAlgorithm


@dataclass(eq=False)
class Request:
    """One choice of one call. `algorithm` holds its decoding state, and the other fields are the engine's."""

    algorithm: DecodingAlgorithm
    group: str  # The call's id. Its choices share their turns, and are cancelled together.
    adapter_slot: int = 0  # 0 for the base model.
    adapter_version: int = 0

    # The scheduler's:
    arrival: int = 0  # Counts the requests that were first admitted before this one.
    scheduled_passes: int = 0
    turn_began: int = 0  # `scheduled_passes` when it was last admitted.

    # The KV cache manager's:
    page_tables: list[list[int]] = field(default_factory=list)  # For each copy: the first slot of each page.
    window_pages: dict[int, int] = field(default_factory=dict)  # In sliding layers, by their index in the sequence.
    allocations: int = 0  # How often it has been given an empty cache.
    cached_tokens: int = 0  # The tokens of the prompt that it took from another request.

    # For the stats row:
    added_at: int = 0  # The engine's count of passes when it was added.
    started: float | None = None  # When its first pass began.
    running_s: float = 0.0  # The time spent in passes that it was part of.
    batch_size: int = 1  # Of its last pass.
    waited_passes: int = 0  # The passes that the engine ran without it.
    drafts: int = 0
    accepted_drafts: int = 0  # Each counts in the algorithm's `passes`, and took none.

    @property
    def forward_passes(self) -> int:
        return self.algorithm.passes - self.accepted_drafts

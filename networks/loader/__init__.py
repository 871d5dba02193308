"""Finding, checking, loading and placing checkpoints."""

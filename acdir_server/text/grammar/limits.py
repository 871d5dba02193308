"""Resource limits for grammars. Times are CPU time, so a busy machine refuses no more than an idle one."""

QUICK_COMPILE_S = 0.1  # Ordinary grammars compile within this time, and never queue behind slow ones.
COMPILE_S = 2.0
TOKEN_S = 0.25  # For one call during decoding. The call blocks the engine, and so all other requests.
# A request's calls share a time budget, and each call adds MEAN_TOKEN_S to it, so they cannot all take TOKEN_S.
MEAN_TOKEN_S = 0.01
RESERVE_S = 0.5
MEMORY_BYTES = 2**30  # For one request's grammar.
ALL_MEMORY_BYTES = 2**31  # For the compiled grammars of all accepted requests.
SCHEMA_DEPTH = 256  # Subschemas inside each other, counted through `$ref`.

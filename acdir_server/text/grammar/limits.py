"""What a grammar may cost. Times are processor time, so a busy machine refuses no more than an idle one."""

QUICK_COMPILE_S = 0.1  # Ordinary forms compile within this, and never queue behind those that do not.
COMPILE_S = 2.0
TOKEN_S = 0.25  # For one call during decoding. The engine waits for it, so every other request does too.
# A request's calls share a reserve of time, to which each call adds. So they cannot all take nearly TOKEN_S.
MEAN_TOKEN_S = 0.01
RESERVE_S = 0.5
MEMORY_BYTES = 2**30  # For one request's grammar.
ALL_MEMORY_BYTES = 2**31  # For the compiled grammars of all accepted requests.
SCHEMA_DEPTH = 256  # Subschemas inside each other, counted through `$ref`.

#!/usr/bin/env bash
# The Triton kernels against the plain ones, in Triton's interpreter on the CPU, and compiled for cards that are not
# here. Arguments go to pytest; with --install it only installs.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/provide.sh

provide_env triton triton==3.6.0 'numpy<2.4' # The interpreter turns arrays of one element into numbers.
[[ ${1:-} == --install ]] && exit

TRITON_INTERPRET=1 "$ENVS/.venv-triton/bin/python" -m pytest tests/test_kernels.py "$@"
ACDIR_TEST_COMPILE=1 "$ENVS/.venv-triton/bin/python" -m pytest tests/test_kernels_compile.py "$@"

#!/usr/bin/env bash
# Two CPU replicas on a real Ray. Arguments go to pytest; with --install it only installs.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/provide.sh

provide_debian iproute2 strace
provide_env ray "$(sed -n 's/^ray = \["\(.*\)"\].*/\1/p' pyproject.toml)"
[[ ${1:-} == --install ]] && exit

# The tests check that Ray addresses only loopback. Where they fail, this network, which has nothing else, contains it.
unshare --map-root-user --net sh -ec 'ip link set lo up; exec "$@"' - \
  env ACDIR_TEST_RAY=1 "$ENVS/.venv-ray/bin/python" -m pytest tests/cluster/test_ray.py \
  tests/api/test_lora_modules.py "$@"

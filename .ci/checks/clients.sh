#!/usr/bin/env bash
# Real OpenCompass, lm-eval, agent frameworks and schemathesis against a real server, and a short soak. Arguments go to
# pytest. The clients get environments of their own under $ACDIR_CLIENTS, and keep them between runs.
set -euo pipefail
cd "$(dirname "$0")/../.."
export ACDIR_CLIENTS=${ACDIR_CLIENTS:-$PWD/.venv-clients}

# uv takes seconds where pip takes minutes.
provide() {
  local folder=$ACDIR_CLIENTS/$1
  shift
  [[ $(cat "$folder/installed" 2>/dev/null) == "$*" ]] && return
  "${PYTHON:-python3}" -m venv --clear --without-pip "$folder"
  # But torch comes through pip, so that it is the build that `make install` chose and not gigabytes of CUDA.
  if [[ $1 == torch ]]; then
    .venv/bin/pip --python "$folder/bin/python" install --quiet --no-compile --no-deps -c constraints.txt torch
  fi
  "$ACDIR_CLIENTS/uv/bin/uv" pip install --quiet --python "$folder/bin/python" -c constraints.txt "$@"
  echo "$*" >"$folder/installed"
}

[[ -x $ACDIR_CLIENTS/uv/bin/uv ]] || .venv/bin/pip install --quiet --upgrade --target "$ACDIR_CLIENTS/uv" uv
provide lm-eval 'lm-eval[api]==0.4.13' httpx safetensors
provide schemathesis schemathesis==4.32.5
provide agents openai==3.76.1 openai-agents==0.30.0 'pydantic-ai-slim[openai]==2.85.0' \
  langchain==1.7.1 langchain-openai==1.8.11
provide opencompass torch opencompass==0.5.4 'pyarrow<21' tenacity
[[ ${1:-} == --install ]] && exit

# Our model classes, without the server's dependencies, as docs/guides/evaluation.md installs them.
for client in lm-eval opencompass; do
  "$ACDIR_CLIENTS/uv/bin/uv" pip install --quiet --python "$ACDIR_CLIENTS/$client/bin/python" --no-deps --reinstall .
done
.venv/bin/pytest -n 2 --dist loadfile --timeout 900 -rA --show-capture=stdout tests/clients "$@"

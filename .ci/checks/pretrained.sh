#!/usr/bin/env bash
# Real pretrained weights from the hub: ModernBERT-base (600 MB) and SmolLM2-135M-Instruct (270 MB). Arguments go to
# pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
[[ ${1:-} == --install ]] && exit # Downloading by name is part of what this checks.

ACDIR_TEST_HUB=1 .venv/bin/pytest tests/backends/test_{modernbert,smollm}.py tests/training/test_guide.py "$@"

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      # Each client and backend gets a virtual environment, and together they outgrow a runner's free disk.
      - name: Free disk space
        run: |
          sudo rm -rf /usr/share/dotnet /usr/share/swift /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache
          df -h /

      # Ubuntu restricts the user namespace in which the Ray check runs.
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0

      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # One check installs from this clone's git URL.
          persist-credentials: false

      # The checks install Debian's packages as root (Ubuntu has Chromium only as a snap), and the Docker check mounts
      # an overlay. So they run in a privileged Debian container with Python 3.11.
      - name: Run .ci/run
        env:
          # pip prefers the `+cpu` builds on this page to PyPI's CUDA build of the same version.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
          UV_TORCH_BACKEND: cpu
        run: |
          docker run --rm --init --privileged --shm-size 4g -e PIP_FIND_LINKS -e UV_TORCH_BACKEND \
            -v "$PWD:/acdir" -w /acdir python:3.11-bookworm sh -c 'chown -R root: . && exec .ci/run'

      # The checkout action cleans up as the runner's user.
      - name: Give the checkout back
        if: always()
        run: sudo chown -R "$(id -u):$(id -g)" .

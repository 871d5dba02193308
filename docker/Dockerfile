# From the repository's root:
#   docker build -f docker/Dockerfile -t acdir:gpu .
#   docker build -f docker/Dockerfile -t acdir:cpu --build-arg VARIANT=cpu .
# The server listens on all of the container's addresses, so it needs ACDIR_API_KEY or --allow_unauthenticated.
ARG VARIANT=gpu

FROM debian:bookworm-slim AS base
# Triton compiles its launchers at run time, with gcc and Python's headers.
# Debian keeps only a package's latest version, so a pinned one would break the build at the next security update.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl gcc libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 acdir \
    && install -d -o acdir -g acdir /models /stats \
    && /usr/bin/python3 -m venv /opt/acdir
ENV PATH=/opt/acdir/bin:$PATH HF_HOME=/models/huggingface TRITON_CACHE_DIR=/models/triton

FROM base AS gpu
# PyPI's torch brings Triton and the CUDA libraries. The container toolkit brings the driver.
ARG TORCH_VERSION=2.11.0
RUN pip install --no-cache-dir "torch==$TORCH_VERSION"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["acdir", "serve", "--host", "0.0.0.0", "--device", "cuda"]

FROM base AS cpu
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX_URL" "torch==$TORCH_VERSION"
ENTRYPOINT ["acdir", "serve", "--host", "0.0.0.0", "--device", "cpu"]

# hadolint ignore=DL3006
FROM $VARIANT
ARG EXTRAS=ray
COPY pyproject.toml README.md LICENSE /src/
COPY acdir_server /src/acdir_server
COPY metrics /src/metrics
COPY networks /src/networks
# pyproject.toml has the versions.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}"
USER 10001
WORKDIR /home/acdir
VOLUME /models
EXPOSE 23333
# The first start may have 16 GB to download.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["curl", "--fail", "--silent", "--show-error", "--noproxy", "*", "http://127.0.0.1:23333/health"]

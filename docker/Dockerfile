# One image for the coordinator and the sites. Build it from the repository's root:
#     docker build -f docker/Dockerfile -t fedekd:0.3.0 .
# The default PyTorch wheel runs on a CPU and on CUDA. For a smaller, CPU-only image, pass the address of
# PyTorch's CPU index as --build-arg TORCH_INDEX.
# BASE may be any Debian image with Python 3.11.4 or later and pip.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE

# nginx is the gateway, and runtime.compile needs g++.
# Debian keeps only the newest build of a package, so a pinned one would soon stop installing.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ nginx-light && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=""
WORKDIR /src
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision
COPY pyproject.toml README.md LICENSE ./
COPY conf conf
COPY fedekd_app fedekd_app
RUN pip install --no-cache-dir -c constraints.txt ".[dicom,encoders,formats]" \
    && useradd --uid 10001 --create-home fedekd \
    && install -d -m 1777 /state /federation

# Any uid can run the image, so that it can be the one that owns the mounted keys.
USER 10001
WORKDIR /state
# Compiled kernels go in the volume, since Docker mounts /tmp so that nothing there can be run.
ENV HOME=/tmp \
    USER=fedekd \
    TORCHINDUCTOR_CACHE_DIR=/state/compiled \
    TRITON_CACHE_DIR=/state/compiled/triton \
    FEDEKD_STATE_DIR=/state \
    FLWR_HOME=/state/flwr \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
ENTRYPOINT ["fedekd"]

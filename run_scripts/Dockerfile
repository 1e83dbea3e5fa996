# From the checkout, with the index that Paddle's install page gives for your CUDA:
#   docker build -f run_scripts/Dockerfile --build-arg PADDLE_GPU_INDEX=INDEX -t ernie-mt .
# The GPU wheel depends on NVIDIA's wheels of CUDA, cuDNN and NCCL. The driver is the host's.
FROM python:3.13-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ernie-mt
COPY . .
ARG PADDLE_GPU_INDEX
RUN : "${PADDLE_GPU_INDEX:?pass it with --build-arg}" && PIP_NO_CACHE_DIR=1 run_scripts/setup.sh

ENV PATH=/opt/ernie-mt/.venv/bin:/opt/ernie-mt/run_scripts:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
CMD ["ernie-mt", "doctor"]

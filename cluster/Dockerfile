# From the repository's root:
#   docker build -f cluster/Dockerfile --target cpu -t reg:cpu .
#   docker build -f cluster/Dockerfile --target gpu -t reg:gpu .
FROM python:3.11-slim AS base
# KubeRay's own probes call wget, and llama.cpp links to OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends wget libgomp1 && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/reg/constraints.txt RAY_USAGE_STATS_ENABLED=0
COPY pyproject.toml constraints.txt README.md /opt/reg/
COPY configs /opt/reg/configs
COPY reg /opt/reg/reg
RUN pip install /opt/reg
# With this file in its home, Ray does not ask cloud metadata addresses who hosts it.
RUN useradd --create-home --uid 1000 reg && echo '{}' > /home/reg/ray_bootstrap_config.yaml
WORKDIR /home/reg

FROM base AS gpu
# Torch sends some matrix products to Triton, which compiles a launcher in C.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# The two FAISS packages share files. CTranslate2 looks for CUDA 12's cuBLAS on the library path.
RUN pip uninstall --yes faiss-cpu && pip install faiss-gpu nvidia-cublas-cu12
ENV LD_LIBRARY_PATH=/usr/local/lib/python3.11/site-packages/nvidia/cublas/lib:/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
USER 1000

# Baton on NVIDIA's TensorRT-LLM image. From the repository's root:
#   docker build -f deploy/Dockerfile -t baton .
ARG TRTLLM_VERSION=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION}

# Under `ray up`, the head sets up new nodes from inside this container.
# Ray 2.55 runs haproxy and socat from the PATH.
RUN apt-get update \
    && apt-get install -y --no-install-recommends haproxy openssh-client rsync socat \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/baton
COPY pyproject.toml .
# NIXL's wheel is left out: its UCX can crash beside the one that the image has built.
# What the library pins is held as it is, so pip picks the newest Ray that fits.
RUN python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        | grep -v '^nixl' > /tmp/requirements.txt \
    && pip list --format=freeze | grep -iE '^(torch|transformers|numpy|fastapi)==' > /tmp/held.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt --constraint /tmp/held.txt \
    && rm /tmp/requirements.txt /tmp/held.txt

COPY . .
RUN pip install --no-cache-dir --no-deps .

# Each worker starts its ranks with MPI, which otherwise refuses to run as root.
ENV OMPI_ALLOW_RUN_AS_ROOT=1 \
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    TRTLLM_NO_USAGE_STATS=1

WORKDIR /workspace
EXPOSE 8000
# The image's entry point sets up CUDA, so it stays.
CMD ["baton", "serve", "--engine", "trtllm", "--host", "0.0.0.0"]

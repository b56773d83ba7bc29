# Baton on NVIDIA's TensorRT-LLM image. From the repository's root:
#   docker build -f deploy/Dockerfile -t baton .
# docs/tensorrt-llm.md says which other releases TRTLLM_VERSION may name.
ARG TRTLLM_VERSION=1.3.0rc29
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION}

# Under `ray up`, the head sets up new nodes from inside this container.
# Ray 2.55 runs haproxy and socat from the PATH.
RUN apt-get update \
    && apt-get install -y --no-install-recommends haproxy openssh-client rsync socat \
    && rm -rf /var/lib/apt/lists/*

# From 1.3.0rc27 the image defaults to Open MPI 5, whose ranks can fail to reach their parent.
# Its Open MPI 4 is used instead, except on Arm, where torch needs version 5.
# The image names the folders of UCX and NIXL only in a shell's start-up files.
RUN mpi=/opt/hpcx/ompi \
    && if [ "$(uname -m)" = x86_64 ] && [ -d /opt/hpcx/ompi4 ]; then mpi=/opt/hpcx/ompi4; fi \
    && test -d "$mpi" \
    && ln -s "$mpi" /opt/baton-mpi \
    && printf '%s\n' /usr/local/ucx/lib /usr/local/tensorrt/lib /opt/nvidia/nvda_nixl/lib64 \
        "/opt/nvidia/nvda_nixl/lib/$(uname -m)-linux-gnu" > /etc/ld.so.conf.d/baton.conf \
    && ldconfig
ENV PATH=/opt/baton-mpi/bin:${PATH} \
    LD_LIBRARY_PATH=/opt/baton-mpi/lib:${LD_LIBRARY_PATH} \
    OPAL_PREFIX=/opt/baton-mpi \
    PIP_BREAK_SYSTEM_PACKAGES=1

WORKDIR /opt/baton
COPY pyproject.toml .
# NIXL's wheel is left out: its UCX can crash beside the one that the image has built.
# What the library pins is held as it is, so pip picks the newest Ray that fits.
# Ray 2.55 cannot deploy anything with protobuf 7.
RUN python3 -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['signing'], sep='\n')" \
        | grep -v '^nixl' > /tmp/requirements.txt \
    && pip list --format=freeze | grep -iE '^(torch|transformers|numpy|fastapi|llguidance)==' > /tmp/held.txt \
    && echo 'protobuf<7' >> /tmp/held.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt --constraint /tmp/held.txt \
    && rm /tmp/requirements.txt /tmp/held.txt

COPY . .
RUN pip install --no-cache-dir --no-deps .

# Each worker starts its ranks with MPI, which otherwise refuses to run as root.
# Open MPI 4 reads the first pair, and 5 the second.
ENV OMPI_ALLOW_RUN_AS_ROOT=1 \
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    PRTE_ALLOW_RUN_AS_ROOT=1 \
    PRTE_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    TRTLLM_NO_USAGE_STATS=1

WORKDIR /workspace
EXPOSE 8000
# The image's entry point sets up CUDA, so it stays.
CMD ["baton", "serve", "--engine", "trtllm", "--host", "0.0.0.0"]

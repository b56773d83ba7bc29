PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -I.
# Writes the stubs under the folder $(1). kserve.proto has messages only.
write_stubs = $(PROTOC) --python_out=$(1) --pyi_out=$(1) protocol/*.proto \
	&& $(PROTOC) --grpc_python_out=$(1) protocol/worker.proto protocol/transfer.proto

.PHONY: serve test test-unit test-resolve test-slow test-clients test-fleet test-mpi test-faults soak test-oldest lint format stubs

# make serve ARGS="--engine sim --decode 2"
serve: .venv/.serve
	@exec $(BIN)/baton serve $(ARGS)

# Two processes of one thread each. A file's tests stay together, as they may share a cluster.
# Bytecode is cached, as many tests start the `baton` command or a cluster's many processes.
test: .venv/.dev
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# The tests of `make test` that need no cluster and no model (see tests/support/needs.py), except
# those marked heavy. The hub and its cache are out of reach, so that a test cannot come to depend
# on a model unnoticed.
# It uses three processes on two cores, because many of these tests wait on timers.
test-unit: .venv/.dev
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= HF_HUB_OFFLINE=1 HF_HUB_CACHE=$(CURDIR)/build/empty-hub-cache \
	$(BIN)/pytest --numprocesses 3 --dist loadfile \
		-m 'not (cluster or model or heavy or slow or clients or fleet or resolve)' $(ARGS)

# Whether every constraints file and extra can be installed from the package index alone.
test-resolve: .venv/.dev
	$(BIN)/pytest -m resolve tests/test_dependencies.py $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(ARGS)

# Other projects' clients, in an environment of their own, against a live cluster. It needs npm.
test-clients: .venv/.dev .venv-clients/.installed .venv-clients/.codex
	$(BIN)/pytest -m clients $(ARGS)

# `ray up` on test hosts, Kubernetes' API server, Prometheus and a browser. It needs root, and the
# programs that it names. docs/deploying.md says what the Kubernetes and AWS tests need.
test-fleet: .venv/.dev
	$(BIN)/pytest -m fleet $(ARGS)

# Spawns the TensorRT-LLM stand-in's ranks with the real Open MPI. See docs/tensorrt-llm.md.
test-mpi: .venv/.dev .venv-mpi/mpi4py
	PYTHONPATH=$(CURDIR)/.venv-mpi $(BIN)/pytest -rs -m slow tests/cluster/test_trtllm_mpi.py $(ARGS)

test-faults: .venv/.dev
	$(BIN)/python -m tests.simulation.scenario 10000

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak

# At the versions that stable TensorRT-LLM pins.
test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/pytest tests/router tests/cluster tests/worker/engines/trtllm $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT \
	&& $(call write_stubs,$$fresh) \
	&& for stub in $$fresh/protocol/*; do \
		cmp $$stub protocol/$${stub##*/} || { echo "The stubs are stale: run make stubs"; exit 1; }; \
	done

format: .venv/.dev
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

stubs: .venv/.dev
	$(call write_stubs,.)

.venv/bin/python .venv-oldest/bin/python .venv-clients/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.serve: pyproject.toml constraints.txt | .venv/bin/python
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/python
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.serve

.venv-oldest/.dev: pyproject.toml constraints-oldest.txt | .venv-oldest/bin/python
	.venv-oldest/bin/pip install --constraint constraints-oldest.txt --editable '.[dev]'
	@touch $@

# Kept out of .venv, where every test of the stand-in would spawn ranks.
.venv-mpi/mpi4py: | .venv/bin/python
	$(BIN)/pip install --target .venv-mpi 'mpi4py>=4.1'

.venv-clients/.installed: tests/clients/requirements.txt | .venv-clients/bin/python
	.venv-clients/bin/pip install --requirement $<
	@touch $@

.venv-clients/.codex: Makefile | .venv-clients/bin/python
	npm install --prefix .venv-clients --no-save --no-audit --no-fund @openai/codex@0.177.3
	@touch $@

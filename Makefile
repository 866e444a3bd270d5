# Each target installs what it needs first, into .venv unless it says otherwise.
PYTHON ?= python3
CONFIG ?= configs/sokoban.py
# Further flags for launch/train.py or pytest.
ARGS ?=
# For test-newest: a Python that the newest JAX supports, and the folder of its environment.
NEWEST_PYTHON ?= python3.12
NEWEST ?= .venv-newest
CORE_TESTS := tests/algos tests/test_mesh.py tests/test_checkpoints.py \
	tests/engine/test_passes.py tests/engine/test_sampler.py tests/models/test_lora.py \
	tests/text/test_one_core.py
# For plan and test-plan: the environment that holds XLA's compiler for GPUs.
PLAN := .venv-plan

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: train plan test test-full test-one-core test-newest test-plan test-gpu lint docs

train: .venv/.base
	$(BIN)/python launch/train.py --config=$(CONFIG) $(ARGS)

# Compiles the step for an H100, or for the --target in ARGS. It needs Linux, and no GPU.
plan: $(PLAN)/.installed
	$(PLAN)/bin/python launch/train.py --config=$(CONFIG) --dry_run --target=h100 $(ARGS)

test: .venv/.dev
	$(PYTEST) -m "not full and not plan" $(ARGS)

test-full: .venv/.full
	$(PYTEST) -m full --ignore=tests/test_main_job.py $(ARGS)

# With one core XLA has one thread, and a host callback that waits on JAX then hangs.
test-one-core: .venv/.dev
	JAX_NUM_CPU_DEVICES=1 timeout 1200 taskset -c "$$($(BIN)/python -c \
		'import os; print(min(os.sched_getaffinity(0)))')" $(BIN)/python -m pytest tests/host \
		-m "not full or one_core" $(ARGS)

# What a new user gets: every package at its latest release, on the core tests and a short main job.
test-newest:
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --disable-pip-version-check \
		--upgrade --upgrade-strategy=eager -r requirements.txt pytest pytest-xdist
	$(NEWEST)/bin/python -m pytest --numprocesses=2 --dist=loadfile \
		tests/test_main_job.py $(CORE_TESTS) $(ARGS)

test-plan: $(PLAN)/.installed
	$(PLAN)/bin/python -m pytest tests/engine/test_plan.py $(ARGS)

# Install JAX's CUDA build into .venv first.
test-gpu: .venv/.dev
	JAX_PLATFORMS=cuda $(BIN)/python -m pytest -m gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base
	$(BIN)/python -m ragen_jax.config.reference > docs/settings.md

.venv/.base: requirements.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -r requirements.txt
	touch $@

$(PLAN)/.installed: requirements.txt
	$(PYTHON) -m venv $(PLAN)
	$(PLAN)/bin/python -m pip install --quiet --disable-pip-version-check \
		-r requirements.txt pytest "jax[cuda12-local]" nvidia-cuda-nvcc-cu12
	touch $@

.venv/.dev: .venv/.base requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	touch $@

# ALFWorld's planner is compiled, by a script that calls `python`.
# The last two packages are installed for the vocabulary files that they carry, and never imported.
.venv/.full: .venv/.dev
	$(INSTALL) torch==2.13.0
	$(INSTALL) "peft>=0.18" trl==1.21.0 "playwright>=1.50" nbclient ipykernel matplotlib
	PATH="$(CURDIR)/$(BIN):$$PATH" $(INSTALL) "alfworld>=0.4.2" "textworld[pddl]>=1.8"
	$(INSTALL) --no-deps llama-models==0.3.0 dashscope==2.0.2
	touch $@

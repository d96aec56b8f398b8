PYTHON ?= python3
BIN := .venv/bin
CORE := .venv/.core
READY := .venv/.ready

# Small networks are fastest on one thread, and the tests run one process per core.
export OMP_NUM_THREADS := 1
export OPENBLAS_NUM_THREADS := 1
export MKL_NUM_THREADS := 1

.PHONY: install demo test test-slow test-oldest compat bench results results-logs results-finetune docs lint format

install: $(READY)

# The pip of Python 3.10 takes too long to resolve the extras. torch goes in first and alone, so that no other package
# gets to choose its build. -qq hides a banner that setuptools prints for every editable install, and keeps errors.
$(CORE): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install -qq -c constraints.txt -e .
	touch $@

$(READY): $(CORE)
	$(BIN)/pip install -qq -c constraints.txt -e ".[dev]"
	touch $@

# Train, save, load and evaluate. `train` prints the new run's folder.
demo: $(CORE)
	run=$$($(BIN)/softrl train --algo kl_ppo --env CartPole-v1 --seed 0) && $(BIN)/softrl evaluate "$$run"

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# Each dependency that a user installs, at the lowest version that pyproject.toml allows. On Linux, that release of
# torch brings several GB of CUDA libraries. That of Gymnasium compiles Box2D, with swig and a C++ compiler. Those of
# rl_zoo3 and transformers need different versions of huggingface_hub, so each gets an environment of its own.
.venv-oldest-%/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^docs/p' pyproject.toml | grep -v '^docs' \
		| grep -oE '[A-Za-z][][A-Za-z0-9_.-]*>=[0-9.]+' | sed 's/\[.*\]//; s/>=/==/' > $(@D)/bounds.txt
	$(@D)/bin/python -m pip install --quiet "pip>=25.1" "setuptools>=77" swig
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" $(@D)/bin/pip install --quiet --no-build-isolation box2d-py==2.3.5
	$(@D)/bin/pip install --quiet -c $(@D)/bounds.txt -e ".[test,$*]"
	touch $@

test-oldest: .venv-oldest-zoo/.ready .venv-oldest-lm/.ready
	.venv-oldest-zoo/bin/pytest -q -n 2 --dist worksteal --ignore tests/finetune
	.venv-oldest-lm/bin/pytest -q -n 2 --dist worksteal tests/finetune

# SB3's own tests, from its source distribution, with this package's classes in place of SB3's.
compat: $(READY)
	$(BIN)/python -m tests.compat.run

# SBX pins its own versions of SB3 and JAX, so it gets its own environment.
.venv-sbx/.ready:
	$(PYTHON) -m venv .venv-sbx
	.venv-sbx/bin/pip install --quiet torch==2.13.0
	.venv-sbx/bin/pip install --quiet sbx-rl "gymnasium[box2d,mujoco]"
	touch $@

# RLtools needs a C++ compiler, and a process without torch.
.venv-rltools/.ready: PEER := "rltools[mkl]" gymnasium
.venv-rejax/.ready: PEER := rejax==0.1.3 gymnax==0.0.9
.venv-rltools/.ready .venv-rejax/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PEER)
	touch $@

PEERS := sbx rltools rejax

bench: $(READY) $(PEERS:%=.venv-%/.ready)
	$(BIN)/python -m benchmarks.speed $(foreach peer,$(PEERS),--$(peer) .venv-$(peer)/bin/python)
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.logs_scale
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.tabular_scale

# This takes hours. Run again, it keeps the finished runs in logs/ and resumes the others.
results: $(READY)
	$(BIN)/python -m benchmarks.defaults --env LunarLander-v3 --jobs 1
	$(BIN)/python -m benchmarks.curves
	$(BIN)/python -m benchmarks.defaults
	$(BIN)/python -m benchmarks.configs
	$(BIN)/python -m benchmarks.limits
	$(BIN)/python -m benchmarks.games

# d3rlpy pins its own Gymnasium.
.venv-d3rlpy/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet d3rlpy
	touch $@

results-logs: $(READY) .venv-d3rlpy/.ready
	$(BIN)/python -m benchmarks.estimates
	$(BIN)/python -m benchmarks.logs --d3rlpy .venv-d3rlpy/bin/python
	$(BIN)/python -m benchmarks.few_demonstrations
	$(BIN)/python -m benchmarks.people coverage
	$(BIN)/python -m benchmarks.people routes

.venv-trl/.ready:
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/pip install --quiet torch==2.13.0
	.venv-trl/bin/pip install --quiet -c constraints.txt trl==1.20.0 -e ".[lm]"
	touch $@

results-finetune: $(READY) .venv-trl/.ready
	$(BIN)/python -m benchmarks.finetune --trl .venv-trl/bin/python
	$(BIN)/python -m benchmarks.finetune_rates

docs: $(READY)
	$(BIN)/mkdocs build --strict --quiet

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy sb3_softrl
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

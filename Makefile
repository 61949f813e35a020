VENV ?= .venv
# Debian's own, because every user can run it. One under /root would fail the plain-user tests.
PYTHON ?= /usr/bin/python3
WORKERS ?= 6
# The tests start Python thousands of times, so it must be allowed to cache bytecode.
PYTEST = env PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest --numprocesses=$(WORKERS) --dist=load --maxschedchunk=1

.PHONY: demo test soak lint benchmark setup system

demo: setup
	$(VENV)/bin/resurge demo

test: setup $(VENV)/seaweedfs
	@sh .ci/install-system-packages --tests
	$(PYTEST)

# 30 to 45 minutes. `make test` plays eight faults.
FAULTS ?= 200
SEED ?= 1
soak: setup
	@sh .ci/install-system-packages --tests
	SOAK_FAULTS=$(FAULTS) SOAK_SEED=$(SEED) $(PYTEST) --numprocesses=0 --capture=no tests/soak

# The tests on Slurm, with another release of it, from the Debian suite that has that one.
DEBIAN_CACHE ?= .debian_cache
TESTS ?= tests/on_slurm
test-slurm-24.11: SUITE = trixie
test-slurm-26.05: SUITE = sid
test-slurm-%: setup
	@sh .ci/install-system-packages --tests
	sh .ci/with-slurm $* '$(SUITE)' '$(DEBIAN_CACHE)' $(PYTEST) $(TESTS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: setup
	$(VENV)/bin/python benchmarks/recovery.py
	$(VENV)/bin/python benchmarks/goodput.py
	$(VENV)/bin/python benchmarks/controller.py
	$(if $(TRACE),$(VENV)/bin/python benchmarks/replay.py $(TRACE))
	$(VENV)/bin/python benchmarks/report.py
	$(VENV)/bin/python benchmarks/health.py
	$(VENV)/bin/python benchmarks/checkpoints.py
	$(VENV)/bin/pip install --quiet nvidia-resiliency-ext==0.4.1
	@# It brings this empty package, which makes every import of torch warn.
	$(VENV)/bin/pip uninstall --quiet --yes pynvml
	$(VENV)/bin/python benchmarks/launcher.py
	TORCH_CPP_LOG_LEVEL=ERROR $(VENV)/bin/python benchmarks/coordination.py

setup: $(VENV)/installed

# The S3 server for the mirror's test. Without it that test is skipped, and fails in CI.
$(VENV)/seaweedfs: | setup
	if command -v micromamba; then micromamba create -qy -p $(abspath $@) -c conda-forge seaweedfs; fi

system:
	@sh .ci/install-system-packages

$(VENV)/installed: pyproject.toml | system
	@echo "Installing Resurge, PyTorch 2.13.0 and the test tools into $(VENV), with pip."
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	@touch $@

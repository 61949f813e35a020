VENV ?= .venv
# Debian's own, because every user can run it. One under /root would fail the plain-user tests.
PYTHON ?= /usr/bin/python3
# More than there are cores, since the tests on Slurm mostly wait.
WORKERS ?= 6
# The tests start Python thousands of times, so it must be allowed to cache bytecode.
export PYTHONDONTWRITEBYTECODE =
PYTEST_ARGS = -m pytest --numprocesses=$(WORKERS) --dist=load --maxschedchunk=1
PYTEST = $(VENV)/bin/python $(PYTEST_ARGS)

.PHONY: demo test test-slow test-fast test-frameworks test-oldest-frameworks test-gpu soak lint
.PHONY: test-lab benchmark setup system

demo: setup
	$(VENV)/bin/resurge demo

test: setup $(VENV)/seaweedfs $(VENV)/deepspeed
	@sh .ci/install-system-packages --tests
	$(PYTEST) -m 'not (slow or frameworks or lab)'

# The tests that cost the most CPU for what they add, such as the demo and a short soak.
test-slow: setup
	@sh .ci/install-system-packages --tests
	$(PYTEST) -m slow

# Under a minute. It installs nothing, and uses the python3 on PATH unless $(VENV) has been made.
FAST_TESTS = tests/unit \
	$(addprefix tests/process/training/test_,cuda.py exact_resume.py) \
	$(addprefix tests/release/test_,checkpoints.py cluster.py surface.py)
NOT_FAST = ranks or generated or never_wait or collective or fsdp or wheel or exactly_once or alert_rules
test-fast:
	$(firstword $(wildcard $(VENV)/bin/python) python3) $(PYTEST_ARGS) --numprocesses=2 \
		-m 'not (gpu or slow)' -k 'not ($(NOT_FAST))' $(FAST_TESTS)

# The job's tests on another release of torch, such as test-torch-2.6, in a venv of its own.
# PYTHON= chooses the interpreter.
JOB_TESTS = tests/unit/ckpt tests/process/launcher tests/process/training \
	$(addprefix tests/release/test_,checkpoints.py ranks.py) \
	$(addprefix --ignore=tests/process/training/test_,frameworks.py s3_mirror.py)
test-torch-%: .venv-torch-%/installed
	.venv-torch-$*/bin/python $(PYTEST_ARGS) $(JOB_TESTS)

.PRECIOUS: .venv-torch-%/installed
.venv-torch-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'torch==$*.*' --editable '.[test]' '$(or $(TORCHAO_$*),torchao)'
	@touch $@

# The last releases of torchao that work with these of torch
TORCHAO_2.6 = torchao==0.12.*
TORCHAO_2.7 = torchao==0.13.*
TORCHAO_2.8 = torchao==0.13.*
TORCHAO_2.9 = torchao==0.15.*
TORCHAO_2.10 = torchao==0.16.*

# Each framework through a kill, a hang, a preemption and a kill in mid-save. It prints the table.
FRAMEWORKS = trl==1.21.0 peft==0.22.0 deepspeed==0.20.4 torchtitan==0.2.2 triton hydra-core
test-frameworks: .venv-frameworks/installed
	@sh .ci/install-system-packages --tests
	.venv-frameworks/bin/python $(PYTEST_ARGS) --numprocesses=0 --capture=no tests/frameworks

.venv-frameworks/installed: pyproject.toml | system
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 --editable '.[test,huggingface,lightning]'
	DS_BUILD_OPS=0 $(@D)/bin/pip install --quiet $(FRAMEWORKS)
	@touch $@

# The callbacks on the oldest supported Lightning and transformers. `make test` has the newest.
OLDEST_FRAMEWORKS = lightning==2.5.0 transformers==4.57.1 accelerate==1.11.0
test-oldest-frameworks: .venv-oldest-frameworks/installed
	.venv-oldest-frameworks/bin/python $(PYTEST_ARGS) --numprocesses=2 -k 'not zero' \
		$(addprefix tests/process/training/test_,frameworks.py other_libraries.py)

.venv-oldest-frameworks/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 --editable '.[test]' $(OLDEST_FRAMEWORKS)
	@touch $@

# All that needs one GPU and no Slurm, with the torch that GPU_PYTHON has.
GPU_PYTHON ?= python3
test-gpu: .venv-gpu/installed
	.venv-gpu/bin/python $(PYTEST_ARGS) --numprocesses=0 -m gpu $(JOB_TESTS)
	.venv-gpu/bin/python benchmarks/gpu.py

# This venv sees that Python's packages, and gets only what they lack.
.venv-gpu/installed: pyproject.toml
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")'
	$(GPU_PYTHON) -m venv --without-pip $(@D)
	$(GPU_PYTHON) -c 'import site; print(*site.getsitepackages(), site.USER_SITE, sep="\n")' \
		>"$$(echo $(@D)/lib/python*/site-packages)/host.pth"
	$(@D)/bin/python -m pip install --quiet --editable '.[test]'
	@touch $@

# 30 to 45 minutes. `make test-slow` injects eight faults.
FAULTS ?= 200
SEED ?= 1
soak: setup
	@sh .ci/install-system-packages --tests
	SOAK_FAULTS=$(FAULTS) SOAK_SEED=$(SEED) $(PYTEST) --numprocesses=0 --capture=no tests/soak

# A cluster of six machines with systemd and cgroups, in namespaces. It needs root.
test-lab: setup
	@sh .ci/install-system-packages --lab
	$(PYTEST) --numprocesses=0 --verbose -m lab tests/lab

# The tests on Slurm, with another release of it, from the Debian suite that has that one.
DEBIAN_CACHE ?= .debian_cache
TESTS ?= tests/slurm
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
	$(VENV)/bin/python benchmarks/restore.py
	TORCH_CPP_LOG_LEVEL=ERROR $(VENV)/bin/python benchmarks/scale.py
	TORCH_CPP_LOG_LEVEL=ERROR $(VENV)/bin/python benchmarks/votes.py
	$(VENV)/bin/python benchmarks/compile_cache.py
	$(VENV)/bin/python benchmarks/controller.py
	$(VENV)/bin/python benchmarks/queries.py
	$(VENV)/bin/python benchmarks/nodes.py
	$(if $(TRACE),$(VENV)/bin/python benchmarks/replay.py $(TRACE))
	$(if $(TRACE),$(VENV)/bin/python benchmarks/lemons.py $(TRACE))
	$(VENV)/bin/python benchmarks/report.py
	$(VENV)/bin/python benchmarks/health.py
	$(VENV)/bin/python benchmarks/idle_tests.py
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

# Apart from the other packages, since Accelerate and Lightning import it if they can.
$(VENV)/deepspeed: | setup
	$(VENV)/bin/pip install --quiet einops hjson msgpack ninja py-cpuinfo pydantic
	DS_BUILD_OPS=0 $(VENV)/bin/pip install --quiet --no-deps --target $@ deepspeed==0.20.4

system:
	@sh .ci/install-system-packages

$(VENV)/installed: pyproject.toml | system
	@echo "Installing Resurge, PyTorch 2.13.0 and the test tools into $(VENV), with pip."
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	@touch $@

PYTHON ?= python3
VENV ?= .venv
RANKS ?= 4
# Tests run side by side, since most of them wait for a timeout.
JOBS ?= 3
BIN := $(VENV)/bin
PYTEST = "$(BIN)/python" -m pytest -n $(JOBS)
READY := $(VENV)/.ready
# "system" is the MPI that the operating system has. Any other name is a wheel.
OTHER_MPIS ?= system mpich
# PYTHON-TORCH: the oldest that we support, and the newest that conda-forge has for the CPU.
VERSIONS ?= 3.10-2.6 3.13-2
# Without torch: one that starts no thread while it exits, and the newest.
PYTHONS ?= 3.12.1 3.14
MPI_ENVIRONMENTS := $(OTHER_MPIS:%=build/%/.ready)
VERSION_ENVIRONMENTS := $(VERSIONS:%=build/conda-%/.ready)
PYTHON_ENVIRONMENTS := $(PYTHONS:%=build/python-%/.ready)
SIMULATED := build/simulated-gpu
GPU_TESTS := tests/jobs/test_cuda.py tests/jobs/test_nccl.py
SUITES ?= lint test test-slow test-heavy test-examples test-hosts test-slurm test-rdma test-mpis \
	test-pythons test-versions test-simulated-gpu

# Open MPI otherwise refuses root, and more ranks than cores.
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
# With this set, each of pytest's workers would compile the source and the tests again in each suite.
unexport PYTHONDONTWRITEBYTECODE
MPIRUN := "$(BIN)/mpirun" --oversubscribe --bind-to none

.PHONY: train setup unit test test-slow test-heavy test-examples test-hosts test-mpis test-rdma test-slurm
.PHONY: test-gpu test-versions test-pythons setup-examples lint bench bench-watch bench-restart
.PHONY: bench-horovod test-ci test-release record-evidence setup-tests test-simulated-gpu

train: $(READY)
	$(MPIRUN) -n $(RANKS) "$(BIN)/python" -m ddp.train $(ARGS)

setup: $(READY)

setup-examples: $(VENV)/.examples

setup-tests: setup-examples $(SIMULATED)/.simulated $(MPI_ENVIRONMENTS) $(VERSION_ENVIRONMENTS) $(PYTHON_ENVIRONMENTS)

unit: $(READY)
	"$(BIN)/python" -m pytest tests/unit $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-slow test-heavy test-hosts test-rdma test-slurm: $(READY)
	$(PYTEST) -m $(@:test-%=%) $(ARGS)

# One suite at a time, since they would take the cores from each other. With CI set, a skip fails.
test-ci: export TEST_REPEATS := 0
test-release: export TEST_REPEATS := 1
test-ci test-release:
	@failed=; for suite in $(SUITES); do \
		started=$$(date +%s); \
		CI=true $(MAKE) --no-print-directory "$$suite" || failed="$$failed $$suite"; \
		echo "make $$suite took $$(($$(date +%s) - started)) s"; \
	done; \
	[ -z "$$failed" ] || { echo "These failed:$$failed"; exit 1; }

record-evidence: export PYTHONPATH := tests/support:tests/programs
record-evidence: $(READY) $(SIMULATED)/.simulated
	"$(BIN)/python" tests/support/record_evidence.py $(ARGS)
	"$(SIMULATED)/bin/python" tests/support/record_evidence.py $(ARGS)

# It installs nothing, so that it runs with no network: VENV may be any environment that has it all.
test-gpu: JOBS = 8
test-gpu:
	"$(BIN)/python" -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	status=0; timeout 420 $(PYTEST) -m gpu $(GPU_TESTS) $(ARGS) || status=$$?; \
	PYTHONPATH=tests/programs/shared_gpu timeout 150 "$(BIN)/ddp" run -n 2 -- \
		"$(BIN)/python" benchmarks/library_step.py nccl && exit $$status

test-simulated-gpu: $(SIMULATED)/.simulated
	"$(SIMULATED)/bin/python" -m pytest -n $(JOBS) -m gpu $(GPU_TESTS) $(ARGS)

# One at a time, since each fails on any warning, and a second job could make a rank late.
test-examples: JOBS = 0
test-examples: $(VENV)/.examples
	$(PYTEST) -m examples $(ARGS)

test-mpis: $(MPI_ENVIRONMENTS)
	for mpi in $(OTHER_MPIS); do "build/$$mpi/bin/python" -m pytest -n $(JOBS) -m core $(ARGS) || exit; done

# Their jobs are watched from the main environment, whose Python is another.
test-versions test-pythons: export TEST_DDP := $(abspath $(BIN))/ddp
test-versions test-pythons: $(READY)

test-versions: $(VERSION_ENVIRONMENTS)
	for versions in $(VERSIONS); do \
		"build/conda-$$versions/bin/python" -m pytest -n $(JOBS) -m versions $(ARGS) || exit; \
	done

test-pythons: $(PYTHON_ENVIRONMENTS)
	for version in $(PYTHONS); do \
		"build/python-$$version/bin/python" -m pytest -n $(JOBS) -m pythons $(ARGS) \
			tests/unit tests/jobs/test_faults.py tests/jobs/test_other_environments.py \
			--ignore tests/unit/train --ignore tests/unit/torch_distributed || exit; \
	done

lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: build/mpich/.ready build/impi-rt/.ready
	"$(BIN)/pip" install --quiet -c constraints.txt matplotlib
	PYTHONPATH=benchmarks:tests/support "$(BIN)/python" -m peers $(ARGS)

bench-watch: $(READY)
	MPICC="$(BIN)/mpicc" "$(BIN)/ddp" watch -- $(MPIRUN) --timeout 900 -n 2 \
		"$(BIN)/python" benchmarks/watch_cost.py
	$(MPIRUN) --timeout 900 -n 2 "$(BIN)/python" -m ddp.watch benchmarks/watch_cost.py
	mkdir -p build && "$(BIN)/mpicc" -O2 benchmarks/compiled_cost.c -o build/compiled_cost -ldl
	MPICC="$(BIN)/mpicc" "$(BIN)/ddp" watch -- $(MPIRUN) --timeout 900 -n 2 build/compiled_cost
	timeout 900 "$(BIN)/ddp" watch -- "$(BIN)/torchrun" --nproc-per-node 2 benchmarks/torchrun_cost.py
	"$(BIN)/python" benchmarks/start_cost.py
	"$(BIN)/python" benchmarks/diagnosis_scale.py
	"$(BIN)/python" benchmarks/log_reading.py
	$(MPIRUN) --timeout 900 -n 2 "$(BIN)/python" benchmarks/check_cost.py

bench-restart: build/torchft/.ready
	$(MPIRUN) --timeout 900 -n 2 "$(BIN)/python" benchmarks/checkpoint_pause.py
	timeout 900 "$(BIN)/ddp" run -n 2 --run-dir build/backup-cost -- python benchmarks/backup_cost.py
	"$(BIN)/python" benchmarks/restart_cost.py $(ARGS)
	PYTHONPATH=tests/support "$(BIN)/python" benchmarks/host_loss_cost.py

# With the operating system's MPI.
bench-horovod: build/horovod/.built
	PATH="/usr/bin:$$PATH" OMP_NUM_THREADS=1 mpirun --bind-to none --timeout 600 -n 2 \
		build/horovod/bin/python benchmarks/horovod_step.py
	PATH="/usr/bin:$$PATH" build/horovod/bin/python tests/programs/on_real_horovod.py

# Its last release asks for C++14, and torch's headers need C++17.
build/horovod/.built:
	micromamba create --quiet --yes -p "$(abspath $(@D))" -c conda-forge pip python=3.10 \
		"pytorch=2.6.*=cpu*" "setuptools<70" wheel "cmake<4" "pybind11<3"
	cd "$(@D)" && export PATH="$$PWD/bin:/usr/bin:/bin" CPLUS_INCLUDE_PATH="$$PWD/include" && \
	pip install --quiet -e ../.. pytest && \
	pip download --quiet --no-deps --no-build-isolation horovod==0.28.1 && tar xf horovod-*.tar.gz && \
	cd horovod-0.28.1 && sed -i "s/CXX_STANDARD 14/CXX_STANDARD 17/" CMakeLists.txt horovod/torch/CMakeLists.txt && \
	HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1 MAKEFLAGS=-j2 \
		pip install --quiet --no-build-isolation .
	touch "$@"

# An environment in which torch has the simulated GPU. It borrows the rest from the main one.
$(SIMULATED)/.simulated: $(SIMULATED)/.ready $(wildcard tests/simulated_gpu/*.*)
	torch=$$(echo "$(abspath $(VENV))"/lib/python*/site-packages/torch) && \
	$(CXX) -std=c++20 -shared -fPIC tests/simulated_gpu/module.cpp -o "$(@D)/lib/libcuda.so.1" \
		-isystem "$$torch/include" -L "$$torch/lib" -Wl,-rpath,"$$torch/lib" \
		-isystem "$$("$(BIN)/python" -c "import sysconfig; print(sysconfig.get_path('include'))")" \
		-lc10 -ltorch_cpu -ltorch_python
	printf '%s\n' "$(CURDIR)/tests/simulated_gpu" "import simulated_gpu" \
		> "$$(echo "$(@D)"/lib/python*/site-packages)/simulated_gpu.pth"
	sed '1s|.*|#!$(abspath $(@D))/bin/python|' "$(BIN)/torchrun" | install /dev/stdin "$(@D)/bin/torchrun"
	touch "$@"

# An environment with another MPI, which borrows torch and the rest from the main one.
build/%/.ready: $(READY)
	$(PYTHON) -m venv "build/$*"
	"build/$*/bin/pip" install --quiet --no-deps -c constraints.txt -e . py-spy
	[ $* = system ] || "build/$*/bin/pip" install --quiet -c constraints.txt $(*:simulated-gpu=openmpi)
	"$(BIN)/python" -c "import site; print(site.getsitepackages()[0])" \
		> "$$(echo "build/$*"/lib/python*/site-packages)/main.pth"
	touch "$@"

# A peer for a benchmark. It borrows torch from the main environment.
build/torchft/.ready: $(READY)
	$(PYTHON) -m venv "$(@D)"
	"$(BIN)/python" -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo "$(@D)"/lib/python*/site-packages)/main.pth"
	"$(@D)/bin/pip" install --quiet -c constraints.txt torchft
	touch "$@"

# PyPI's torch would bring gigabytes of CUDA.
build/conda-%/.ready: pyproject.toml
	micromamba create --quiet --yes -p "$(abspath $(@D))" -c conda-forge pip \
		"python=$(word 1,$(subst -, ,$*))" "pytorch=$(word 2,$(subst -, ,$*)).*=cpu*"
	"$(@D)/bin/python" -m pip install --quiet -e ".[openmpi]" pytest pytest-xdist
	touch "$@"

build/python-%/.ready: pyproject.toml
	micromamba create --quiet --yes -p "$(abspath $(@D))" -c conda-forge pip "python=$*"
	"$(@D)/bin/python" -m pip install --quiet --no-deps -e .
	"$(@D)/bin/python" -m pip install --quiet --no-warn-conflicts -c constraints.txt \
		jinja2 mpi4py msgspec openmpi psutil py-spy pytest pytest-xdist
	touch "$@"

$(VENV)/.examples: $(READY)
	"$(BIN)/python" -m pip install --quiet -c constraints.txt -e ".[examples]"
	touch "$@"

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet -c constraints.txt -e ".[openmpi,dev]"
	touch "$@"

PYTHON ?= python3
BIN := .venv/bin

# On Linux, torch's usual build brings several gigabytes of CUDA libraries. So a machine without an NVIDIA GPU gets the
# CPU build from PyTorch's own index, unless pip is configured to use other sources, such as a mirror.
# `make setup TORCH_INDEX=` always takes the usual build.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
define install_cpu_torch
if [ -n "$(TORCH_INDEX)" ] && [ "$$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 \
	&& ! $(1)/pip config list | grep -E '\.(index-url|extra-index-url|find-links|no-index)=' >/dev/null; then \
	$(1)/pip install --quiet --no-deps --retries 0 --timeout 15 --index-url "$(TORCH_INDEX)" --constraint constraints.txt torch \
		|| echo "The CPU build of torch could not be installed. Installing the usual, larger build instead."; \
fi
endef

.PHONY: setup demo site docs browser test format benchmark benchmark-contexts gpu-check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c "import sys; sys.exit('cfbench needs Python 3.11 or newer. Try: make PYTHON=python3.11' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv .venv
	@$(call install_cpu_torch,$(BIN))
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/cfbench evaluate --task demo --profile quick --method attnlrp,erasure,gradnorm2,gradinp --strategy neutral --output results/demo-run
	$(BIN)/cfbench leaderboard results/demo-run --output site

site: setup
	$(BIN)/cfbench validate leaderboard/results --suite all
	$(BIN)/cfbench leaderboard leaderboard/results --output site --readme README.md
	$(BIN)/cfbench leaderboard leaderboard/results --output site --readme leaderboard/README.md

docs: setup
	$(BIN)/python docs/make_reference.py

# The pages' tests take any Chromium or Chrome that is installed, and otherwise Playwright's own.
browser: setup
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		$(BIN)/playwright install chromium-headless-shell || echo "No browser could be installed: the pages' tests will skip."

test: setup browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m compileall -q cfbench methods # once, for the many processes that the tests start
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# In an environment of its own, since the libraries that it compares with bring many packages.
benchmark: .venv-benchmark/.installed
	.venv-benchmark/bin/python -m benchmarks.speed $(OPTIONS)

benchmark-contexts: .venv-benchmark/.installed
	.venv-benchmark/bin/python -m benchmarks.long_contexts speed $(OPTIONS)

.venv-benchmark/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-benchmark
	@$(call install_cpu_torch,.venv-benchmark/bin)
	.venv-benchmark/bin/pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	touch $@

# Needs no setup and no network: PYTHON is any Python with a CUDA build of torch. See docs/running.md.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(OPTIONS)

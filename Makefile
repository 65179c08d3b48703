PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo site browser test format benchmark

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c "import sys; sys.exit('cfbench needs Python 3.11 or newer. Try: make PYTHON=python3.11' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/cfbench evaluate --task demo --profile quick --method gradnorm2,gradinp,erasure,random --limit 50 --output results/demo-run
	$(BIN)/cfbench leaderboard results/demo-run --output site

site: setup
	$(BIN)/cfbench validate leaderboard/results --suite all
	$(BIN)/cfbench leaderboard leaderboard/results --output site --readme README.md

# The pages' tests take any Chromium or Chrome that is installed, and otherwise Playwright's own.
browser: setup
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		$(BIN)/playwright install chromium-headless-shell || echo "No browser could be installed: the pages' tests will skip."

test: setup browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# In an environment of its own, since the libraries that it compares with bring many packages.
benchmark: .venv-benchmark/.installed
	.venv-benchmark/bin/python -m benchmarks.speed $(OPTIONS)

.venv-benchmark/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-benchmark
	.venv-benchmark/bin/pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	touch $@

# Every target sets up what it needs in $(VENV). .ci/make_env.sh explains PYTHON and CUDA.
VENV ?= .venv
PROMPT ?= Why is the sky blue?
WORKERS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
BIN := $(VENV)/bin
# Work stealing keeps neighbouring tests, which share compiled code, on one worker.
PYTEST = $(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal
export PROMPT
# uv installs no bytecode. If Python could not keep it either, every start would take seconds more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint notebooks

demo: $(VENV)/.has-plot
	$(BIN)/pkvjax generate "$$PROMPT"

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The stored outputs are left as they are.
notebooks: $(VENV)/.has-dev
	ls notebooks/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" xargs -n 1 -P 2 jupyter-execute --timeout=600

$(VENV)/.has-%: pyproject.toml
	bash .ci/make_env.sh $(VENV) -e ".[$*]"
	@touch $@

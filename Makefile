# Every target sets up what it needs in $(VENV). scripts/make_env.sh explains PYTHON and CUDA.
VENV ?= .venv
PROMPT ?= Why is the sky blue?
BIN := $(VENV)/bin
export PROMPT
# uv installs no bytecode. If Python could not keep it either, every start would take seconds more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint notebooks

demo: $(VENV)/.has-plot
	$(BIN)/pkvjax generate "$$PROMPT"

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto -m "not slow" $(ARGS)

test-all: $(VENV)/.has-test
	$(BIN)/pytest -n auto $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The stored outputs are left as they are.
notebooks: $(VENV)/.has-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --timeout=900 notebooks/*.ipynb

$(VENV)/.has-%: pyproject.toml
	bash scripts/make_env.sh $(VENV) -e ".[$*]"
	@touch $@

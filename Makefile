# `make install` builds .venv, TensorFlow Federated included. It uses uv if that is on the PATH.
PYTHON ?= python3.11
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
TFF := tensorflow-federated==0.87.0

ifneq ($(shell command -v uv),)
NEW_VENV := uv venv --quiet --python 3.11 --seed .venv
# Without bytecode, importing TensorFlow takes three times as long.
PIP_INSTALL := uv pip install --quiet --compile-bytecode --python $(BIN)/python
else
NEW_VENV := $(PYTHON) -m venv .venv
PIP_INSTALL := $(BIN)/python -m pip install --quiet
endif

.PHONY: install run test test-all lint lock clean

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(NEW_VENV)
	$(PIP_INSTALL) --no-deps -r requirements.txt
	if [ "$$(uname -sm)" = "Linux x86_64" ]; then $(PIP_INSTALL) --no-deps $(TFF); fi
	$(PIP_INSTALL) --no-deps -e .
	$(BIN)/python -m compileall -q fedtrain
	touch $@

run: install
	$(BIN)/python -m fedtrain.main --backend=fedprox $(FLAGS)

test: install
	$(PYTEST) -m 'not slow' $(FLAGS)

# Adds the tests that start clusters, kill processes, train many runs, and run the manual and the
# experiments.
test-all: install
	$(PYTEST) $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Renews requirements.txt from pyproject.toml and TFF's requirements. Needs uv.
lock:
	$(PYTHON) -c "import runpy; print(*runpy.run_path('fedtrain/backends/federated/engines/tff_install.py')['REQUIREMENTS'], sep='\n')" \
	  | uv pip compile --quiet --python-version 3.11 --all-extras --no-header --no-annotate \
	    pyproject.toml - -o requirements.txt

clean:
	rm -rf .venv build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

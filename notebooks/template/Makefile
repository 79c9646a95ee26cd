PROFILE ?= paper

# Use the active environment if it has the library, and otherwise .venv, made on first use.
ifeq ($(shell python3 -P -c "import importlib.util as u; print(all(map(u.find_spec, ['fim_lib', 'pytest'])))"),True)
PYTHON := python3
else
PYTHON := .venv/bin/python
READY := .venv/.installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

export PROFILE
export JUPYTER_PREFER_ENV_PATH := 1

.PHONY: figures accept refresh reproduce test lab

figures: $(READY)  ## results/, and the figures and the report in reports/
	$(PYTHON) -m fim_lib.pipeline

accept: $(READY)  ## Say that a new version of the library changes no stored result
	FIM_MODE=$@ FIM_ACCEPT=all $(PYTHON) -m fim_lib.pipeline

refresh reproduce: $(READY)  ## Recompute the stale results, or everything
	FIM_MODE=$@ $(PYTHON) -m fim_lib.pipeline

test: $(READY)
	$(PYTHON) -m pytest tests

lab: $(READY)
	$(PYTHON) -m jupyterlab --ip=127.0.0.1 --allow-root

.venv/.installed: library.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install -q "$$(cat library.txt)" pytest
	touch $@

PROFILE ?= paper
CLUSTER ?=
ACCEPT ?=

# Use the active environment if it has what we need, and otherwise .venv, made on first use.
NEEDED := fim_lib torch papermill typst nbval ruff mypy xdist stable_baselines3 playwright distributed
SUITABLE := $(shell python3 -P -c "import importlib.util as u, pathlib as p; \
	print(all(map(u.find_spec, '$(NEEDED)'.split())) and \
	p.Path(u.find_spec('fim_lib').origin).parents[1].samefile('.'))" 2>/dev/null)
ifeq ($(SUITABLE),True)
PYTHON := python3
else
PYTHON := .venv/bin/python
READY := .venv/.installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

export PROFILE
export FIM_CLUSTER ?= $(CLUSTER)
export JUPYTER_PREFER_ENV_PATH := 1
PIPELINE := $(PYTHON) -m fim_lib.pipeline

.PHONY: figures accept refresh reproduce test lint bench lab new

figures: $(READY)  ## Draw every figure and the report, computing only what is not stored
	$(PIPELINE)

accept: $(READY)  ## Say that your edits to fim_lib change no stored result; each dataset records that
	FIM_MODE=$@ FIM_ACCEPT=all $(PIPELINE)

refresh reproduce: $(READY)  ## Recompute the stale results but the kinds in ACCEPT, or everything
	FIM_MODE=$@ FIM_ACCEPT="$(ACCEPT)" $(PIPELINE)

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test: lint  ## Everything is written to a scratch folder
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	export OMP_NUM_THREADS=1 FIM_CLUSTER= && \
	FIM_OUTPUT="$$scratch/smoke" PROFILE=smoke $(PIPELINE) && \
	FIM_OUTPUT="$$scratch/nbval" $(PYTHON) -m pytest -n logical --maxprocesses 8 --dist loadscope \
		--nbval --nbval-current-env tests notebooks/paper notebooks/ablations notebooks/studies

bench: $(READY)  ## About 20 minutes, on an otherwise idle machine
	$(PYTHON) -m pip install -q -c constraints.txt -e ".[bench]"
	mkdir -p reports/local
	$(PYTHON) -m papermill --cwd notebooks/benchmark --stdout-file /dev/stdout --no-progress-bar \
		notebooks/benchmark/benchmark.ipynb reports/local/benchmark.ipynb

lab: $(READY)  ## JupyterLab on localhost, with its token on; in a container one is often root
	$(PYTHON) -m jupyterlab --ip=127.0.0.1 --allow-root \
		--LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb

new:  ## Start a project of your own in DIR, which must not exist yet
	@test -n "$$DIR" || { echo "Say where, as in: make new DIR=../my_paper"; exit 1; }
	@mkdir -- "$$DIR" && cp -R notebooks/template/. "$$DIR" && pwd > "$$DIR/library.txt"
	@echo "Wrote $$DIR. Run make figures there."

.venv/.installed: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

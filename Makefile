PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
# The two FAISS packages share files, so one must be gone before the other comes. Each install brings faiss-cpu back.
KEEP_GPU_FAISS = @test ! -e .venv/gpu || { $(BIN)/python -m pip uninstall --quiet --yes faiss-cpu faiss-gpu && $(INSTALL) faiss-gpu; }
# On Linux, pip's torch brings gigabytes of CUDA. With no NVIDIA driver, and no mirror set for pip, uv fetches the CPU's.
TORCH_FOR_CPU = @test "$$(uname)" != Linux || command -v nvidia-smi >/dev/null \
	|| $(BIN)/python -m pip config list | grep -qE 'index|find-links' \
	|| { $(INSTALL) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python --torch-backend cpu --constraint constraints.txt torch; } \
	|| echo "Installing the usual torch instead"

.PHONY: demo test test-gpu drill lint install install-scoring install-gpu tagger scorer screen redactor affect ready benchmark

demo: install
	$(BIN)/reg tour

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2

test-gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu

# Needs root, iproute2 and SeaweedFS.
drill: .venv/installed-dev
	$(BIN)/pytest $(patsubst %,tests/test_%.py,cluster training ablation tuning serving llm) --drill --exitfirst --verbose -rP

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

install: .venv/installed

install-scoring: | $(BIN)/python
	$(INSTALL) --requirement scoring.txt
	$(INSTALL) --no-deps --editable .

install-gpu: install
	$(INSTALL) nvidia-cublas-cu12 faiss-gpu
	@touch .venv/gpu
	$(KEEP_GPU_FAISS)

# Rebuild the bundled models. EPITOME=FOLDER, DIALOGUES=FOLDER and EMOBANK=FILE use local copies of the corpora.
tagger: install
	$(BIN)/python recipes/make_tagger.py $(EPITOME:%=--epitome %) $(DIALOGUES:%=--dialogues %)

scorer: install
	$(BIN)/python recipes/make_scorer.py

ready: install
	$(BIN)/python recipes/make_ready.py

affect: install
	$(BIN)/python recipes/make_affect.py $(EMOBANK:%=--emobank %)

# DATA=FOLDER holds the public corpora, as recipes/README.md describes.
screen redactor: .venv/installed-dev
	$(BIN)/python recipes/make_$@.py $(DATA)

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/training.py $(DATA)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else "REG needs Python 3.11 to 3.14: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes the first time"
	$(TORCH_FOR_CPU)
	$(INSTALL) --editable .
	$(KEEP_GPU_FAISS)
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(TORCH_FOR_CPU)
	$(INSTALL) --editable '.[dev]'
	$(KEEP_GPU_FAISS)
	@touch .venv/installed $@

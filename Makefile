# uv finds or downloads the Python in .python-version. Where uv is not installed, pip puts it in .uv/.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
BIN = .venv/bin
SYNC = $(UV) sync --frozen --inexact --quiet

# The tests start many processes, each of which would otherwise compile Podium's own modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint docs lock install-base install-all

demo: install-base
	$(BIN)/python examples/demo.py

test: lint docs
	$(BIN)/pytest -n auto --dist loadfile

quick: lint
	$(BIN)/pytest -n auto --dist loadfile -m "not slow"

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install-all
	$(BIN)/mkdocs build

lock: | $(UV)
	$(UV) lock --upgrade

# XGBoost needs NCCL (200 MB) only to train on several GPUs.
install-base: | $(UV)
	$(SYNC) --no-install-package nvidia-nccl-cu13

install-all: | $(UV)
	$(SYNC) --all-extras

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

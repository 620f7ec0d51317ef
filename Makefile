PYTHON ?= python3
VENV := .venv
PYTEST_FLAGS ?=
CHAOS_FLAGS ?=
ROUNDS ?= 20
FUZZTIME ?= 30s
FUZZ_FLAGS ?=
BEDS := $(or $(MUSTER_TESTBEDS),$(HOME)/.cache/muster-testbeds)
GPU_PYTHON ?= $(or $(wildcard $(BEDS)/newest/bin/python),python3)
# The race detector needs a C compiler.
RACE = $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)
# `muster version` names the commit, wherever git can tell it.
STAMP = -buildvcs=$(shell git rev-parse HEAD >/dev/null 2>&1 && echo auto || echo false)

.PHONY: build dist api demo test test-gpu stress fuzz chaos torch-suite mpi4py-suite testbeds lint bench clean

build:
	CGO_ENABLED=0 go build $(STAMP) -o bin/muster ./cmd/muster
	[ "$$(go env CGO_ENABLED)" = 0 ] || go build -buildvcs=false -buildmode=c-shared -o python/muster/libmuster.so ./cmd/libmuster

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(VENV)/bin/python -m pip install --quiet --group dev
	touch $@

dist: $(VENV)/.ready
	for cpu in amd64 arm64; do \
		CGO_ENABLED=0 GOOS=linux GOARCH=$$cpu go build $(STAMP) -trimpath -ldflags='-s -w' \
			-o dist/muster-linux-$$cpu ./cmd/muster || exit; \
	done
	$(VENV)/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .

# Rewrites the lists of public names that the tests compare.
api: $(VENV)/.ready
	UPDATE_API=1 go test -count 1 -run AsListed . ./cmd/muster
	UPDATE_API=1 $(VENV)/bin/pytest --quiet test/test_api.py

demo: build $(VENV)/.ready
	PATH="$(CURDIR)/bin:$(CURDIR)/$(VENV)/bin:$$PATH" PYTHONPATH="$(CURDIR)/python" examples/demo.sh

test: $(VENV)/.ready
	go test $(RACE) -timeout 10m ./...
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

test-gpu: $(VENV)/.ready
	$(VENV)/bin/pytest -ra test/test_gpu.py --gpu-python "$(GPU_PYTHON)" $(PYTEST_FLAGS)

mpi4py-suite: $(VENV)/.ready
	$(VENV)/bin/pytest test/test_mpi4py_suite.py --all-of-mpi4py $(PYTEST_FLAGS)

stress: $(VENV)/.ready
	test/stress.sh $(ROUNDS)

fuzz:
	test/fuzz.sh $(FUZZTIME) $(FUZZ_FLAGS)

chaos: $(VENV)/.ready
	PYTHONPATH=test $(VENV)/bin/python -m chaos $(CHAOS_FLAGS)

torch-suite: $(VENV)/.ready
	TORCH_SUITE=all $(VENV)/bin/pytest test/test_torch_backend.py -k own_suite

testbeds:
	test/beds/install.sh

# golangci-lint caches findings with their paths, so a cache that checkouts share reports on the wrong one's files.
lint: $(VENV)/.ready
	PATH="$$PATH:$(BEDS)/lint/bin" GOLANGCI_LINT_CACHE="$(CURDIR)/.lint-cache" golangci-lint run
	GOOS=darwin go vet ./...
	GOARCH=arm64 go vet ./...
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

bench: build $(VENV)/.ready
	@test/beds/install.sh peers
	@$(VENV)/bin/python bench/launch.py
	@$(VENV)/bin/python bench/open_mpi.py
	@$(VENV)/bin/python bench/hook.py
	@$(VENV)/bin/python bench/warm.py
	@$(VENV)/bin/python bench/pool.py
	@go run ./bench/gopool
	@$(VENV)/bin/python bench/collectives.py
	@$(VENV)/bin/python bench/python_collectives.py
	@go run ./bench/connect
	@$(VENV)/bin/python bench/bridge.py
	@$(VENV)/bin/python bench/store.py
	@$(VENV)/bin/python bench/recovery.py
	@go run ./bench/scale

clean:
	rm -rf bin dist .lint-cache python/muster/libmuster.* $(VENV)

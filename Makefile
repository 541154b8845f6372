PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt

.PHONY: demo test check lint bench soak gpu

demo: .venv/plain
	$(BIN)/python examples/make_samples.py demo text
	$(BIN)/batchmill run t5-encode --save-dir demo/captions --model google/flan-t5-small \
		--ledger demo/ledger.sqlite
	@echo "The states are in demo/captions/t5. Run this again, and nothing is computed."

# Three at a time keep two cores busy, since many tests wait for their processes.
test:
	$(MAKE) -j 2 lint servers
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

QUICK := test_structure.py storage/test_readers.py storage/test_file_kinds.py \
	storage/test_direct_writes.py worker/test_batch_sizer.py worker/test_turns.py \
	db/test_row_types.py db/test_counters.py scheduler/test_staleness.py tasks/test_pixels.py

check:
	$(MAKE) -j 2 lint servers
	$(BIN)/pytest -n 3 --dist worksteal $(addprefix tests/,$(QUICK)) $(ARGS)

lint: .venv/full
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

bench: .venv/bench servers
	$(BIN)/python benchmarks/bench.py $(if $(DATA),--data $(DATA)) $(ARGS)
	$(BIN)/python benchmarks/chart.py

soak: .venv/full servers
	$(BIN)/python benchmarks/soak.py $(ARGS)

# This installs nothing, since machines with GPUs often have no network. It names what is missing.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(ARGS)

.PHONY: servers
servers:
	tests/install_servers.sh

.env:
	mkdir -p data
	umask 077; { \
		for name in POSTGRES REDIS FLOWER; do \
			echo "$${name}_PASSWORD=$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(16))')"; \
		done; \
		echo "HOST_UID=$$(id -u)"; echo "HOST_GID=$$(id -g)"; \
	} > $@

# pip installs torch, since it follows a machine's own pip settings; uv is quicker for the rest.
.venv/plain: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt uv torch
	$(INSTALL) -e .
	touch $@

.venv/full: .venv/plain
	$(INSTALL) -e ".[audio,images,dedupe,documents,translate,paddle,excel,s3,flower]" --group test
	touch $@

.venv/bench: .venv/full
	$(INSTALL) --group bench
	touch $@

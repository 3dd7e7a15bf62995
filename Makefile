PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?= --use_chat_template --prompt "Why is the sky blue?" --max_new_tokens 48 --no-ignore_eos \
	--warmup 1 --n_iterations 1 --stream
PYTEST_ARGS ?=
# Used only where Intel's build of torch is absent. An index of CPU builds saves gigabytes of CUDA.
TORCH ?= torch==2.13.0
TORCH_INDEX_URL ?=

.PHONY: install install-latest run lint test test-transformers test-gaudi test-latest test-hpu
.DELETE_ON_ERROR:

install: .venv/installed
install-latest: .venv-latest/installed

.venv/constraints.txt .venv-latest/constraints.txt:
	$(PYTHON) scripts/create_venv.py $(@D) --torch '$(TORCH)' --torch_index_url '$(TORCH_INDEX_URL)'

# peft 0.22 warns about transformers 4 on import, and 1.0 drops it.
.venv/installed: setup.cfg .venv/constraints.txt
	.venv/bin/python -m pip install --quiet -c .venv/constraints.txt -e '.[optimum,test]' 'peft<0.22'
	touch $@

.venv-latest/installed: setup.cfg .venv-latest/constraints.txt
	.venv-latest/bin/python -m pip install --quiet -c .venv-latest/constraints.txt \
		--upgrade -e '.[test]' 'transformers>=5'
	touch $@

run: install
	.venv/bin/python scripts/run_generation.py --model_name_or_path $(MODEL) $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# optimum-habana patches transformers for the whole process, so each setting is a pytest run of its
# own. They run side by side, and each prints its output in one piece when it ends.
test: install install-latest
	@OMP_NUM_THREADS=1 $(MAKE) --no-print-directory --keep-going --jobs=3 --output-sync=target \
		test-transformers test-gaudi test-latest

DEVICE = cpu
PYTEST = -m pytest -q --device $(DEVICE) -o cache_dir=.pytest_cache/$@ $(PYTEST_ARGS)

# The emulator does not depend on the model classes, so one run covers it. The command line runs once
# per transformers version.
test-transformers: install
	.venv/bin/python $(PYTEST) --classes transformers --ignore tests/cli

test-gaudi: install
	.venv/bin/python $(PYTEST) --classes gaudi --ignore tests/emulator

test-latest: install-latest
	.venv-latest/bin/python $(PYTEST) --classes transformers --ignore tests/emulator

# One run at a time: a process holds its card until it exits.
test-hpu: install install-latest
	@$(MAKE) --no-print-directory --keep-going --jobs=1 DEVICE=hpu test-transformers test-gaudi test-latest
	.venv/bin/python scripts/run_generation.py --model_name_or_path $(MODEL) --device hpu --bf16 \
		--batch_size 8 --show_graphs_count --output_dir reports/hpu

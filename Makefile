PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?= --use_chat_template --prompt "Why is the sky blue?" --max_new_tokens 48 --no-ignore_eos \
	--warmup 1 --n_iterations 1 --stream
PYTEST_ARGS ?=
BENCH_ARGS ?=
# Used only where Intel's build of torch is absent. An index of CPU builds saves gigabytes of CUDA.
TORCH ?= torch==2.13.0
TORCH_INDEX_URL ?=

.PHONY: install install-latest run lint test test-transformers test-gaudi test-latest test-eager \
	test-gaudi-parity test-gaudi-rest test-eager-gaudi test-eager-latest test-slow models-table test-hpu doctor compare bench calibrate modelled
.DELETE_ON_ERROR:

install: .venv/installed
install-latest: .venv-latest/installed

.venv/constraints.txt .venv-latest/constraints.txt:
	$(PYTHON) scripts/create_venv.py $(@D) --torch '$(TORCH)' --torch_index_url '$(TORCH_INDEX_URL)'

# peft 0.22 warns about transformers 4 on import, and 1.0 drops it.
.venv/installed: setup.cfg .venv/constraints.txt
	.venv/bin/python -m pip install --quiet -c .venv/constraints.txt -e '.[bench,optimum,serve,test]' 'peft<0.22'
	touch $@

# lm-eval is in this stack only, to save time.
.venv-latest/installed: setup.cfg .venv-latest/constraints.txt
	.venv-latest/bin/python -m pip install --quiet -c .venv-latest/constraints.txt \
		--upgrade -e '.[eval,serve,test]' 'transformers>=5'
	touch $@

run: install
	.venv/bin/python scripts/run_generation.py --model_name_or_path $(MODEL) $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# `make test` runs each of these in another setting, and `make test-slow` repeats them in this one.
STOCK_REPEATS = tests/cli tests/server tests/generation tests/hpu tests/ranks \
	tests/quantization/test_perplexity.py tests/work/test_loading.py \
	$(patsubst %,tests/engine/test_%.py,paging scheduler lora model_changes) \
	$(patsubst %,tests/parity/test_%.py,beams turns whisper delegated images real_models options kernels)
GAUDI_REPEATS = tests/parity/test_real_models.py
LATEST_REPEATS = tests/runtime tests/engine/test_engine.py tests/engine/test_structured.py tests/work/test_large_models.py \
	tests/estimate/test_real_sizes.py tests/estimate/test_counts.py
EAGER_IN_CI = $(filter-out %/test_faulty_card.py,$(wildcard tests/hpu/test_*.py)) \
	tests/hpu/test_faulty_card.py::test_stale_replays_end_all_graphs \
	tests/emulator/test_collectives.py tests/emulator/test_fp8.py tests/emulator/test_reported_forms.py \
	tests/engine/test_model_changes.py::test_every_answer_is_stocks_for_the_model_as_it_was[1] \
	tests/engine/test_paging.py::test_a_short_run_of_random_traffic_equals_solo_runs \
	tests/ranks/test_engine.py::test_random_traffic_in_a_tiny_pool_equals_solo_runs[2-odd]
EAGER_SWEEPS = tests/models/test_kinds.py tests/engine/test_paging.py tests/engine/test_model_changes.py tests/hpu
EAGER_REPEATS = tests/generation/test_users_code.py tests/engine/test_model_changes.py tests/quantization tests/ranks/test_engine.py

# The Gaudi job's own steps, on the emulator, so that they cannot rot. They run side by side there.
test: install install-latest
	@OMP_NUM_THREADS=1 $(MAKE) --no-print-directory test-hpu DEVICE=cpu JOBS=2 EAGER_TESTS='$(EAGER_IN_CI)' \
		STOCK_IGNORED='$(STOCK_REPEATS)' GAUDI_IGNORED='$(GAUDI_REPEATS)' LATEST_IGNORED='$(LATEST_REPEATS)' \
		LOAD='--batch_size 2 --max_new_tokens 4 --n_iterations 1'

DEVICE = hpu
# One at a time: a process holds its card until it exits.
JOBS = 1
LOAD = --batch_size 8
EAGER_TESTS = tests/hpu tests/parity tests/engine tests/quantization
REPORTS = reports/$(DEVICE)

# The variable turns every fallback to the CPU into an error.
test-hpu: install install-latest
	@PT_HPU_PLACE_ON_CPU=none $(MAKE) --no-print-directory --keep-going --jobs=$(JOBS) --output-sync=target \
		doctor test-latest test-transformers test-gaudi test-eager compare

# One mode's failure must not cost the other's report.
doctor: install
	@mkdir -p $(REPORTS)
	status=0; for mode in lazy eager; do \
		.venv/bin/optimum-gen-hpu doctor --device $(DEVICE) --execution_mode $$mode --json \
			> $(REPORTS)/doctor-$$mode.json || status=1; \
	done; exit $$status

# optimum-habana patches transformers for the whole process, and a process has one mode, so each setting is
# a pytest run of its own.
PYTEST = -m pytest -q --device $(DEVICE) -o cache_dir=.pytest_cache/$@ --junitxml $(REPORTS)/$@.xml $(PYTEST_ARGS)

# The emulator does not depend on the model classes, so one run covers it, as one does the counts of work.
test-transformers: install
	.venv/bin/python $(PYTEST) --classes transformers $(STOCK_IGNORED:%=--ignore %)

# In two parts, so that neither core waits for the other at the end.
test-gaudi: test-gaudi-parity test-gaudi-rest

# optimum-habana's classes take a card's branches only for tensors that say hpu.
test-gaudi-parity: install
	.venv/bin/python $(PYTEST) --classes gaudi --as-card tests/parity $(GAUDI_IGNORED:%=--ignore %)

test-gaudi-rest: install
	.venv/bin/python $(PYTEST) --classes gaudi --ignore tests/emulator --ignore tests/parity

test-latest: install-latest
	.venv-latest/bin/python $(PYTEST) --classes transformers --ignore tests/emulator --ignore tests/work/test_counted_work.py \
		$(LATEST_IGNORED:%=--ignore %)

test-eager: test-eager-gaudi test-eager-latest

test-eager-gaudi: install
	.venv/bin/python $(PYTEST) --mode eager --classes gaudi tests/hpu

test-eager-latest: install-latest
	.venv-latest/bin/python $(PYTEST) --mode eager $(EAGER_TESTS)

# Long sweeps and repeats, which CI leaves out.
test-slow: DEVICE = cpu
test-slow: install install-latest
	.venv/bin/python $(PYTEST) -m slow
	.venv/bin/python $(PYTEST) -m slow --junitxml $(REPORTS)/$@-gaudi.xml --classes gaudi --as-card tests/parity
	.venv-latest/bin/python $(PYTEST) -m slow --junitxml $(REPORTS)/$@-latest.xml --ignore tests/emulator
	.venv/bin/python $(PYTEST) --junitxml $(REPORTS)/$@-repeats.xml $(STOCK_REPEATS)
	.venv/bin/python $(PYTEST) --junitxml $(REPORTS)/$@-gaudi-repeats.xml --classes gaudi --as-card $(GAUDI_REPEATS)
	.venv-latest/bin/python $(PYTEST) --junitxml $(REPORTS)/$@-latest-repeats.xml $(LATEST_REPEATS)
	.venv-latest/bin/python $(PYTEST) --junitxml $(REPORTS)/$@-eager-repeats.xml --mode eager $(EAGER_REPEATS)
	.venv/bin/python $(PYTEST) --junitxml $(REPORTS)/$@-eager.xml --mode eager -m '' $(EAGER_SWEEPS)
	.venv-latest/bin/python $(PYTEST) --junitxml $(REPORTS)/$@-eager-latest.xml --mode eager -m '' $(EAGER_SWEEPS)

# Rewrites the tables in docs/sweep.md, and fails if a model is admitted and wrong.
models-table: install install-latest
	.venv/bin/python -m tests.sweep
	.venv-latest/bin/python -m tests.sweep

compare: install
	.venv/bin/python scripts/run_generation.py --model_name_or_path $(MODEL) --device $(DEVICE) --bf16 $(LOAD) \
		--warmup 1 --show_graphs_count --output_dir $(REPORTS)
	.venv/bin/python scripts/compare_with_optimum_habana.py --model_name_or_path $(MODEL) --device $(DEVICE) \
		$(LOAD) --output_dir $(REPORTS)

# The two tables of docs/estimate.md, and the modelled figures and the chart of docs/performance.md.
calibrate: install
	.venv/bin/python scripts/estimates/calibrate.py

modelled: install
	.venv/bin/python scripts/estimates/modelled.py --chart docs/modelled.png

bench: install install-latest
	.venv/bin/optimum-gen-hpu bench --model $(MODEL) --latest_python .venv-latest/bin/python $(BENCH_ARGS)

"""The reader of prompt files, for `batch` and `run --dataset_name`. docs/batch.md has its rules."""

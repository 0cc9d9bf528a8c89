"""Ordinary pipelines, with only the import changed, on real data and published tokenizers.

Each is read for whole shuffled epochs at batch 32, after a check that both loaders give the same
batches, which also pays for analysis. Without workers the figure is the process's CPU time, of all
its threads. With two workers on each side it is wall time, and torch counts at the better of
persistent workers and new ones. "First epoch" is how much longer a new loader takes for its first
five batches than with `vectorize=False`.
"""

MODELS = {
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
}

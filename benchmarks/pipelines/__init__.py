"""Pipelines as tutorials and public repositories write them, chosen by how common they are.

The `pipelines` workload times them, and the tests check that they give torch's batches.
"""

from benchmarks.pipelines import arrays, huggingface, pictures, text
from benchmarks.pipelines.catalogue import PIPELINES, Pipeline
from benchmarks.pipelines.data import Data

__all__ = ["PIPELINES", "Data", "Pipeline", "arrays", "huggingface", "pictures", "text"]

"""Batches for Hugging Face models, and the Hugging Face trainers with batchline's loader."""

from typing import TYPE_CHECKING, Any

from batchline.torch.integrations.inputs import model_inputs

if TYPE_CHECKING:
    from batchline.torch.integrations.transformers import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer", "model_inputs"]


def __getattr__(name: str) -> Any:
    """Only the trainers need Accelerate, so they are imported when asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchline.torch.integrations import transformers

    return getattr(transformers, name)

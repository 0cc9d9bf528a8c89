"""The Hugging Face trainers, with batchline's loader."""

from batchline.torch.integrations.transformers import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]

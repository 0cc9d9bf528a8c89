"""The Hugging Face `Trainer`, with batchline's loader."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import accelerate
import torch
import transformers

from batchline.engine.loader import options_of, spec_of
from batchline.engine.streams import is_stream
from batchline.errors import warn
from batchline.torch.backend import collate
from batchline.torch.integrations.accelerate import Prepared, prepare
from batchline.torch.integrations.inputs import Inherited, ModelInputs, TokenizerPadding
from batchline.torch.integrations.packing import suited_to
from batchline.torch.integrations.resuming import Resume, save_position, saved_position
from batchline.torch.integrations.versions import ACCELERATE, TRANSFORMERS
from batchline.torch.loader import DataLoader, is_ours

_ORDERS = {"shuffle", "sampler", "batch_sampler"}
_HOOKS = (
    "Trainer._get_collator_with_removed_columns",
    "Trainer._get_dataloader",
    "Trainer._prepare_inputs",
    "Trainer._remove_unused_columns",
    "Trainer._save_rng_state",
)

ACCELERATE.require()
TRANSFORMERS.require(transformers, *_HOOKS)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose batches batchline makes, also after a resume.

    Training is seeded by `data_seed`, else `seed`, so a resumed run seeks to its step and gets the
    batches and augmentations of an unbroken one. Its order is not the stock Trainer's, but that of
    evaluation and prediction is.

    A batchline source needs no `data_collator`. Its batch, a dict, is gathered in one call and
    passed to the model: padded columns as their values, with an `attention_mask` and with -100 in
    the labels' padding, and `label` as `labels`. A `processing_class` does not change that, and
    lends its padding only to an `input_ids` that has the default, zeros on the right. A `Packed`
    is passed as by `model_inputs` with this model.

    Args:
        loader_options: Arguments for the training `DataLoader`, such as `batch_sampler`,
            `batch_transform` or `on_error`. They overrule the `TrainingArguments`.
        eval_loader_options: The same, for evaluation and prediction. Unless it names a
            `batch_transform`, or None, they use that of `loader_options`.
    """

    def __init__(
        self,
        *arguments: Any,
        loader_options: Mapping[str, Any] | None = None,
        eval_loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.loader_options = dict(loader_options or {})
        self.eval_loader_options = dict(eval_loader_options or {})
        if self.loader_options.get("seed", 0) is None:
            raise ValueError("loader_options cannot have seed=None: resuming needs a seed")
        super().__init__(*arguments, **options)
        self._lasting_loaders: dict[str | None, tuple[Any, Any]] = {}  # each after its dataset
        self._needless_collators: list[Any] = [transformers.default_data_collator, collate]
        if (arguments[2] if len(arguments) > 2 else options.get("data_collator")) is None:
            self._needless_collators.append(self.data_collator)  # what processing_class brings

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if (lasting := self._lasting_loaders.get(dataloader_key)) and lasting[0] is dataset:
            return lasting[1]
        args, given = self.args, self.loader_options if is_training else self._eval_options()
        options: dict[str, Any] = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
            "prefetch_factor": args.dataloader_prefetch_factor,
        }
        if is_training:
            options["seed"] = args.seed if args.data_seed is None else args.data_seed
        rows = dataset
        if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
            rows = self._remove_unused_columns(dataset, description)
            options["collate_fn"] = self.data_collator
        elif is_ours(dataset) and any(self.data_collator is x for x in self._needless_collators):
            given = given | {"batch_transform": self._model_inputs(given, description)}
        else:
            collator = self._get_collator_with_removed_columns(self.data_collator, description)
            options["collate_fn"] = collator
        if sampler_fn and not is_stream(rows) and not _ORDERS & given.keys():
            options |= _order_options(sampler_fn(rows))
        if "batch_sampler" not in options and "batch_sampler" not in given:
            options |= {"batch_size": batch_size, "drop_last": args.dataloader_drop_last}
        loader = prepare(self.accelerator, DataLoader(rows, **options | given))
        if dataloader_key is not None and args.dataloader_persistent_workers:
            self._lasting_loaders[dataloader_key] = dataset, loader
        return loader

    def _eval_options(self) -> dict[str, Any]:
        if self.args.world_size > 1:
            _check_gatherable(self.eval_loader_options)
        if (transform := self.loader_options.get("batch_transform")) is None:
            return self.eval_loader_options
        return {"batch_transform": Inherited(transform)} | self.eval_loader_options

    def _model_inputs(self, given: Mapping[str, Any], description: str) -> ModelInputs:
        wanted = padding = None
        if self.args.remove_unused_columns:
            removing: Any = self._get_collator_with_removed_columns(collate, description)
            wanted = removing.signature_columns
        tokenizer: Any = getattr(self.data_collator, "tokenizer", None)
        if (token := getattr(tokenizer, "pad_token_id", None)) is not None:
            padding = TokenizerPadding(token, tokenizer.padding_side)
        return ModelInputs(given.get("batch_transform"), wanted, padding)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return suited_to(self.model, super()._prepare_inputs(inputs))

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """As the stock Trainer's. A resume seeks to the checkpoint's step."""
        folder = resume_from_checkpoint or None
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self.add_callback(resuming := _Resuming(self, saved_position(folder)))
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            self.pop_callback(resuming)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """`dataloader` itself, whose next epoch will start after its first `num_batches`."""
        return _skip_first_batches(dataloader, num_batches)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        prepared = self.callback_handler.train_dataloader
        if _is_seeded(prepared) and self.args.should_save:
            rows = self.get_total_train_batch_size(self.args)
            sized = transformers.trainer_utils.has_length(prepared)
            save_position(prepared.base_dataloader, output_dir, rows, sized)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the batches and the options of our `Trainer`.

    A source with `Ragged` columns `input_ids` and `labels` needs no `data_collator`.
    """

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """As the stock Trainer's, which keeps the labels from the model to smooth them."""
        shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        withheld = "labels" in inputs and (self.label_smoother or self.compute_loss_func)
        if shift and withheld and "decoder_input_ids" not in inputs:
            inputs = {**inputs, "decoder_input_ids": shift(labels=inputs["labels"])}
        return super().compute_loss(model, inputs, *arguments, **options)


@dataclass(eq=False)
class _Resuming(transformers.TrainerCallback):
    """Hands a checkpoint's position to the training loader, whoever has made that."""

    trainer: Trainer
    saved: Mapping[str, Any]

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        prepared, saved = objects["train_dataloader"], self.saved
        if not _is_seeded(prepared):
            return
        prepared.resume = Resume(saved.get("epoch", 0), saved.get("batches"))
        if spec_of(prepared.base_dataloader).batching.shard.world_size == args.world_size:
            prepared.resume.state = saved.get("loader", {})  # else it is the first rank's alone
        rows = self.trainer.get_total_train_batch_size(args)
        if saved.get("rows_per_update", rows) != rows and not args.ignore_data_skip:
            warn(
                f"The checkpoint was saved with {saved['rows_per_update']} rows to an update, but "
                f"this run has {rows}. The Trainer goes by its step, so rows will be repeated or "
                "missed. Resume with the same batch size, gradient accumulation and number of "
                "processes."
            )


def _skip_first_batches(dataloader: Any, num_batches: int) -> Any:
    if not _is_seeded(dataloader):
        return accelerate.skip_first_batches(dataloader, num_batches)
    dataloader.resume.asked = num_batches
    return dataloader


# Older releases have no hook for this, and would read the resumed epoch with a stock loader.
if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    TRANSFORMERS.require(transformers, "trainer.skip_first_batches")
    vars(transformers.trainer)["skip_first_batches"] = _skip_first_batches


def _is_seeded(loader: Any) -> TypeGuard[Prepared]:
    """Whether it is ours, with a seed. A subclass may have made a loader of its own."""
    return isinstance(loader, Prepared) and options_of(loader.base_dataloader).seed is not None


def _check_gatherable(options: Mapping[str, Any]) -> None:
    if options.get("seed") is not None:
        option, harm = "seed=", "predictions would not be in the dataset's order"
    elif options.get("on_error") == "skip":
        option, harm = "on_error='skip'", "batches of unequal size cannot be gathered"
    else:
        return
    raise ValueError(
        f"eval_loader_options cannot have {option} on several processes, since {harm}. Leave it "
        "out, or evaluate on one process."
    )


def _order_options(sampler: Any) -> dict[str, Any]:
    """The loader's arguments for the sampler that the `TrainingArguments` ask for."""
    if type(sampler) is torch.utils.data.RandomSampler and not sampler.replacement:
        if len(sampler) == len(sampler.data_source):
            return {"shuffle": True}
    elif isinstance(sampler, getattr(transformers.trainer_pt_utils, "BatchRebalanceSampler", ())):
        return {"batch_sampler": sampler, "shard": (0, 1)}  # it gives each rank its own batches
    return {"sampler": sampler}

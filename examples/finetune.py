"""Fine-tune a small pretrained language model on chats, with loss on the assistant's turns only.

    python examples/finetune.py --output tuned                       # on made-up chats
    python examples/finetune.py --output tuned --data chats.jsonl    # on your own

Each record of the file has `messages`: a list of dicts with `role` and `content`. The made-up chats
teach the model to answer with a JSON list. The default model is Hugging Face's
SmolLM2-135M-Instruct (Apache 2.0), a download of 270 MB.

Chats are tokenised once and packed into rows. Stop the run at any time: the same command continues
from the last checkpoint, and ends with the same weights as an unbroken run.
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.optimization import Adafactor

import batchline as bl
from batchline.torch import DataLoader
from batchline.torch.transformers import model_inputs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_LOSS = -100
GROCERIES = ("apples", "beans", "bread", "cheese", "eggs", "milk", "onions", "rice", "salt", "tea")


def make_up_chats(path: Path, count: int = 60) -> Path:
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for _ in range(generator.randint(1, 3)):
                items = generator.sample(GROCERIES, generator.randint(1, 5))
                messages.append({"role": "user", "content": f"We need {' and '.join(items)}."})
                messages.append({"role": "assistant", "content": json.dumps(items)})
            print(json.dumps({"messages": messages}), file=file)
    return path


def encode(tokenizer: Any, length: int, chat: dict[str, Any]) -> dict[str, list[int]]:
    """The chat's first `length` tokens, with a label for those that the assistant writes."""
    tokens, messages = partial(tokenizer.apply_chat_template, return_dict=False), chat["messages"]
    ids = tokens(messages)
    labels = [NO_LOSS] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokens(messages[:turn], add_generation_prompt=True))
            so_far = tokens(messages[: turn + 1])
            if so_far != ids[: len(so_far)]:
                raise ValueError("this template rewrites earlier turns: give each chat one answer")
            labels[start : len(so_far)] = so_far[start:]
    return {"input_ids": ids[:length], "labels": labels[:length]}


def pack(chats: bl.Table, length: int) -> bl.Packed:
    return bl.Packed(chats["input_ids"], length, labels=chats["labels"], split=False)


def optimizer_for(model: PreTrainedModel, rate: float = 1e-4) -> Adafactor:
    """Adam would need twice the model's memory again."""
    return Adafactor(model.parameters(), rate, relative_step=False, scale_parameter=False)


def train_step(model: PreTrainedModel, optimizer: Adafactor, batch: Any) -> float:
    loss = model(**model_inputs(batch, model=model)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def mean_loss(model: PreTrainedModel, loader: DataLoader) -> float:
    """For each token that the assistant writes."""
    model.eval()
    total = count = 0
    for packs in loader:
        targets = int((packs.targets != NO_LOSS).sum())
        total += targets * model(**model_inputs(packs, model=model)).loss.item()
        count += targets
    return total / count


@torch.no_grad()
def answer(model: PreTrainedModel, tokenizer: Any, messages: list[dict[str, str]]) -> str:
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    ids = model.eval().generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def save(path: Path, parts: dict[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
    draft.replace(path)


def restore(path: Path, parts: dict[str, Any]) -> None:
    for name, state in torch.load(path, map_location="cpu", weights_only=True).items():
        parts[name].load_state_dict(state)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True, help="a folder to save to")
    parser.add_argument("--data", type=Path, help="a JSON or JSON Lines file of chats")
    parser.add_argument("--model", default=MODEL, help="a name or a folder, with a chat template")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=2, help="rows in a step")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--max-steps", type=int, help="save and stop after this many more steps")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    chats = bl.read(options.data or make_up_chats(options.output / "chats.jsonl"))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    stored = options.output / "tokens.arrow"
    bl.write(chats.map(partial(encode, tokenizer, options.length), rows=True), stored)
    answered = bl.read(stored).filter(lambda row: (row["labels"] != NO_LOSS).any(), rows=True)
    print(f"{len(answered):,} of {len(chats):,} chats have an answer in {options.length} tokens")
    train, valid = answered.split([0.9, 0.1])

    batches = partial(DataLoader, batch_size=options.batch_size, device=options.device)
    loader = batches(pack(train, options.length), shuffle=True, seed=0, return_step=True)
    held_out = batches(pack(valid, options.length))
    print(loader.dataset)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = optimizer_for(model.to(options.device), options.rate)
    checkpoint = options.output / "checkpoint.pt"
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        restore(checkpoint, parts)
    print(f"held-out loss before: {mean_loss(model, held_out):.3f}")

    model.train()
    steps = 0
    for epoch in range(loader.epoch, options.epochs):
        for packs, step in loader:
            torch.manual_seed(epoch * len(loader) + step.number)  # so that dropout resumes too
            started = time.perf_counter()
            loss = train_step(model, optimizer, packs)
            speed = int((packs.segments > 0).sum()) / (time.perf_counter() - started)
            place = f"epoch {epoch + 1}, step {step.number + 1} of {len(loader)}"
            print(f"{place}: loss {loss:.3f}, {speed:,.0f} tokens/s", flush=True)
            steps += 1
            if steps == options.max_steps or steps % options.save_every == 0:
                save(checkpoint, parts)
            if steps == options.max_steps:
                return

    save(checkpoint, parts)
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    print(f"held-out loss after: {mean_loss(model, held_out):.3f}")
    messages = chats[valid.indices[0]]["messages"]
    question = messages[: [message["role"] for message in messages].index("assistant")]
    print(f"> {question[-1]['content']}\n{answer(model, tokenizer, question)}")


if __name__ == "__main__":
    main()

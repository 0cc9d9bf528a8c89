"""The order of one source that is shuffled by blocks, and that of a mixture."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from batchline.blocks import Blocks, check_room
from batchline.order import Order, Plan, Position, check_cursor, refusal
from batchline.ordering.dealing import Strand, StrandPlan
from batchline.ordering.laps import MAX_RUNS, AtHand, InOrder, Lap, Runs, Spread, typical_size
from batchline.ordering.quotas import Quotas
from batchline.seeding import derive_key

_MIXTURE = "a mixture, version 1"
_FEWEST_RUNS = 16  # of a light source


class Part(NamedTuple):
    """All that an order knows of a source.

    Attributes:
        settings: How it cuts its data into rows.
        first_block: The dataset's number for the first of its `blocks`.
        max_runs: None if it is not shuffled.
    """

    name: str
    size: int
    blocks: Blocks | None
    settings: Sequence[str] = ()
    first_block: int = 0
    max_runs: int | None = MAX_RUNS

    def lap(self, seed: int, sources: int, number: int) -> Lap:
        key = derive_key(seed, self.name, number, "lap")
        if self.blocks is None:
            return AtHand(self.size, key if self.max_runs else None)
        if self.max_runs is None:
            return InOrder(self.blocks, 1 / sources)
        return Runs(self.blocks, Spread.of(self.blocks, self.max_runs), key, number * self.size)

    def room(self, blocks: Blocks, share: float) -> float:
        if self.max_runs is None:
            return 2 * typical_size(blocks)
        return Spread.of(blocks, self.max_runs).room(blocks, share)

    def describe(self) -> str:
        text = "rows in order" if self.max_runs is None else "shuffled rows"
        if self.blocks and self.max_runs:
            text = f"rows shuffled by blocks (version 1, {Spread.of(self.blocks, self.max_runs)})"
        files = [f"of the files {self.blocks.digest}"] if self.blocks else []
        return " ".join([text, *files, *(f"with {setting}" for setting in self.settings)])


class _Strands(Order):
    """Each epoch is the next `count` positions of a mixture."""

    foresees = True

    def __init__(self, parts: Sequence[Part], quotas: Quotas, count: int) -> None:
        self._parts, self._quotas, self._count = parts, quotas, count

    def __len__(self) -> int:
        return self._count

    def plan(self, seed: int, at: Position) -> Plan:
        strands, first_row = [], 0
        for part in self._parts:
            lap = partial(part.lap, seed, len(self._parts))
            strands.append(Strand(part.size, lap, first_row, part.first_block))
            first_row += part.size
        return StrandPlan(self._count, at.epoch * self._count, self._quotas, strands)

    def check_room(self, share: float) -> None:
        needs = {x.name: (x.blocks, x.room(x.blocks, share)) for x in self._parts if x.blocks}
        for names in dict.fromkeys(map(tuple, self._quotas.weights.values())):
            check_room(needs[name] for name in names if name in needs)


class BlockOrder(_Strands):
    """Each of a source's rows once an epoch, shuffled by blocks."""

    def __init__(self, blocks: Blocks) -> None:
        part = Part("", int(blocks.counts.sum()), blocks)
        super().__init__([part], Quotas([""], {0: {"": 1}}), part.size)
        self._description = part.describe()

    def describe(self) -> str:
        return self._description


class MixOrder(_Strands):
    """A state holds only the past: the stages that have begun, and the sources that they name."""

    def __init__(self, parts: Sequence[Part], quotas: Quotas, count: int, shuffle: bool) -> None:
        runs = [_max_runs(part.name, quotas) if shuffle else None for part in parts]
        parts = [part._replace(max_runs=most) for part, most in zip(parts, runs, strict=True)]
        super().__init__(parts, quotas, count)

    def describe(self) -> str:
        return _MIXTURE

    def marks(self, seed: int, at: Position) -> Mapping[str, Any]:
        # One string, since some checkpointers need a nested dict to have the same keys each time.
        return {"mixture": json.dumps(self._past(at.epoch * len(self) + at.cursor))}

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if state["order"] != _MIXTURE:
            return state
        try:
            saved = json.loads(state["mixture"])
            stages, sources = dict(saved["stages"]), dict(saved["sources"])
            position = state["epoch"] * state["length"] + state["cursor"]
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"cannot resume: the state is damaged: mixture={state.get('mixture')!r:.80}"
            ) from None
        check_cursor(state["cursor"], state["length"])
        past, refuse = self._past(position), partial(refusal, state["epoch"])
        for start in {**stages, **past["stages"]}:
            if (was := stages.get(start)) != (now := past["stages"].get(start)):
                raise refuse(
                    f"at row {position:,}, with {_stage(was)} at row {start}, but this Mix has "
                    f"{_stage(now)} there",
                    f"weights up to row {position:,}",
                )
        for name, now in past["sources"].items():
            if (was := sources.get(name)) != now:
                raise refuse(f"with {was} as {name!r}, but this Mix has {now}", "source")
        epoch, cursor = divmod(position, len(self))
        kept = {key: value for key, value in state.items() if key != "settings"}  # checked above
        return kept | {"epoch": epoch, "cursor": cursor, "length": len(self)}

    def _past(self, position: int) -> dict[str, dict[str, Any]]:
        stages = {str(at): x for at, x in self._quotas.weights.items() if at < position}
        names = sorted({name for stage in stages.values() for name in stage})
        return {"stages": stages, "sources": {name: self._descriptions[name] for name in names}}

    @cached_property
    def _descriptions(self) -> dict[str, str]:
        return {part.name: f"{part.size:,} {part.describe()}" for part in self._parts}


def _max_runs(name: str, quotas: Quotas) -> int:
    """Fewer for a light source, whose blocks stay open long. No later stage can change this."""
    stage = next((stage for stage in quotas.weights.values() if name in stage), {name: 1})
    wanted = -(-4 * MAX_RUNS * stage[name] // sum(stage.values()))
    return min(max(1 << (wanted - 1).bit_length(), _FEWEST_RUNS), MAX_RUNS)


def _stage(weights: object) -> str:
    return "no new stage" if weights is None else f"the weights {weights}"

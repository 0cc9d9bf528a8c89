"""The one change that would help a loader most. Each has a test that follows it."""

from math import ceil

from batchline.blocks import Transfers
from batchline.diagnostics.findings import Findings
from batchline.diagnostics.outline import Outline
from batchline.diagnostics.stopwatch import COLLATING, READING, SAMPLING, TRANSFORMING, Stage, total

_WORTHY_WAITING = 0.1  # of the loop
_WORTHY_PADDING = 0.2
_WORTHY_GAIN = 0.15  # of the loop's time, for more workers
_WORKER_WORTHY_S = 2e-3  # a quicker batch costs about as much to hand over as to make
_CHEAP_SAMPLES_S = 5e-4
_MOSTLY_FIXED_S = 2e-4
_SPARE = 1.2  # times the workers that would just keep up
_MOST_WORKERS = 64
_MOST_AT_FIRST = 16  # a disk or a server has its limits, so they are raised in steps


def advise(findings: Findings, outline: Outline | None) -> str:
    stages = findings.stages
    sampling = stages.pop(SAMPLING, Stage()).seconds
    made, wait, step = total(stages.values()), findings.wait, findings.step
    share = wait / (wait + step) if wait else 0.0
    if findings.padding.share > max(_WORTHY_PADDING, share) and (advice := _on_padding(findings)):
        return advice
    if (overall := findings.waiting_seconds / (findings.loop_seconds or 1)) < _WORTHY_WAITING:
        return f"Nothing to tune: a faster loader could save at most {overall:.1%}."
    if _restarts_are_dear(findings, made):
        return "Workers are started anew for each epoch. Try persistent_workers=True."
    if not made.seconds:
        return "The loop waits for data. Run an epoch, to see where the time goes."
    if findings.batches == findings.starts:
        return "Too few batches to judge by: an epoch's first is always slow."
    if share < _WORTHY_WAITING:
        return f"Nothing to tune: after an epoch's first batch, the loop waits {share:.1%}."
    if sampling > wait / 2:
        return (
            "The loop waits for the sampler, which workers do not run. Have it work out the "
            "epoch's indices all at once."
        )
    if findings.setting.workers and wait > 1.5 * made.seconds + sampling:
        return "The loop waits longer for a batch than one takes to make. Try num_workers=0."
    return (
        _on_one_reader(findings, stages)
        or _on_workers(findings, made)
        or _on_less_work(findings, stages, outline)
    )


def on_transfers(transfers: Transfers, share: float) -> str | None:
    """`share` is that of the loop's time which went on waiting for blocks."""
    if share < _WORTHY_WAITING:
        return None
    if transfers.refetches > transfers.blocks / 10:
        return "The loop waits for blocks that the cache once held. Raise cache_limit."
    return (
        "The loop waits for blocks to be fetched. Cached ones are not fetched again, so give "
        "cache_limit room for the data, or read fewer columns."
    )


def _on_padding(findings: Findings) -> str | None:
    padding, setting = findings.padding, findings.setting
    remedies = []
    if padding.width and padding.has_slack:
        remedies.append(f"pad each batch only to its longest row, not to {padding.width:,}")
    if padding.is_uneven and setting.stream:
        remedies.append("have the stream sort a few thousand rows at a time by length")
    elif padding.is_uneven and not setting.bucketed:
        remedies.append(
            "pass batch_sampler=batchline.BucketSampler(lengths, "
            f"max_batch_size={padding.rows or '...'}) in place of batch_size and shuffle"
        )
    if not remedies:
        return None
    return (
        f"{padding.share:.0%} of what the model reads is padding. To remove most of it, "
        f"{', and '.join(remedies)}."
    )


def _restarts_are_dear(findings: Findings, made: Stage) -> bool:
    setting = findings.setting
    if setting.persistent or setting.executor in ("inline", "threads") or findings.starts < 2:
        return False
    restart = findings.restarting_seconds / (findings.starts - 1) - made.seconds
    batches = findings.batches / findings.starts
    waits, steps = (batches - 1) * findings.wait, batches * findings.step
    return restart > max(waits, _WORTHY_WAITING * (restart + waits + steps))


def _on_one_reader(findings: Findings, stages: dict[str, Stage]) -> str | None:
    setting, transform = findings.setting, stages.get(TRANSFORMING, Stage()).seconds
    reading = total(stages.values()).seconds - transform
    shared = transform / (setting.workers or 1)
    if not setting.one_reader or reading < max(shared, _WORKER_WORTHY_S):
        return None
    if not setting.workers and reading < findings.step:
        return None  # one worker keeps up
    return (
        "A stream has one reader, however many workers there are. Have it yield only what a row is "
        "made from, and do the slow work in batch_transform, with "
        f"num_workers={max(setting.workers, setting.cores, 2)} to share it."
    )


def _on_workers(findings: Findings, made: Stage) -> str | None:
    setting = findings.setting
    workers, on_threads = setting.workers, setting.executor == "threads"
    if not workers and made.seconds < _WORKER_WORTHY_S:
        return None
    is_idle = made.waiting > made.computing
    shares_gil = on_threads and setting.holds_gil
    if shares_gil and workers > 1 and setting.cores > 1:
        # The GIL lets one thread run, and the others seem to wait. So one core's worth is its sign.
        running = workers * (made.computing + min(made.queued, made.computing)) / made.seconds
        if running > 0.6 and made.waiting > 0.3 * made.seconds:
            return "The threads seem to be waiting for the GIL. Try executor='processes'."
    count = _useful_workers(findings, made, 1 if shares_gil and is_idle else setting.cores)
    if count <= workers:
        return None
    options = f"num_workers={count}"
    if setting.pure and not workers and not is_idle:
        options += ", executor='threads'"
    elif setting.bypassed or (setting.pure and not workers) or (shares_gil and not is_idle):
        options += ", executor='processes'"  # "auto" would start none, or threads may not scale
    advice = f"Making a batch is mostly {'waiting' if is_idle else 'computing'}. Try {options}"
    if setting.stream and not setting.one_reader:
        advice += ", if the stream divides itself by get_worker_info()"
    if setting.executor == "ray":
        return f"{advice}, if the cluster has room for them."
    if count > setting.cores:
        return f"{advice}: a worker that waits needs no core."
    return f"{advice}."


def _useful_workers(findings: Findings, made: Stage, cores: int) -> int:
    """How many would keep up with the loop, as far as there are cores. 0 if that gains little."""
    setting, step = findings.setting, findings.step
    most = min(max(_MOST_AT_FIRST, 2 * setting.workers, cores), max(_MOST_WORKERS, cores))
    if setting.executor == "ray":  # whose cores are not known here
        most = cores = 2 * setting.workers
    elif made.computing > made.waiting and made.queued > made.computing / 2:
        return 0  # the machine is full already
    alone = made.cpu + made.waiting  # the time that a worker takes, with one core to itself
    fitting, needed = cores * alone / max(made.cpu, 1e-9), _SPARE * alone / max(step, 1e-9)
    count = min(most, round(fitting), ceil(needed))
    pace = max(step, alone / max(count, 1), made.cpu / cores)
    return count if pace < (1 - _WORTHY_GAIN) * (step + findings.wait) else 0


def _on_less_work(findings: Findings, stages: dict[str, Stage], outline: Outline | None) -> str:
    setting, made = findings.setting, total(stages.values())
    name, dearest = max(stages.items(), key=lambda item: item[1].computing + item[1].waiting)
    # Workers that have no core left may seem to wait: for the GIL, or outside Linux for a core.
    is_full = (setting.workers or 1) * made.cpu > 0.6 * setting.cores * made.seconds
    if made.waiting > made.computing and not is_full:
        if name == READING and setting.singly:
            return (
                "Reading mostly waits. Fetch all of a batch's samples in one request, in a method "
                "__getitems__(indices) of the dataset."
            )
    elif name == READING and outline and outline.each_sample:
        line = outline.each_sample[0]
        return f"{line.where} runs for each sample. {line.hint}"
    elif name in (READING, COLLATING) and not setting.stream and made.cpu < _CHEAP_SAMPLES_S:
        return (
            "Samples are cheap, so Python is the cost. Put the data in a batchline.Table, with no "
            "collate_fn."
        )
    if made.computing + made.waiting < _MOSTLY_FIXED_S:
        return "Batches are so small that their fixed cost counts. Try a larger batch_size."
    if setting.pure:
        return "Nothing to tune: loading is only copying, and more workers would gain little."
    advice = (
        f"{name.capitalize()} takes {dearest.seconds / made.seconds:.0%} of a batch's making. Do "
        "whatever part of it is the same in every epoch once, before training."
    )
    is_full = is_full or made.queued > made.computing / 2
    if is_full and made.cpu > _WORKER_WORTHY_S and setting.executor != "ray":
        advice += " Every core is busy: for more, use a cluster with batchline.RayExecutor."
    return advice

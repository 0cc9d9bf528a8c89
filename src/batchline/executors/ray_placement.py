"""Finding room for actors that are started from inside a placement group.

Ray Tune runs each trial in a group that captures its child actors, and that has as a rule just the
room that the trial itself takes. Left to Ray, an actor would wait there for ever.
"""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

_SETTLING_S = 1.0  # Ray's figures lag, and the last epoch's actors may only just have been stopped
_OUTSIDE = {"scheduling_strategy": "DEFAULT"}


def capturing_group(options: Mapping[str, Any]) -> Any:
    """The placement group that Ray would put actors with these options in, unasked. Or None."""
    import ray

    group = None if "scheduling_strategy" in options else ray.util.get_current_placement_group()
    captures = group and ray.get_runtime_context().should_capture_child_tasks_in_placement_group
    return group if captures else None


def find_room(group: Any, options: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The options to override for each of `count` actors.

    They go in `group` while that has room, and then elsewhere in the cluster. The rest reserve no
    CPUs, since the other trials may hold them all for as long as this one waits.
    """
    import ray

    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    asked = {name: options.get(option) for name, option in named.items()}
    needs = {name: n for name, n in {**asked, **options.get("resources", {})}.items() if n}

    def room(resources: Mapping[str, float]) -> int:
        return min([count, *(int(resources.get(name, 0) / n + 1e-6) for name, n in needs.items())])

    bundles = group.bundle_specs
    spare: Counter[str] = sum(map(Counter, bundles), Counter())
    spare -= Counter(ray.get_runtime_context().get_assigned_resources())  # type: ignore[no-untyped-call]
    most_inside = room(spare) if any(map(room, bundles)) else 0
    deadline = time.monotonic() + _SETTLING_S
    while True:
        free = ray.available_resources()
        unused = {name: free.get(f"{name}_group_{group.id.hex()}", 0) for name in needs}
        inside = min(most_inside, room(unused))
        outside = min(count - inside, room(free))
        if (inside == most_inside and inside + outside == count) or time.monotonic() > deadline:
            break
        time.sleep(_SETTLING_S / 10)
    sharing = {"num_cpus": 0} if needs.keys() == {"CPU"} else _OUTSIDE
    return [{}] * inside + [_OUTSIDE] * outside + [sharing] * (count - inside - outside)

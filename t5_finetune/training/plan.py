"""Chooses how an update is divided into passes, so that each pass fits on the fullest device."""

import math
from collections.abc import Iterator
from functools import partial

from t5_finetune.engines.base import Engine, OutOfMemory, Stepper
from t5_finetune.feed.layout import empty_batch
from t5_finetune.feed.planner import Planner, Workload
from t5_finetune.training.memory import MemoryNeeds, gigabytes


def _numbers_of_passes(examples: int, least: int) -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on from `least`, until a pass has one of a replica's `examples`."""
    usual = sorted(base * 2**power for base in (1, 3) for power in range(examples.bit_length()))
    yield from (passes for passes in usual if least <= passes < examples)
    yield max(examples, least)


def _number_of_shapes(steps: int | None, on_gpu: bool) -> int:
    """Each further shape takes padding off every update, and takes a compilation, which a short run cannot repay."""
    repaid_after = 10_000 if on_gpu else 150
    return 4 if steps is None else min(4, 1 + int(math.log(max(1, 3 * steps / repaid_after), 3)))


def _replicas(engine: Engine) -> int:
    return len(engine.devices) * (engine.cluster.size if engine.cluster else 1)


def _planner(workload: Workload, engine: Engine, passes: int) -> Planner:
    lengths, batch_size, steps, longest, is_balanced = workload
    shapes = _number_of_shapes(steps, engine.on_gpu)
    return Planner(lengths, batch_size, _replicas(engine), passes, shapes, longest, is_balanced)


def spare_bytes(workload: Workload, needs: MemoryNeeds) -> int:
    """What other work may take beside a pass. The pass counts twice, since that work may split the free memory."""
    engine = needs.engine
    shape = _planner(workload, engine, needs.settings.accumulate or 1).shapes[-1]
    return (needs.room() if engine.on_gpu else min(engine.free_bytes())) - 2 * needs.pass_bytes(shape)


def plan_passes(workload: Workload, needs: MemoryNeeds, stepper: Stepper) -> Planner:
    """With as few passes as fit, or as many as the user asked for. If one example is too much, say what would do."""
    engine, asked = needs.engine, needs.settings.accumulate
    examples = -(-workload.batch_size // _replicas(engine))
    cpu_room = 0 if engine.on_gpu else min(engine.free_bytes())
    correction = 1.0  # how far the guess has proved too low
    planner_for = partial(_planner, workload, engine)

    def room(planner: Planner) -> int:
        return needs.with_passes(planner.accumulate).room() if engine.on_gpu else cpu_room

    def seems_to_fit(planner: Planner) -> bool:
        return needs.pass_bytes(planner.shapes[-1]) * correction <= room(planner)

    def fits(planner: Planner) -> bool:
        nonlocal correction
        try:
            stepper.plan_sums(needs.with_passes(planner.accumulate).sums_dtype, planner.accumulate)
            stepper.compile_ahead(empty_batch(planner.shapes[-1], needs.config))
            if engine.on_gpu:  # the CPU has no failure that could be survived
                stepper.check_memory([empty_batch(shape, needs.config) for shape in reversed(planner.shapes)])
        except OutOfMemory as error:
            needed = max(error.needed or 0, 1.05 * room(planner))
            correction = max(correction, needed / needs.pass_bytes(planner.shapes[-1]))
            return False
        return True

    for passes in [asked] if asked else _numbers_of_passes(examples, 1):
        planner = planner_for(passes)
        if (asked or passes >= examples or seems_to_fit(planner)) and fits(planner):
            break
    else:
        if asked and asked < examples:
            needed, left = gigabytes(needs.pass_bytes(planner.shapes[-1]) * correction), gigabytes(room(planner))
            for passes in _numbers_of_passes(examples, asked + 1):
                if seems_to_fit(planner := planner_for(passes)):
                    raise OutOfMemory(
                        f"With --accumulate {asked}, a pass takes about {needed} of memory, and the fullest device "
                        f"has {left} beside the model. Leave that out, or give --accumulate {passes}."
                    )
        raise needs.refusal(planner.shapes[-1], correction)
    if engine.cluster:  # all workers must deal examples in the same way
        most = max(map(int, engine.cluster.gather(b"%d" % planner.accumulate)))
        if most != planner.accumulate and not fits(planner := planner_for(most)):
            raise needs.refusal(planner.shapes[-1], correction)
    return planner

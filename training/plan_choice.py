"""Chooses a run's plan: that of its checkpoint, or the fastest for the cluster as it is measured."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..errors import UserError
from ..planner.advice import on_fewer_nodes, remarks, what_is_short
from ..planner.cluster import Cluster
from ..planner.estimate import Estimate
from ..planner.layout import check_wishes, layouts
from ..planner.memory import state_bytes
from ..planner.plan import Plan, Wishes
from ..planner.search import fastest_plans, smallest_plan
from ..planner.wording import describe_measured, describe_plan, describe_prediction
from ..planner.workload import Tokens, Workload
from .job_plan import job_wishes
from .probe import measure
from .report import STATE_FILE
from .resume import Resumed, changed_keys
from .settings import PlanKeys, Settings
from .world import World

_KEYS_THAT_PLAN_ANEW = {*PlanKeys.model_fields, "bf16", "fp16", "pipeline_compression"} - {"ddp_timeout"}


def check_weights_fit(workload: Workload, cluster: Cluster, wishes: Wishes) -> None:
    """Before the data is read, which may have rows of any length."""
    least = replace(workload, step=[Tokens.of_sequences(1)], longest=1)
    if cluster.on_gpu and not _holds_its_state(_smallest(least, cluster, wishes)):
        raise _no_room(_smallest(workload, cluster, wishes), wishes)


def choose_plan(
    settings: Settings, world: World, workload: Workload, resumed: Resumed | None
) -> tuple[Plan, Sequence[str]]:
    """All ranks call it together, and get rank 0's plan and what to say of it."""
    control, nominal, wishes = world.control, world.cluster, job_wishes(settings)
    lines = []
    if resumed:
        saved = next(filter(None, control.gather(_saved_plan(resumed))), None)
        reason = _why_not_kept(saved, settings, workload, nominal, resumed)
        if reason is None:
            plan = Plan.from_json(saved)
            return plan, [describe_plan(plan), "This is the checkpoint's plan."]
        lines.append(f"Planning anew, as {reason}.")

    # A job that leaves no choice of layout should give the same bits at every start. So what bears on rounding, the
    # micro-batches and the order of ranks, then follows from nominal speeds, and only the schedule from measured ones.
    settled = None
    if len({(layout.tp, layout.pp) for layout in layouts(workload.architecture, nominal, wishes)}) == 1:
        settled = _best(workload, nominal, wishes)
    cluster = nominal
    if not settled or settled.nodes > 1:
        only_stages_cross = settled is not None and settled.candidate.routes.crossing == ["PP"]
        cluster = measure(world, settings.dtype, collectives_between=not only_stages_cross).applied_to(nominal)
        lines.append(describe_measured(cluster))

    decided = None
    with control.together():
        if control.rank == 0:
            chosen = settled if settled and cluster is nominal else _best(workload, cluster, _kept(wishes, settled))
            lines += [describe_plan(chosen.plan), *_about_memory(chosen, wishes, layout_is_given=bool(settled))]
            if cluster is not nominal:
                lines += [describe_prediction(chosen), *remarks(chosen, on_fewer_nodes(workload, cluster, wishes))]
            decided = [chosen.plan.to_json(), lines]
    values, lines = control.share(decided)
    return Plan.from_json(values), lines


def _best(workload: Workload, cluster: Cluster, wishes: Wishes) -> Estimate:
    return next(iter(fastest_plans(workload, cluster, wishes, 1)), None) or _smallest(workload, cluster, wishes)


def _smallest(workload: Workload, cluster: Cluster, wishes: Wishes) -> Estimate:
    check_wishes(workload.architecture, len(cluster.node_of_rank), wishes)
    smallest = smallest_plan(workload, cluster, wishes)
    assert smallest is not None
    return smallest


def _kept(wishes: Wishes, settled: Estimate | None) -> Wishes:
    if settled is None:
        return wishes
    plan = settled.plan
    return replace(wishes, micro_batch_tokens=plan.micro_batch_tokens, rank_order=plan.layout.rank_order)


def _about_memory(chosen: Estimate, wishes: Wishes, layout_is_given: bool) -> list[str]:
    """The estimate is for the longest rows, which a run may never meet. So a job's own layout is tried if it can be."""
    if chosen.fits:
        return []
    candidate = chosen.candidate
    beyond_doubt = any(peak > device.memory for peak, device in zip(chosen.peak_bytes, candidate.devices, strict=True))
    if candidate.cluster.on_gpu and (not _holds_its_state(chosen) or (beyond_doubt and not layout_is_given)):
        raise _no_room(chosen, wishes)
    return [f"Warning: memory will probably run out. {what_is_short(chosen, wishes)}"]


def _holds_its_state(estimate: Estimate) -> bool:
    candidate = estimate.candidate
    return all(state_bytes(candidate, stage) <= candidate.devices[stage.number].memory for stage in estimate.stages)


def _no_room(smallest: Estimate, wishes: Wishes) -> UserError:
    return UserError(f"No plan fits. {what_is_short(smallest, wishes)}")


def _saved_plan(resumed: Resumed) -> object:
    for folder in resumed.folders:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return Plan.from_json(json.loads((folder / STATE_FILE).read_bytes())["plan"]).to_json()
    return None


def _why_not_kept(
    saved: object, settings: Settings, workload: Workload, cluster: Cluster, resumed: Resumed
) -> str | None:
    if saved is None:
        return f"the checkpoint's {STATE_FILE} holds no plan that this version can use"
    plan = Plan.from_json(saved)
    if plan.node_of_rank != cluster.node_of_rank:
        return "the ranks or their nodes have changed"
    if changed := sorted(_KEYS_THAT_PLAN_ANEW & changed_keys(resumed, settings).keys()):
        return f"`{changed[0]}` has changed"
    try:
        wishes = Wishes(plan.layout.tp, plan.layout.pp, plan.layers_per_stage)
        check_wishes(workload.architecture, len(cluster.node_of_rank), wishes)
    except UserError:
        return f"the plan in the checkpoint's {STATE_FILE} is not for this model"
    return None if Estimate.of(workload, cluster, plan).fits else "the checkpoint's plan does not fit in this memory"

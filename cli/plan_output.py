"""What `shardline plan` prints. The fields of its JSON are documented, and stay."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..planner import units
from ..planner.cost.estimate import Estimate
from ..planner.cost.zero3 import Zero3
from ..planner.spec.cluster import Cluster
from ..training.rehearsal import Rehearsal

TABLE_WIDTH = 132
HEADINGS = (
    *("", "Nodes", "Between\nnodes", "Step", "Tokens/s", "Link bytes\na step"),
    *("GPU\nmemory", "Host\nmemory", "With a save in\nthe background"),
)


def layout_entry(estimate: Estimate) -> dict[str, Any]:
    layout, hosts = estimate.plan.layout, estimate.host_bytes_by_node.values()
    return {
        "tp": layout.tp,
        "pp": layout.pp,
        "dp": layout.dp,
        "nodes": estimate.nodes,
        "step_seconds": estimate.step_seconds,
        "peak_gpu_bytes": round(max(estimate.peak_bytes)),
        "link_bytes": round(estimate.link_bytes),
        "sent_bytes": round(estimate.sent_bytes),
        "host_bytes": round(max(host.needed for host in hosts)),
        "host_bytes_saving": round(max(map(sum, hosts))),
        "plan": estimate.plan.to_json(),
    }


def print_table(ranking: Sequence[Estimate], rival: Zero3, cluster: Cluster) -> None:
    tokens = ranking[0].candidate.workload.tokens
    table = Table(*(Column(name, justify="right" if name else "left") for name in HEADINGS), box=box.SIMPLE_HEAD)

    def speed(seconds: float, link_bytes: float) -> list[str]:
        return [units.seconds(seconds), f"{tokens / seconds:,.0f}", units.size(link_bytes) if link_bytes else ""]

    def cells(estimate: Estimate) -> tuple[str, ...]:
        entry = layout_entry(estimate)
        return (
            f"{estimate.plan.layout}{', offloading' * estimate.plan.offloads}",
            str(estimate.nodes),
            ", ".join(estimate.candidate.routes.crossing),
            *speed(estimate.step_seconds, estimate.link_bytes),
            *(units.gibibytes(entry[key]) for key in ("peak_gpu_bytes", "host_bytes", "host_bytes_saving")),
        )

    for row in dict.fromkeys(map(cells, ranking)):  # two orders of the ranks can come to the same
        table.add_row(*row)
    nodes = len(cluster.node_sizes)
    table.add_row("ZeRO-3, at best", str(nodes), "weights" * (nodes > 1), *speed(*rival))
    Console(width=TABLE_WIDTH, highlight=False).print(table)


def describe_rehearsal(rehearsal: Rehearsal) -> str:
    memory = ""
    if rehearsal.peak_gpu_bytes is not None:
        predicted = units.gibibytes(rehearsal.predicted_peak_gpu_bytes)
        host, predicted_host = map(units.gibibytes, (rehearsal.host_bytes, rehearsal.predicted_host_bytes))
        memory = f"{units.gibibytes(rehearsal.peak_gpu_bytes)} at the peak (predicted: {predicted}), "
        memory += f"{host} of host memory (predicted: {predicted_host}), and "
    return (
        f"Rehearsed rank {rehearsal.rank}, of stage {rehearsal.stage}, on this {rehearsal.device}: {memory}"
        f"{units.seconds(rehearsal.compute_seconds)} of compute a step "
        f"(predicted for it: {units.seconds(rehearsal.predicted_compute_seconds)}). The links and the other stages "
        f"are predicted to add {units.seconds(rehearsal.predicted_link_seconds)}."
    )

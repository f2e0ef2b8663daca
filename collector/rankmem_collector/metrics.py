"""The collector's state as Prometheus metrics. Series are made afresh at each scrape, so none outlives its subject."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from rankmem_collector.alerting.standing import owner_labels, standing_alerts
from rankmem_collector.analysis.risk import risks
from rankmem_collector.analysis.rules import imbalance
from rankmem_collector.analysis.tracks import CardTrack, RankTrack
from rankmem_collector.state import decode
from rankmem_collector.state.fleet import Fleet, Node
from rankmem_collector.state.job import Job
from rankmem_proto.v1 import machine_pb2

Labels = Mapping[str, object]


def _of_allocator(name: str) -> Callable[[CardTrack], float | None]:
    return lambda card: getattr(card.latest.allocator, name, None)


_RANK_ON_CARD: dict[str, tuple[str, Callable[[CardTrack], float | None]]] = {
    "allocated_bytes": ("Memory in live tensors.", _of_allocator("allocated_bytes")),
    "reserved_bytes": ("Memory held by torch's allocator, cache included.", _of_allocator("reserved_bytes")),
    "peak_allocated_bytes": ("The most ever allocated.", _of_allocator("peak_allocated_bytes")),
    "recent_peak_bytes": ("What the rank allocates at its peak now.", lambda card: card.recent_peak_bytes),
    "headroom_bytes": (
        "What the rank could still get at its recent peak.",
        lambda card: None if card.stray else card.headroom_bytes,
    ),
    "cap_bytes": ("The allocator's fraction cap.", _of_allocator("cap_bytes")),
    "non_torch_bytes": ("The rank's context, NCCL buffers and libraries.", lambda card: card.latest.non_torch_bytes),
    "process_bytes": ("All that NVML counts for the rank's process.", lambda card: card.latest.process_bytes),
    "stray_bytes": ("Contexts of the job's other processes on the card.", lambda card: card.latest.stray_bytes),
    "other_bytes": ("Memory of processes outside the job on the card.", lambda card: card.latest.other_bytes),
    "alloc_retries_total": ("Times that the allocator emptied its cache to go on.", _of_allocator("retries")),
}
_CARD = {
    "total_bytes": "The card's memory.",
    "used_bytes": "Memory in use, as nvidia-smi prints it.",
    "free_bytes": "Memory that a process could still take.",
    "driver_bytes": "The driver's own share.",
}
_ROLES = {machine_pb2.ROLE_RANK: "rank", machine_pb2.ROLE_STRAY: "stray", machine_pb2.ROLE_OTHER: "other"}
_NVML_STATES = ("ok", "absent", "failed", "stuck", "starting")


class _Families:
    """Leaves out unknown values and repeated series, either of which would spoil the whole scrape."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, dict[tuple[tuple[str, str], ...], float]]] = {}

    def add(self, name: str, help_text: str, labels: Labels, value: float | None) -> None:
        if value is not None:
            key = tuple((label, str(text)) for label, text in labels.items() if text not in (None, ""))
            self._families.setdefault(f"rankmem_{name}", (help_text, {}))[1][key] = value

    def __iter__(self) -> Iterator[Metric]:
        for name, (help_text, series) in self._families.items():
            family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, help_text)
            for labels, value in series.items():
                family.add_sample(name, dict(labels), value)
            yield family


def fleet_metrics(fleet: Fleet) -> list[Metric]:
    families = _Families()
    for name, node in fleet.nodes.items():
        age = fleet.clock() - node.heard_at
        families.add("node_sample_age_seconds", "Time since the node's last report.", {"node": name}, age)
        if not fleet.is_silent(name):
            _node(families, name, node)
    jobs = list(fleet.jobs())
    for job in jobs:
        _job(families, job, fleet)
    families.add("collector_jobs", "Live jobs.", {}, sum(job.ended_at is None for job in jobs))
    families.add("collector_nodes", "Nodes that have reported.", {}, len(fleet.nodes))
    return list(families)


def _node(out: _Families, name: str, node: Node) -> None:
    report, labels = node.report, {"node": name}
    for state in _NVML_STATES:
        is_current = report.cards.state == machine_pb2.NvmlState.Value(f"NVML_STATE_{state.upper()}")
        out.add("node_nvml_state", "1 for the state that NVML is in.", {**labels, "state": state}, is_current)
    out.add("node_probes", "Processes with a probe.", labels, sum(not rank.unprobed for rank in report.ranks))
    if report.host.limit_bytes:
        out.add("node_host_total_bytes", "The node's RAM.", labels, report.host.limit_bytes)
        out.add("node_host_available_bytes", "RAM that could still be taken.", labels, report.host.available_bytes)
    for card in report.cards.cards:
        labels = {"node": name, "gpu_uuid": card.uuid}
        out.add("gpu_info", "A card's index and model.", {**labels, "gpu_index": card.index, "model": card.name}, 1)
        for field, help_text in _CARD.items():
            out.add(f"gpu_{field}", help_text, labels, decode.known(card, field))
        out.add("gpu_processes", "Processes that hold memory on the card.", labels, len(card.holders))
        if all(holder.HasField("used_bytes") for holder in card.holders):
            for role, role_name in _ROLES.items():
                held = sum(holder.used_bytes for holder in card.holders if holder.role == role)
                out.add("gpu_held_bytes", "Memory held by each kind of process.", {**labels, "holder": role_name}, held)


def _job(out: _Families, job: Job, fleet: Fleet) -> None:
    labels = {"job_id": job.job_id}
    for alert in standing_alerts(job, fleet):
        condition = alert.condition
        kind = {"alert": condition.name, "severity": condition.severity, "cause": condition.cause}
        place = {name: getattr(condition, name) for name in ("rank", "node", "gpu_uuid", "pp_stage")}
        out.add("alert", "1 while the alert fires.", {**labels, **kind, **place}, 1)
    if job.ended_at is not None and not job.alerts.firing:
        return
    owner = {**owner_labels(job, fleet.labels), "program": job.program}
    out.add("job_info", "A job's owner and program.", owner, 1)
    for outcome, number in job.ooms.counts.items():
        out.add("job_ooms_total", "OOMs, by what came of them.", {**labels, "outcome": outcome}, number)
    last_oom = max((oom.at for oom in job.ooms.fatal()), default=None)
    out.add("job_last_oom_timestamp_seconds", "When the job last died of an OOM.", labels, last_oom)
    if job.ended_at is not None:
        return
    live = [process.track for process in job.roster.latest() if not process.track.ended]
    heard = [rank for rank in live if not fleet.is_silent(rank.node)]
    out.add("job_ranks", "Live ranks.", labels, len(live))
    out.add("job_world_size", "Ranks that the job says it has.", labels, job.roster.world_size)
    stages = imbalance.between_stages(heard)
    ratios = {"ranks": max((each.ratio for each in imbalance.within_stages(heard)), default=None)}
    for scope, ratio in (ratios | {"stages": stages.ratio if stages else None}).items():
        help_text = "(fullest - emptiest) / fullest, among ranks that should be equal or between stages."
        out.add("job_imbalance_ratio", help_text, {**labels, "scope": scope}, ratio)
    for rank in heard:
        of_rank = {**labels, "rank": rank.rank, "node": rank.node, "pp_stage": rank.stage}
        _rank(out, of_rank, rank)
        for risk in risks(rank, fleet.thresholds):
            place = {**of_rank, "gpu_uuid": risk.card.gpu_uuid if risk.card else None}
            help_text = "Time until the rank runs out, while there is a trend. With no gpu_uuid, of host memory."
            out.add("rank_oom_eta_seconds", help_text, place, risk.eta_seconds)


def _rank(out: _Families, labels: Labels, rank: RankTrack) -> None:
    source = "nvml" if rank.unprobed else "probe"
    out.add("rank_info", "A live rank, and where its figures come from.", {**labels, "source": source}, 1)
    out.add("rank_steps_total", "Optimizer steps.", labels, rank.steps)
    if host := rank.host:
        out.add("rank_host_bytes", "RAM of the rank and its children.", labels, host.used_bytes)
        out.add(
            "rank_host_available_bytes", "RAM left under its cgroup's or node's limit.", labels, host.available_bytes
        )
    for card in rank.cards.values():
        on_card = {**labels, "gpu_uuid": card.gpu_uuid}
        for name, (help_text, value_of) in _RANK_ON_CARD.items():
            out.add(f"rank_{name}", help_text, on_card, value_of(card))

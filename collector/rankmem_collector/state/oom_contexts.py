"""Turns an agent's word of an OOM, with what is known of its rank, into a case for the post-mortem."""

from dataclasses import fields, replace
from typing import get_args

from rankmem_collector.state.decode import known, oom_figures
from rankmem_core.forecast.samples import CardSample
from rankmem_core.forecast.tracks import CardTrack, RankTrack
from rankmem_core.oom.breakdown import Census, Parts, Pile, Settings
from rankmem_core.oom.context import Case, CodeLine, Kill
from rankmem_core.oom.figures import Phase
from rankmem_proto.v1 import collector_pb2, rank_pb2
from rankmem_proto.v1.collector_pb2 import OomEvent, RankReport

_KILLS: dict[int, Kill] = {
    collector_pb2.KILL_BY_OOM_KILLER: "oom_killer",
    collector_pb2.KILL_UNEXPLAINED: "unexplained",
}
_PHASES: dict[str, Phase] = {phase: phase for phase in get_args(Phase)}


def case_of(event: OomEvent, rank: RankReport, track: RankTrack, early_census: Census | None) -> Case:
    oom, card = event.oom, card_of(event, track)
    is_on_host = bool(event.kill) or oom.source == "host"
    case = Case(
        figures=oom_figures(event, rank),
        steps=oom.steps,
        kill=_KILLS.get(event.kill),
        device=event.rank_card.allocator.device if event.rank_card.HasField("allocator") else known(oom, "device"),
        card_bytes=known(event.card, "total_bytes"),
        early_census=early_census,
        rise=track.host_trend if is_on_host else card.trend if card else None,
        host=track.host,
        replicas=_replicas(track, rank.identity.world_size),
    )
    return completed(case, oom)


def card_of(event: OomEvent, track: RankTrack) -> CardTrack | None:
    uuid = event.rank_card.gpu_uuid
    if uuid and uuid not in track.cards:  # it failed on its first touch of the card
        return CardTrack(uuid, known(event.rank_card, "gpu_index"), CardSample(track.seconds))
    return track.cards.get(uuid)


def completed(case: Case, oom: rank_pb2.Oom) -> Case:
    """With what this copy of the OOM adds. The probe finds the costly facts only once it has proved fatal."""
    return replace(
        case,
        phase=_PHASES.get(oom.phase, case.phase),
        line=CodeLine(oom.line.file, oom.line.number, oom.line.function) if oom.HasField("line") else case.line,
        largest_free_bytes=oom.largest_free_bytes if oom.HasField("largest_free_bytes") else case.largest_free_bytes,
        census=census_of(oom.census) if oom.HasField("census") else case.census,
        snapshot=oom.snapshot or case.snapshot,
    )


def census_of(census: rank_pb2.Census) -> Census:
    return Census(
        steps=census.steps,
        parts={parts.device: _parts(parts) for parts in census.parts},
        parameters=census.parameters,
        trainable_parameters=census.trainable_parameters,
        waiting_weights_bytes=census.waiting_weights_bytes,
        settings=Settings(**{each.name: known(census.settings, each.name) for each in fields(Settings)}),
    )


def _parts(parts: rank_pb2.Parts) -> Parts:
    sizes = {each.name: getattr(parts, each.name) for each in fields(Parts) if each.name.endswith("_bytes")}
    piles = (Pile(pile.count, pile.size_bytes, pile.shape, pile.dtype, pile.graph_nodes) for pile in parts.piles)
    return Parts(**sizes, piles=tuple(piles))


def _replicas(track: RankTrack, world_size: int) -> int:
    sizes = {axis: max(1, size) for axis, (_, size) in track.coordinates.items()}
    return sizes.get("dp") or max(1, world_size // (sizes.get("pp", 1) * sizes.get("tp", 1)))

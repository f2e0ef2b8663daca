"""Turns each observation of a node into a report."""

from collections.abc import Iterable

from rankmem_agent.model.kills import KillLedger
from rankmem_agent.model.placement import Placement, place, scene_of
from rankmem_agent.model.rank import RankState
from rankmem_proto.v1 import collector_pb2, machine_pb2
from rankmem_proto.v1.collector_pb2 import Exit, NodeReport, OomEvent, RankCard, RankReport
from rankmem_proto.v1.machine_pb2 import Card, Cards
from rankmem_proto.v1.observation_pb2 import HostProcess, Observation, Peer, RankEvent
from rankmem_proto.v1.rank_pb2 import Identity

PROBE_GRACE_SECONDS = 5.0  # NVML can list a rank before its probe has connected
MPS_SERVER = "nvidia-cuda-mps-server"  # it holds a context for its clients, and is no job


class NodeModel:
    def __init__(self, node: str) -> None:
        self._node = node
        self._ranks: dict[str, RankState] = {}
        self._cards = Cards(state=machine_pb2.NVML_STATE_STARTING)
        self._processes: dict[int, HostProcess] = {}
        self._strangers_since: dict[str, float] = {}
        self._kills = KillLedger()

    def report(self, observation: Observation) -> NodeReport:
        now = observation.monotonic_seconds
        self._processes = {process.pid: process for process in observation.processes}
        self._apply(observation.before_cards, now)
        if observation.HasField("cards"):
            self._cards.CopyFrom(observation.cards)
            for rank in self._ranks.values():
                for placement in place(rank, self._cards.cards, now):
                    if placement.allocator and placement.card and (placement.holder or rank.exit is None):
                        placement.allocator.saw_card(placement.card, placement.holder)
        self._apply(observation.after_cards, now)
        self._track_unprobed(now)
        self._look_into_deaths(observation)

        placements = {key: place(rank, self._cards.cards, now) for key, rank in self._ranks.items()}
        self._name_holders(placements)
        report = NodeReport(
            node=self._node,
            monotonic_seconds=now,
            at=observation.at,
            cards=self._cards,
            host=observation.host,
            refusals=observation.refusals,
            ranks=[self._rank_report(rank, placements[key], now) for key, rank in self._ranks.items()],
        )
        self._ranks = {key: rank for key, rank in self._ranks.items() if rank.exit is None}
        return report

    def _apply(self, events: Iterable[RankEvent], now: float) -> None:
        for event in events:
            if event.message.HasField("identity") and event.process_id not in self._ranks:
                self._ranks[event.process_id] = RankState(Identity(), event.peer)
            if event.process_id in self._ranks:
                self._ranks[event.process_id].apply(event, now)

    def _track_unprobed(self, now: float) -> None:
        """Processes that compute on a card and belong to no probed job become ranks known from NVML alone."""
        if self._cards.state != machine_pb2.NVML_STATE_OK:
            return
        pids = {holder.pid for card in self._cards.cards for holder in card.holders if not holder.graphics_only}
        probed = [rank for rank in self._ranks.values() if not rank.unprobed]
        strangers = {
            f"{process.uid}-{pid}-{process.started_at:.0f}": process
            for pid in sorted(pids)
            if (process := self._processes.get(pid)) and self._relative(pid, probed) is None
            if process.command != MPS_SERVER
        }
        self._strangers_since = {key: self._strangers_since.get(key, now) for key in strangers}
        for key, rank in self._ranks.items():
            if rank.unprobed and key not in strangers:
                rank.exit = Exit()
        for key, process in strangers.items():
            if key not in self._ranks and now - self._strangers_since[key] >= PROBE_GRACE_SECONDS:
                identity = Identity(process_id=key, program=process.command.split(" ")[-1])
                identity.MergeFrom(process.identity)
                peer = Peer(pid=process.pid, uid=process.uid, user=process.user)
                self._ranks[key] = RankState(identity, peer, unprobed=True)

    def _look_into_deaths(self, observation: Observation) -> None:
        self._kills.update(observation.oom_kills, observation.monotonic_seconds)
        # A launcher ends the other ranks only once the victim has gone, so the first to go has the first claim.
        events = (*observation.before_cards, *observation.after_cards)
        departed = [event.process_id for event in events if event.HasField("departure")]
        for key in dict.fromkeys([*departed, *self._ranks]):
            if rank := self._ranks.get(key):
                if rank.exit is None and (process := self._processes.get(rank.peer.pid)):
                    rank.kill_counters = list(process.kill_counters)
                rank.look_into_death(self._kills, observation.at)

    def _relative(self, pid: int, ranks: list[RankState]) -> RankState | None:
        """The rank that this process is, or else descends from, or else launched."""
        by_pid = {rank.peer.pid: rank for rank in ranks if rank.peer.pid}
        process = self._processes.get(pid)
        for candidate in (pid, *(process.ancestors if process else ())):
            if candidate in by_pid:
                return by_pid[candidate]
        children = (rank for rank_pid, rank in by_pid.items() if self._parent_of(rank_pid) == pid)
        return next(children, None)

    def _parent_of(self, pid: int) -> int | None:
        process = self._processes.get(pid)
        return process.ancestors[0] if process and process.ancestors else None

    def _name_holders(self, placements: dict[str, list[Placement]]) -> None:
        ranks = list(self._ranks.values())
        for card in self._cards.cards:
            for holder in card.holders:
                rank = self._relative(holder.pid, ranks)
                if process := self._processes.get(holder.pid):
                    holder.uid, holder.user, holder.command = process.uid, process.user, process.command
                holder.role = machine_pb2.ROLE_OTHER
                if rank is not None:
                    holder.process_id, holder.job_id = rank.identity.process_id, rank.identity.job_id
                    cards = [each.gpu_uuid for each in placements[holder.process_id] if not each.stray]
                    computes = holder.pid == rank.peer.pid and card.uuid in cards
                    holder.role = machine_pb2.ROLE_RANK if computes else machine_pb2.ROLE_STRAY

    def _describe(self, event: OomEvent, rank: RankState, placements: list[Placement]) -> None:
        event.rank_card.SetInParent()
        if event.oom.source == "worker":
            by_oom_killer = self._kills.claim(rank.kill_counters)
            event.kill = collector_pb2.KILL_BY_OOM_KILLER if by_oom_killer else collector_pb2.KILL_UNEXPLAINED
        elif placement := scene_of(event.oom, placements, self._cards.cards):
            event.rank_card.CopyFrom(self._rank_card(rank, placement))
            if placement.card:
                event.card.CopyFrom(placement.card)

    def _rank_report(self, rank: RankState, placements: list[Placement], now: float) -> RankReport:
        process = self._processes.get(rank.peer.pid)
        report = RankReport(
            identity=rank.identity,
            uid=rank.job[0],
            user=rank.peer.user,
            pid=rank.peer.pid or None,
            unprobed=rank.unprobed,
            steps=rank.unreported_steps,
            written_bytes=rank.written_bytes,
            cards=[self._rank_card(rank, each) for each in placements if each.allocator or not each.stray],
            host_bytes=process.host_bytes if process and process.HasField("host_bytes") else None,
            cgroup=process.cgroup if process and process.HasField("cgroup") else None,
            ooms=rank.outcomes.take_changed(lambda event: self._describe(event, rank, placements)),
            census=rank.take_census(now),
            exit=rank.exit,
        )
        rank.unreported_steps = None
        for allocator in rank.allocators.values():
            allocator.unreported = None
        return report

    def _rank_card(self, rank: RankState, placement: Placement) -> RankCard:
        allocator, card, own = placement.allocator, placement.card, placement.holder
        rank_card = RankCard(
            gpu_uuid=placement.gpu_uuid,
            gpu_index=card.index if card else None,
            stray=placement.stray,
            process_bytes=own.used_bytes if own and own.HasField("used_bytes") else None,
        )
        if allocator is not None:
            # Without NVML the last figures from it would only grow stale.
            rank_card.MergeFrom(
                RankCard(
                    allocator=allocator.unreported or allocator.latest,
                    non_torch_bytes=allocator.non_torch_bytes if card else None,
                    capacity_bytes=allocator.capacity_bytes if card else None,
                )
            )
        # A rank that is not among the holders is in another PID namespace, and one of the "others" may be itself.
        if card is not None and own is not None and _is_accounted_for(card):
            rank_card.stray_bytes = rank_card.other_bytes = rank_card.sibling_bytes = 0
            for holder in card.holders:
                owner = self._ranks.get(holder.process_id)
                if holder.pid == own.pid:
                    continue
                if owner is None or owner.job != rank.job:
                    rank_card.other_bytes += holder.used_bytes
                elif holder.role == machine_pb2.ROLE_STRAY:
                    rank_card.stray_bytes += holder.used_bytes
                else:
                    rank_card.sibling_bytes += holder.used_bytes
        return rank_card


def _is_accounted_for(card: Card) -> bool:
    return not card.holders_incomplete and all(holder.HasField("used_bytes") for holder in card.holders)

"""One cycle of looking at the node: the ranks, then NVML, then the ranks again, then the host."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from rankmem_agent.cards import CardSource
from rankmem_agent.host import HostSource
from rankmem_agent.rank_service import RankService
from rankmem_proto.v1.observation_pb2 import Observation

LEAST_GAP_SECONDS = 0.02  # between cycles, however many OOMs a job catches


async def observe(
    ranks: RankService, cards: CardSource, host: HostSource, interval_seconds: float
) -> AsyncIterator[Observation]:
    due, of_host = time.monotonic(), Observation()
    while True:
        ranks.begin_cycle()
        observation = Observation(before_cards=await ranks.poll(), cards=await cards.read())
        observation.monotonic_seconds, observation.at = time.monotonic(), time.time()
        # A rank whose reserved memory keeps moving can only be matched with NVML over a short span.
        observation.after_cards.extend(await ranks.poll(only_reserving=True))
        ranks.end_cycle()
        pids = ranks.pids() | {holder.pid for card in observation.cards.cards for holder in card.holders}
        with contextlib.suppress(OSError):  # a flood of connections has taken every descriptor until the next cycle
            of_host = await asyncio.to_thread(_look_at, host, pids)
        observation.MergeFrom(of_host)
        observation.refusals.update(ranks.quotas.refusals)
        yield observation

        await asyncio.sleep(LEAST_GAP_SECONDS)
        if time.monotonic() >= due:
            due = max(due + interval_seconds, time.monotonic())
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(ranks.urgent.wait(), due - time.monotonic())


def _look_at(host: HostSource, pids: set[int]) -> Observation:
    memory, processes = host.read(pids)
    return Observation(host=memory, processes=processes, oom_kills=host.oom_kills())

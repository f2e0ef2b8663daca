"""OomRisk: is a rank about to run out?"""

from collections.abc import Iterator

from rankmem_collector.analysis.alerts import Condition
from rankmem_collector.analysis.rules.context import JobContext, about
from rankmem_collector.analysis.wording import size


def oom_risk(job: JobContext) -> Iterator[Condition]:
    tight = [(rank, card) for rank in job.live for card in rank.working_cards if job.is_tight("OomRisk", card)]
    if tight:
        rank, card = min(tight, key=lambda pair: pair[1].headroom_bytes or 0)
        summary = f"{rank.describe(card)} has {size(card.headroom_bytes or 0)} left at its peak."
        yield about("OomRisk", "warning", rank, card, summary, proven=True)

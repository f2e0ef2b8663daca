"""vLLM."""

from rankmem._integrations.base import Integration, Listeners
from rankmem._topology import Level

_GROUPS = {"pp": "_PP", "tp": "_TP", "dp": "_DP", "cp": "_PCP", "ep": "_EP"}


class Vllm(Integration):
    def watch(self, listeners: Listeners) -> None:
        listeners.topology.watch_groups(
            Level.GENERATION, "vllm.distributed.parallel_state", _GROUPS, lambda of: (of.rank_in_group, of.world_size)
        )

"""Whether one card's use stands out from its peers'."""

from collections.abc import Sequence

from rankmem_core.alerts.thresholds import Thresholds


def stands_out(fullest: int, card: int, peers: Sequence[int], limits: Thresholds, easing: float = 0.0) -> bool:
    """All in bytes: the fullest one's use, the size of its card, and the use of each of the others."""
    most, least = max(peers), min(peers)
    wide = max(limits.imbalance_share_of_card * card, limits.imbalance_share_of_fullest * fullest, 1)
    if fullest - least >= wide * (1 - easing):
        return True
    peers_agree = len(peers) >= 2 and most - least <= limits.equal_peers_share * most * (1 + easing)
    clear = max(limits.outlier_share_of_card * card, limits.outlier_share_of_peers * most, 1)
    return peers_agree and fullest - most >= clear * (1 - easing)

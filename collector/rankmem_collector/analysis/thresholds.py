"""Every threshold that decides an alert, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    # Below this share of its card a rank is tight: one longer batch or one more library can end it.
    tight_share: float = 0.05

    # Ranks or stages are imbalanced when the gap is this share of the card, which is enough to matter,
    imbalance_share_of_card: float = 0.05
    # and this share of the fullest, which is more than batches of different lengths explain.
    imbalance_share_of_fullest: float = 0.20

    # Optimizer state appears in the first step, so ranks are compared only after this many,
    settle_steps: int = 2
    # or after this long if they take no steps.
    settle_seconds: float = 20.0

    # A condition must last this long to fire, so one odd sample never does.
    fire_after_seconds: float = 3.0
    # It must be absent this long to clear, or to be downgraded.
    clear_after_seconds: float = 30.0
    # And while an alert fires, its limits are eased by this share, so that a figure on the line does not flap.
    easing_share: float = 0.25

"""Judges a rank's forecasts: is the trend real, and how loud should it be?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rankmem_core.alerts.hysteresis import SEVERITIES, Severity
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.forecast.time_left import Forecast
from rankmem_core.forecast.tracks import CardTrack, RankTrack


@dataclass(frozen=True)
class Risk:
    rank: RankTrack
    card: CardTrack | None  # None: host memory
    forecast: Forecast
    eta_seconds: float
    severity: Severity

    @property
    def cause(self) -> str:
        return self.forecast.main.cause

    @property
    def urgency(self) -> tuple[int, float]:
        return SEVERITIES.index(self.severity), -self.eta_seconds


def risks(rank: RankTrack, limits: Thresholds) -> Iterator[Risk]:
    """The most urgent real trend on each of the rank's cards, and in its host memory."""
    places = [
        (card, card.trends.forecasts()) for card in rank.cards.values() if card.trends.is_rising and not card.stray
    ]
    if not places and rank.host_trends.own_rise is None:  # as with most ranks, at every look
        return
    for card, forecasts in (*places, (None, rank.host_trends.forecasts())):
        real = [_judge(rank, card, forecast, limits) for forecast in forecasts if _is_real(forecast, limits)]
        if real:
            soonest = min(real, key=lambda risk: risk.eta_seconds)
            yield replace(soonest, severity=max(real, key=lambda risk: risk.urgency).severity)


def _is_real(forecast: Forecast, limits: Thresholds) -> bool:
    rise = forecast.main
    lasted = rise.samples >= limits.trend_samples and rise.seconds >= limits.trend_seconds
    stepped = rise.steps is None or rise.steps >= limits.trend_steps
    no_luck = forecast.used_share >= limits.trend_used_share or len(rise.stairs) >= limits.trend_rises
    is_harmless = forecast.seen_before or forecast.is_start_up
    return lasted and stepped and no_luck and not is_harmless and forecast.eta_seconds <= limits.horizon_seconds


def _judge(rank: RankTrack, card: CardTrack | None, forecast: Forecast, limits: Thresholds) -> Risk:
    rise, used, eta = forecast.main, forecast.used_share, forecast.eta_seconds
    # A peak may well speed up and then stop: attention grows with the square of a curriculum's length.
    speeding = rise.speed_up_per_second > 0 and rise.cause != "growth" and used >= limits.warn_speeding_used_share
    enough = limits.warn_stranding_used_share if forecast.strands else limits.warn_used_share
    far_gone = used >= enough or (speeding and eta <= limits.warn_speeding_time_share * rise.seconds)
    severity: Severity = "warning" if far_gone and eta <= limits.warn_eta_seconds else "info"
    if used >= limits.critical_used_share and eta <= limits.critical_eta_seconds:
        severity = "critical"
    return Risk(rank, card, forecast, eta, severity)

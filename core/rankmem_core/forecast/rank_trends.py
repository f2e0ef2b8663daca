"""Follows each thing that can eat a rank's room: its floor, its peak, memory outside torch, others, and host RAM."""

from collections.abc import Iterator
from dataclasses import replace

from rankmem_core.forecast.phase_tracker import Loop
from rankmem_core.forecast.running_minimum import Moment
from rankmem_core.forecast.samples import AllocatorSample, CardSample, HostSample, Level
from rankmem_core.forecast.series import Series
from rankmem_core.forecast.start_up import StartUp
from rankmem_core.forecast.time_left import Forecast
from rankmem_core.forecast.trend import Rise

WARM_UP_STEPS = 2  # their peaks include workspaces that are never needed again
LIBRARY_SHARE = 0.05  # of the card; below it, a library is only setting up its buffers
SLACK_SHARE = 0.0075  # of its limit, an allocator loses about this much to rounding even when it is desperate


class CardTrends:
    def __init__(self) -> None:
        self.is_rising = False  # if not, it has no forecasts
        self._steps = Loop()
        self._pause = Loop()  # since the last step: an evaluation, or all of a job that takes none
        self._non_torch, self._others = Series("non_torch"), Series("other_process")
        self._start_up = StartUp()
        self._last: CardSample | None = None
        self._pass_peak_bytes = 0  # of the samples that were inside one pass
        self._step_peak_bytes = 0  # since the last step, and whether torch's counter gave it
        self._exact = False
        self._usual_peak_bytes = 0  # of whole steps, pauses included
        self._recent_peak_bytes = 0
        self._failed = False  # an OOM, with no step since

    def add(self, sample: CardSample, allocator: AllocatorSample, recent_peak_bytes: int) -> None:
        if not sample.total_bytes:
            return
        last, self._last = self._last, sample
        if last is None and sample.steps and not allocator.ooms:  # joined in mid-job, as after a restart
            self._usual_peak_bytes = allocator.peak_allocated_bytes
        now = Moment(sample.seconds, None, allocator.turnover_bytes, allocator.allocations, allocator.frees)
        self._start_up.add(sample.seconds, sample.steps or 0, allocator.reserved_bytes, sample.total_bytes)
        ooms_before = (last.allocator.ooms or 0) if last and last.allocator else 0
        if (allocator.ooms or 0) > ooms_before or allocator.after_trial:
            self._step_peak_bytes, self._failed = 0, True  # how far it got before failing is not what it needs
        else:
            self._add_allocator(allocator, sample.steps or 0, last, now, sample.total_bytes)
        if not self._failed:
            self._recent_peak_bytes = recent_peak_bytes
        if sample.non_torch_bytes is not None:
            self._non_torch.add(sample.non_torch_bytes, now, sample.total_bytes)
        if sample.capacity_bytes is not None:
            # By difference, so that it counts those whom NVML cannot name. The job's other ranks have their own trends.
            known_bytes = sample.capacity_bytes + (sample.non_torch_bytes or 0) + (sample.sibling_bytes or 0)
            self._others.add(sample.total_bytes - known_bytes, now, sample.total_bytes)
        self.is_rising = bool(self._non_torch.rise or self._others.rise) or any(
            loop.floor.rise or loop.growth for loop in (self._steps, self._pause)
        )

    def forget_peak(self) -> None:
        """A job that takes no steps has no other sign that its failure is behind it."""
        if self._last is not None and not self._last.steps:
            self._failed = False

    def forecasts(self) -> Iterator[Forecast]:
        sample = self._last
        if sample is None or sample.allocator is None:
            return
        loops = [self._steps] if self._steps.floor.staircase.samples else []
        has_stepped = loops or self._usual_peak_bytes
        if not has_stepped or self._pause.peak_bytes > self._usual_peak_bytes:  # below that, it is only a slow step
            loops.append(self._pause)
        for loop in loops:
            yield from self._forecasts(sample, sample.allocator, loop, loop.floor)
            if loop.floor.rise and loop.pinned.rise:
                yield from self._forecasts(sample, sample.allocator, loop, loop.pinned)

    def _add_allocator(
        self, allocator: AllocatorSample, steps: int, last: CardSample | None, now: Moment, card_bytes: int
    ) -> None:
        peak_bytes = max(allocator.new_peak_bytes or 0, allocator.high_bytes or 0, allocator.allocated_bytes)
        exact = allocator.new_peak_bytes is not None
        self._step_peak_bytes, self._exact = max(self._step_peak_bytes, peak_bytes), self._exact or exact
        if allocator.step_end is None:
            if last is not None and steps > (last.steps or 0):  # a step ended in a sample that was not seen
                self._pause = Loop()
            self._pass_peak_bytes = max(self._pass_peak_bytes, peak_bytes)
            if not allocator.in_same_pass:  # what one slow pass builds up is no floor
                floor = allocator.low or Level(allocator.allocated_bytes)
                self._pause.add(floor, self._pass_peak_bytes if last else None, exact, now, card_bytes)
                self._pass_peak_bytes = 0
            return
        if self._failed:  # a batch-size finder has finished, and its trials say nothing of what follows
            self._steps.forget_peaks()
            self._step_peak_bytes, self._usual_peak_bytes, self._failed = allocator.high_bytes or 0, 0, False
        warm = last is not None and (last.steps or 0) >= WARM_UP_STEPS
        stepped = Moment(now.seconds, steps, now.turnover_bytes, now.allocations, now.frees)
        self._steps.add(allocator.step_end, self._step_peak_bytes if warm else None, self._exact, stepped, card_bytes)
        self._usual_peak_bytes = max(self._usual_peak_bytes, self._step_peak_bytes)
        self._step_peak_bytes, self._pass_peak_bytes, self._exact = 0, 0, False
        if self._pause.floor.staircase.samples:
            self._pause = Loop()

    def _forecasts(
        self, sample: CardSample, allocator: AllocatorSample, loop: Loop, floor: Series
    ) -> Iterator[Forecast]:
        """Against the card, and against the cap if there is one."""
        card_bytes = sample.capacity_bytes or sample.total_bytes or 0
        rising = [series for series in (floor, self._non_torch, self._others) if series.rise]
        own = [rise for rise in (floor.rise, loop.growth) if rise]
        rises = own + [rise for rise in (self._non_torch.rise, self._others.rise) if rise]
        if not rises:
            return
        # Where NVML does not give the process's own bytes, its libraries pass for other processes.
        libraries = (self._others if sample.non_torch_bytes is None else self._non_torch).rise
        is_start_up = libraries is not None and self._start_up.explains(libraries, sample.total_bytes or 0)
        if is_start_up and len(rises) > 1:
            rises, is_start_up = [rise for rise in rises if rise is not libraries], False
        beneath_bytes = loop.model_gain_bytes  # what the floor's series leaves out
        swing_bytes = loop.swing_bytes(min(rise.began.seconds for rise in rises))
        need_bytes = max(loop.floor.staircase.crest_bytes + beneath_bytes + swing_bytes, loop.peak_bytes)
        need_bytes += allocator.graph_pool_bytes
        if not own:  # torch's counter stands still, so only the recent peak knows what the sampler misses
            need_bytes = max(need_bytes, self._recent_peak_bytes)
        slack_bytes = min(max(0, allocator.reserved_bytes - need_bytes), round(SLACK_SHARE * card_bytes))
        if floor is loop.pinned and floor.rise:
            # Blocks that were split from the start serve every step, unless the leak is moving into them.
            before_bytes, since_bytes, worse_bytes = loop.stranded_bytes(floor.rise.stairs[0].since.seconds)
            need_bytes += since_bytes
            slack_bytes = min(before_bytes, since_bytes) + worse_bytes
        fresh_bytes = max(0, loop.peak_bytes - loop.floor.staircase.level_bytes - beneath_bytes - swing_bytes)
        library = self._non_torch.rise is not None and self._non_torch.rise.grown_bytes >= LIBRARY_SHARE * card_bytes
        held_bytes = max(need_bytes, allocator.reserved_bytes) if library else need_bytes  # it cannot use torch's cache
        forecast = Forecast(
            rises,
            left_bytes=max(0, card_bytes - held_bytes),
            fresh_bytes=min(fresh_bytes, sum(rise.grown_bytes // rise.samples for rise in own)),
            slack_bytes=0 if library else slack_bytes,
            strands=floor is loop.pinned,
            seen_before=not loop.growth and all(series.seen_before for series in rising),
            is_start_up=is_start_up,
        )
        yield forecast
        if own and allocator.cap_bytes is not None:
            yield replace(forecast, rises=own, left_bytes=max(0, allocator.cap_bytes - need_bytes), against_cap=True)


class HostTrends:
    """The limit is shared, so its use gives the time left. A rank's own use says whether it is to blame."""

    def __init__(self) -> None:
        self._shared, self._own = Series("host_oom"), Series("host_oom")
        self._last: HostSample | None = None

    @property
    def own_rise(self) -> Rise | None:
        return self._own.rise

    def add(self, sample: HostSample) -> None:
        if self._last is not None and self._last.limit_bytes != sample.limit_bytes:
            self._shared = Series("host_oom")
        self._last, now = sample, Moment(sample.seconds)
        self._shared.add(sample.limit_bytes - sample.available_bytes, now, sample.limit_bytes)
        if sample.used_bytes is not None:
            self._own.add(sample.used_bytes, now, sample.limit_bytes)

    def forecasts(self) -> Iterator[Forecast]:
        if self._last is not None and self._shared.rise and self._own.rise:
            yield Forecast([self._shared.rise], self._last.available_bytes, seen_before=self._shared.seen_before)

"""All that a monitored job knew at the moment of one OOM, and what follows from it by arithmetic."""

from dataclasses import dataclass
from typing import Literal

from rankmem_core.forecast.samples import HostSample
from rankmem_core.forecast.trend import Trend
from rankmem_core.oom.breakdown import Census, Parts, Settings, share_out
from rankmem_core.oom.figures import OomFigures, Phase, Setup

Kill = Literal["oom_killer", "unexplained"]


@dataclass(frozen=True)
class CodeLine:
    file: str
    number: int
    function: str

    @property
    def name(self) -> str:
        return self.file.rpartition("/")[2]


@dataclass(frozen=True)
class Case:
    figures: OomFigures
    steps: int = 0  # completed before it
    kill: Kill | None = None
    phase: Phase | None = None
    line: CodeLine | None = None
    device: int | None = None
    card_bytes: int | None = None  # NVML's total, which unlike CUDA's includes the driver's share
    largest_free_bytes: int | None = None
    census: Census | None = None
    early_census: Census | None = None  # from after the first steps
    rise: Trend | None = None  # on the card, or for a host OOM in RAM
    host: HostSample | None = None
    replicas: int = 1  # the ranks that hold the same part of the model
    snapshot: str | None = None

    @property
    def parts(self) -> Parts | None:
        return self._parts_in(self.census)

    @property
    def early_parts(self) -> Parts | None:
        return self._parts_in(self.early_census)

    @property
    def latest_census(self) -> Census | None:
        return self.census or self.early_census

    @property
    def settings(self) -> Settings:
        return self.latest_census.settings if self.latest_census else Settings()

    @property
    def setup(self) -> Setup:
        return Setup(self.phase, self.settings.in_use)

    @property
    def tensors(self) -> dict[str, int] | None:
        """The live tensors, part by part."""
        allocated_bytes = self.figures.allocated_bytes
        return self.parts.split(allocated_bytes) if self.parts and allocated_bytes is not None else None

    @property
    def limit_bytes(self) -> int | None:
        """The most that the allocator could have held."""
        held_bytes, free_bytes = self.figures.held_bytes, self.figures.free_bytes
        if held_bytes is None or free_bytes is None:
            return None
        return min(held_bytes + free_bytes, self.figures.binding_cap_bytes or held_bytes + free_bytes)

    @property
    def model(self) -> Parts | None:
        """What it takes whatever the batch, once the weights, gradients and optimizer's state are all there."""
        parts, settings = self.parts, self.settings
        if parts is None or self.census is None:
            return None
        gradients_bytes = max(parts.gradients_bytes, self.early_parts.gradients_bytes if self.early_parts else 0)
        is_whole = (settings.zero_stage or 0) < 2 and "cpu_offload" not in settings.in_use
        if not self.early_parts and is_whole and settings.optimizer and self.phase != "generation":
            gradients_bytes = max(gradients_bytes, parts.trainable_bytes)
        return Parts(
            weights_bytes=parts.weights_bytes + self.unloaded_bytes,
            gradients_bytes=gradients_bytes,
            # After the first steps, state that is still missing belongs to weights that get no gradients.
            optimizer_bytes=parts.optimizer_bytes + (0 if self.steps else parts.missing_state_bytes),
        )

    @property
    def model_bytes(self) -> int:
        model = self.model or Parts()
        return model.weights_bytes + model.gradients_bytes + model.optimizer_bytes

    @property
    def unloaded_bytes(self) -> int:
        """Weights on their way to this card. Those of a model that is being split or quantized do not all come."""
        census = self.census
        if census is None or self.phase != "loading" or self.steps or len(census.parts) > 1:
            return 0
        shrinks = census.settings.in_use & {"sharded_parameters", "quantized_weights"}
        return 0 if shrinks else census.waiting_weights_bytes

    @property
    def model_excess_bytes(self) -> int:
        """By how much it would not fit even with no batch."""
        return 0 if self.limit_bytes is None else max(0, self.model_bytes - self.limit_bytes)

    @property
    def needed_bytes(self) -> int | None:
        return max(self.figures.needed_bytes or 0, self.model_excess_bytes) or None

    @property
    def account(self) -> dict[str, int] | None:
        """The card, byte by byte. The figures come from two sources at two moments, so the surest are met first."""
        figures = self.figures
        total_bytes, held_bytes, free_bytes = figures.total_bytes, figures.held_bytes, figures.free_bytes
        if not total_bytes or held_bytes is None or free_bytes is None or held_bytes + free_bytes > total_bytes:
            return None  # the last, where Windows spills into host RAM
        allocated_bytes = min(figures.allocated_bytes or 0, held_bytes)
        outside = {
            "non_torch_bytes": figures.non_torch_bytes or 0,
            "stray_bytes": figures.bytes_held_by("stray"),
            "sibling_bytes": figures.bytes_held_by("sibling"),
            "other_bytes": figures.bytes_held_by("neighbour"),
        }
        shares, rest_bytes = share_out(total_bytes - held_bytes - free_bytes, outside)
        return {
            **(self.parts.split(allocated_bytes) if self.parts else {"tensors_bytes": allocated_bytes}),
            "cached_bytes": held_bytes - allocated_bytes,
            **shares,
            "driver_bytes": max(0, (self.card_bytes or 0) - total_bytes),
            "unattributed_bytes": rest_bytes,
            "free_bytes": free_bytes,
        }

    def _parts_in(self, census: Census | None) -> Parts | None:
        return None if census is None or self.device is None else census.parts.get(self.device, Parts())

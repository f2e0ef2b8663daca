"""Ways to make a job that is too large fit, with what each saves where that can be worked out."""

from collections.abc import Iterator
from dataclasses import dataclass

from rankmem_core.oom.advice import GENERATE_LESS, free_stray_contexts, tidy_cache
from rankmem_core.oom.breakdown import Parts
from rankmem_core.oom.context import Case
from rankmem_core.wording import GIB, size

WORTHWHILE_SHARE = 0.25  # of what is needed; a way that saves less is left out
NOTABLE_SHARE = 0.03  # of all that the rank could hold; a smaller part is not worth shrinking


@dataclass(frozen=True)
class _Way:
    text: str
    most_bytes: int  # what it saves, or where the text gives no figure the most that it could


def ways_to_shrink(case: Case, *, keep_batch: bool = False) -> list[str]:
    """Those that can be enough come first, the least trouble first. Empty if there was no census."""
    model, tensors, limit_bytes = case.model, case.tensors, case.limit_bytes
    if model is None or tensors is None or limit_bytes is None:
        return []
    needed_bytes = case.needed_bytes or 0
    ways = [
        *_step_scratch(case),
        *_activations(case, tensors["activations_bytes"], keep_batch),
        *_loose_tensors(case, tensors["other_tensors_bytes"], limit_bytes),
        *_shard_state(case, model),
        *_offload_state(case, model),
        *_weights(case, model),
        *_less_state(case, model),
        *_surroundings(case),
    ]
    least_bytes = max(WORTHWHILE_SHARE * needed_bytes, NOTABLE_SHARE * limit_bytes)
    # A model that only just fits would next run out in the optimizer's step, so ways with room for that go first.
    ample_bytes = needed_bytes + (case.parts.step_scratch_bytes if case.parts and case.model_excess_bytes else 0)
    enough = [way for way in ways if way.most_bytes >= max(needed_bytes, least_bytes)]
    enough.sort(key=lambda way: way.most_bytes < ample_bytes)
    partial = [way for way in ways if least_bytes <= way.most_bytes < needed_bytes]
    partial.sort(key=lambda way: -way.most_bytes)
    return [way.text for way in enough] + [f"{way.text} It is not enough alone." for way in partial]


def _is_training(case: Case) -> bool:
    return case.phase not in ("evaluation", "generation", "loading")


def _step_scratch(case: Case) -> Iterator[_Way]:
    scratch_bytes = case.parts.step_scratch_bytes if case.parts else 0
    if case.phase == "optimizer" and not case.model_excess_bytes and case.settings.zero_stage is None:
        advice = f"Pass fused=True to {case.settings.optimizer}: its step then makes no temporaries"
        yield _Way(f"{advice}, which saves {size(scratch_bytes)}.", scratch_bytes)


def _activations(case: Case, activations_bytes: int, keep_batch: bool) -> Iterator[_Way]:
    if case.model_excess_bytes or case.phase in ("optimizer", "loading"):
        return
    most_bytes = activations_bytes + (case.figures.requested_bytes or 0)
    if not _is_training(case):  # with no graph, a step's tensors look like any others
        most_bytes += case.parts.other_tensors_bytes if case.parts else 0
    if not keep_batch:
        yield _Way(_smaller_batch(case, most_bytes), most_bytes)
    if _is_training(case) and case.setup.could_add("gradient_checkpointing"):
        unsure = "" if case.settings.gradient_checkpointing is False else " if it is off"
        advice = f"Turn on gradient checkpointing{unsure}: it recomputes activations instead of keeping them."
        yield _Way(advice, activations_bytes)


def _smaller_batch(case: Case, most_bytes: int) -> str:
    if case.phase == "generation":
        return GENERATE_LESS
    if case.phase == "evaluation":
        return "Evaluate on smaller batches or shorter inputs, and move results to the CPU as they come."
    lower = "Lower the batch size, and accumulate gradients to make up for it; or shorten the inputs"
    if case.settings.micro_batch_size == 1:
        lower = "Shorten the inputs, since the batch is already 1"
    return f"{lower}. Activations, with this request, had reached {size(most_bytes)}."


def _loose_tensors(case: Case, other_bytes: int, limit_bytes: int) -> Iterator[_Way]:
    plain = [pile for pile in case.parts.piles if not pile.graph_nodes] if case.parts else []
    pile = max(plain, key=lambda pile: pile.size_bytes, default=None)
    # Where no graph is recorded, the work in hand is among them too.
    is_idle = case.phase in ("forward", "backward", "loading")
    if pile is not None and is_idle and other_bytes >= limit_bytes // 10 and not case.model_excess_bytes:
        advice = f"Keep what is no part of the model ({pile.describe()}) on the CPU until it is needed"
        yield _Way(f"{advice}, which saves {size(pile.size_bytes)}.", pile.size_bytes)


def _shard_state(case: Case, model: Parts) -> Iterator[_Way]:
    settings, replicas = case.settings, case.replicas
    if replicas == 1:
        return
    if not settings.sharded_optimizer:
        share_bytes = model.optimizer_bytes // replicas
        missing_bytes = model.optimizer_bytes - (case.parts.optimizer_bytes if case.parts else 0)
        need = f"{settings.optimizer or 'The optimizer'} holds {size(model.optimizer_bytes)} of state"
        if missing_bytes and case.phase == "optimizer":
            free = size((case.figures.free_bytes or 0) + (case.figures.cached_bytes or 0))
            need = f"{settings.optimizer} needs {size(missing_bytes)} more for its state, and {free} is free"
        how = "ZeroRedundancyOptimizer, or ZeRO stage 1" if settings.zero_stage is None else "ZeRO stage 1"
        saved_bytes = model.optimizer_bytes - share_bytes
        advice = f"sharding it over your {replicas} ranks ({how}) leaves {size(share_bytes)} each"
        yield _Way(f"{need}; {advice}, which saves {size(saved_bytes)}.", saved_bytes)
    if settings.zero_stage == 1:
        saved_bytes = model.gradients_bytes - model.gradients_bytes // replicas
        yield _Way(
            f"Move to ZeRO stage 2, which shards the gradients and saves up to {size(saved_bytes)}.", saved_bytes
        )


def _offload_state(case: Case, model: Parts) -> Iterator[_Way]:
    settings = case.settings
    if case.setup.could_add("cpu_offload") and (settings.zero_stage or settings.fsdp):
        how = "zero_optimization.offload_optimizer" if settings.zero_stage else "FSDP's CPU offload"
        advice = f"Offload the optimizer to the CPU ({how}), which saves {size(model.optimizer_bytes)} here"
        yield _Way(f"{advice} and takes at least as much RAM for each rank.", model.optimizer_bytes)


def _weights(case: Case, model: Parts) -> Iterator[_Way]:
    settings, replicas, model_bytes = case.settings, case.replicas, case.model_bytes
    trainable_bytes = case.parts.trainable_bytes if case.parts else 0
    is_sharded = not case.setup.could_add("sharded_parameters")
    if settings.weights_dtype == "float32":
        # DeepSpeed keeps the optimizer's state in float32 whatever the weights are.
        halved_bytes = model_bytes if settings.zero_stage is None else model.weights_bytes
        caveat = " Training that way can cost accuracy." if settings.optimizer and settings.zero_stage is None else ""
        yield _Way(f"Keep the model in bfloat16, which saves {size(halved_bytes // 2)}.{caveat}", halved_bytes // 2)
    if replicas > 1 and not is_sharded:
        whole_bytes = model.weights_bytes + (model.gradients_bytes if (settings.zero_stage or 0) < 2 else 0)
        whole_bytes += 0 if settings.sharded_optimizer else model.optimizer_bytes
        saved_bytes = whole_bytes - whole_bytes // replicas
        how = "FSDP, or ZeRO stage 3" if settings.zero_stage is None else f"ZeRO stage 3, not {settings.zero_stage}"
        advice = f"Shard the whole model over your {replicas} ranks ({how}), which saves up to {size(saved_bytes)}."
        yield _Way(advice, saved_bytes)
    frozen_bytes = model.weights_bytes - (trainable_bytes if settings.optimizer else 0)
    if case.setup.could_add("quantized_weights"):
        yield _Way(f"Quantize weights that do not train ({size(frozen_bytes)}) to 8 or 4 bits.", frozen_bytes * 3 // 4)
    if is_sharded:
        yield _Way(f"Add GPUs: twice as many halve this rank's {size(model_bytes)} of model.", model_bytes // 2)
    elif replicas == 1:
        yield _Way("Split the model over more GPUs (FSDP, ZeRO stage 3, pipeline or tensor parallelism).", model_bytes)


def _less_state(case: Case, model: Parts) -> Iterator[_Way]:
    name, share = case.settings.optimizer or "", case.census and case.census.trainable_share
    if "Adam" in name and "bit" not in name:
        yield _Way("Use an 8-bit optimizer, or one with less state, such as Adafactor.", model.optimizer_bytes * 3 // 4)
    if name and (share or 0) > 0.5:
        trained_bytes = model.gradients_bytes + model.optimizer_bytes
        advice = (
            f"Train fewer parameters, as with LoRA: gradients and the optimizer's state take {size(trained_bytes)}."
        )
        yield _Way(advice, trained_bytes)


def _surroundings(case: Case) -> Iterator[_Way]:
    figures = case.figures
    yield _Way(free_stray_contexts(figures), figures.bytes_held_by("stray"))
    cached_bytes = figures.cached_bytes or 0
    if cached_bytes >= GIB and not case.model_excess_bytes:
        yield from (_Way(advice, cached_bytes) for advice in tidy_cache(figures, case.setup))

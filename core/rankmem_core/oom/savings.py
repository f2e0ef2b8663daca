"""The changes that would make a job smaller, and the bytes that each saves. `shrinking` puts them into words."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rankmem_core.oom import memory_model
from rankmem_core.oom.breakdown import DeviceBreakdown
from rankmem_core.oom.context import OomContext
from rankmem_core.oom.memory_model import ModelSize
from rankmem_core.processes import used_by
from rankmem_core.wording import GIB

WORTHWHILE_SHARE = 0.25  # of what is needed; a change that saves less is left out
NOTABLE_SHARE = 0.03  # of all that the rank could hold; a smaller part is not worth shrinking

Change = Literal[
    "fused_step", "smaller_batch", "gradient_checkpointing", "offload_tensors",
    "shard_optimizer", "shard_gradients", "offload_optimizer",
    "bfloat16", "shard_model", "quantize", "add_gpus", "split_model", "smaller_optimizer", "train_fewer",
    "free_stray_contexts", "reuse_cache",
]  # fmt: skip


class Saving(NamedTuple):
    change: Change
    saved_bytes: int  # where that depends on how far the change is taken, the most that it could save
    of_bytes: int = 0  # the size of what it shrinks, where advice states that


def savings(context: OomContext) -> list[Saving]:
    """Those that can be enough come first, the least trouble first. Empty with no breakdown."""
    tensors, allocated_bytes, limit_bytes = context.tensors, context.allocated_bytes, memory_model.limit_bytes(context)
    if tensors is None or allocated_bytes is None or limit_bytes is None:
        return []
    model, model_fits = memory_model.model_size(context), not memory_model.model_excess_bytes(context)
    candidates = [
        *(_in_step(context, tensors, allocated_bytes, limit_bytes) if model_fits else ()),
        *_in_optimizer(context, model),
        *_in_model(context, tensors, model),
        Saving("free_stray_contexts", used_by(context.stray_contexts)),
    ]
    if model_fits and can_reuse_cache(context):
        candidates.append(Saving("reuse_cache", context.cached_bytes))
    needed_bytes = memory_model.needed_bytes(context)
    least_bytes = max(WORTHWHILE_SHARE * needed_bytes, NOTABLE_SHARE * limit_bytes)
    # A model that only just fits would next run out in the optimizer's step, so changes with room for that go first.
    ample_bytes = needed_bytes + (0 if model_fits else tensors.step_scratch_bytes)
    worthwhile = [saving for saving in candidates if saving.saved_bytes >= least_bytes]
    enough = [saving for saving in worthwhile if saving.saved_bytes >= needed_bytes]
    enough.sort(key=lambda saving: saving.saved_bytes < ample_bytes)
    partial = [saving for saving in worthwhile if saving.saved_bytes < needed_bytes]
    return enough + sorted(partial, key=lambda saving: -saving.saved_bytes)


def can_reuse_cache(context: OomContext) -> bool:
    return context.cached_bytes >= GIB and context.could_add("expandable_segments")


def _in_step(context: OomContext, tensors: DeviceBreakdown, allocated_bytes: int, limit_bytes: int) -> Iterator[Saving]:
    phase, shares = context.phase, tensors.split(allocated_bytes)
    batch_bytes = shares["activations_bytes"] + (context.requested_bytes or 0)
    if phase == "optimizer" and context.settings.zero_stage is None:
        yield Saving("fused_step", tensors.step_scratch_bytes)
    elif phase in ("evaluation", "generation"):  # with no autograd graph, activations count as other tensors
        yield Saving("smaller_batch", batch_bytes + tensors.other_tensors_bytes)
    elif phase not in ("optimizer", "loading"):
        yield Saving("smaller_batch", batch_bytes)
        if context.could_add("gradient_checkpointing"):
            yield Saving("gradient_checkpointing", shares["activations_bytes"])
    group = memory_model.largest_group_without_graph(context)
    # In the other phases, tensors with no graph may be the ones that the job is working on.
    if group and phase in ("forward", "backward", "loading") and shares["other_tensors_bytes"] >= limit_bytes // 10:
        yield Saving("offload_tensors", group.size_bytes)


def _in_optimizer(context: OomContext, model: ModelSize) -> Iterator[Saving]:
    settings = context.settings
    if context.replicas > 1 and not settings.sharded_optimizer:
        yield _sharding("shard_optimizer", model.optimizer_bytes, context)
    if context.replicas > 1 and settings.zero_stage == 1:
        yield _sharding("shard_gradients", model.gradients_bytes, context)
    if context.could_add("cpu_offload") and (settings.zero_stage or settings.fsdp):
        yield Saving("offload_optimizer", model.optimizer_bytes)


def _in_model(context: OomContext, tensors: DeviceBreakdown, model: ModelSize) -> Iterator[Saving]:
    settings, model_bytes, is_sharded = context.settings, model.total_bytes, context.uses("sharded_parameters")
    if settings.weights_dtype == "float32":
        # DeepSpeed keeps the optimizer's state in float32 whatever the weights are.
        yield Saving("bfloat16", (model_bytes if settings.zero_stage is None else model.weights_bytes) // 2)
    if context.replicas > 1 and not is_sharded:
        unsharded_bytes = model.weights_bytes + (model.gradients_bytes if (settings.zero_stage or 0) < 2 else 0)
        unsharded_bytes += 0 if settings.sharded_optimizer else model.optimizer_bytes
        yield _sharding("shard_model", unsharded_bytes, context)
    if context.could_add("quantized_weights"):
        frozen_bytes = model.weights_bytes - (tensors.trainable_bytes if settings.optimizer else 0)
        yield Saving("quantize", frozen_bytes * 3 // 4, frozen_bytes)
    if is_sharded:
        yield Saving("add_gpus", model_bytes // 2, model_bytes)
    elif context.replicas == 1:
        yield Saving("split_model", model_bytes)
    optimizer = settings.optimizer or ""
    if "Adam" in optimizer and "bit" not in optimizer:
        yield Saving("smaller_optimizer", model.optimizer_bytes * 3 // 4)
    if optimizer and context.breakdown and (context.breakdown.trainable_share or 0) > 0.5:
        yield Saving("train_fewer", model.gradients_bytes + model.optimizer_bytes)


def _sharding(change: Change, whole_bytes: int, context: OomContext) -> Saving:
    return Saving(change, whole_bytes - whole_bytes // context.replicas, whole_bytes)

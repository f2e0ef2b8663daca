"""Advice for a job that is too large for its GPU: a sentence for each change that `savings` finds."""

from collections.abc import Iterator

from rankmem_core.oom import memory_model
from rankmem_core.oom.context import OomContext, Phase
from rankmem_core.oom.savings import Saving, can_reuse_cache, savings
from rankmem_core.processes import used_by
from rankmem_core.wording import size, upper_first

BIND_EACH_RANK = (
    "Call torch.cuda.set_device(local_rank) before any other CUDA call, and load checkpoints with "
    "map_location='cpu', so that no rank opens a context on another rank's GPU."
)
_INFER_LESS: dict[Phase | None, str] = {
    "evaluation": "Evaluate on smaller batches or shorter inputs, and move results to the CPU as they come.",
    "generation": "Generate fewer sequences at once, or shorter ones: the KV cache grows with both.",
}


def shrink_job(context: OomContext) -> Iterator[str]:
    if sized := savings(context):
        yield from (describe(saving, context) for saving in sized)
        return
    yield from _shrink_by_phase(context)
    if context.stray_contexts:
        yield free_stray_contexts(context)
    if 0 < context.shortfall_bytes <= context.cached_bytes and can_reuse_cache(context):
        yield expand_segments(context)


def describe(saving: Saving, context: OomContext) -> str:
    is_enough = saving.saved_bytes >= memory_model.needed_bytes(context)
    return _sentence(saving, context) + ("" if is_enough else " It is not enough alone.")


def free_stray_contexts(context: OomContext) -> str:
    return f"{BIND_EACH_RANK} That frees {size(used_by(context.stray_contexts))}."


def expand_segments(context: OomContext) -> str:
    # Some versions ignore the setting under the variable's newer name, PYTORCH_ALLOC_CONF.
    cached = size(context.cached_bytes)
    return f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that the {cached} in the cache can be reused."


def _sentence(saving: Saving, context: OomContext) -> str:
    settings, saved, whole = context.settings, size(saving.saved_bytes), size(saving.of_bytes)
    match saving.change:
        case "fused_step":
            return f"Pass fused=True to {settings.optimizer}: its step then makes no temporaries, which saves {saved}."
        case "smaller_batch":
            lower = "Lower the batch size, and accumulate gradients to make up for it; or shorten the inputs"
            if settings.micro_batch_size == 1:
                lower = "Shorten the inputs, since the batch is already 1"
            return _INFER_LESS.get(context.phase) or f"{lower}. Activations, with this request, had reached {saved}."
        case "gradient_checkpointing":
            unsure = "" if settings.gradient_checkpointing is False else " if it is off"
            return f"Turn on gradient checkpointing{unsure}: it recomputes activations instead of keeping them."
        case "offload_tensors":
            group = memory_model.largest_group_without_graph(context)
            what = f"what is no part of the model ({group and group.describe()})"
            return f"Keep {what} on the CPU until it is needed, which saves {saved}."
        case "shard_optimizer":
            need = f"{settings.optimizer or 'The optimizer'} holds {whole} of state"
            missing_bytes = saving.of_bytes - (context.tensors.optimizer_bytes if context.tensors else 0)
            if missing_bytes and context.phase == "optimizer":
                free = size((context.free_bytes or 0) + context.cached_bytes)
                need = f"{settings.optimizer} needs {size(missing_bytes)} more for its state, and {free} is free"
            how = "ZeroRedundancyOptimizer, or ZeRO stage 1" if settings.zero_stage is None else "ZeRO stage 1"
            result = f"leaves {size(saving.of_bytes - saving.saved_bytes)} each, which saves {saved}"
            return f"{need}; sharding it over your {context.replicas} ranks ({how}) {result}."
        case "shard_gradients":
            return f"Move to ZeRO stage 2, which shards the gradients and saves up to {saved}."
        case "offload_optimizer":
            how = "zero_optimization.offload_optimizer" if settings.zero_stage else "FSDP's CPU offload"
            cost = "takes at least as much RAM for each rank"
            return f"Offload the optimizer to the CPU ({how}), which saves {saved} here and {cost}."
        case "bfloat16":
            is_risky = settings.optimizer and settings.zero_stage is None
            caveat = " Training that way can cost accuracy." if is_risky else ""
            return f"Keep the model in bfloat16, which saves {saved}.{caveat}"
        case "shard_model":
            how = "FSDP, or ZeRO stage 3" if settings.zero_stage is None else f"ZeRO stage 3, not {settings.zero_stage}"
            return f"Shard the whole model over your {context.replicas} ranks ({how}), which saves up to {saved}."
        case "quantize":
            return f"Quantize weights that do not train ({whole}) to 8 or 4 bits."
        case "add_gpus":
            return f"Add GPUs: twice as many halve this rank's {whole} of model."
        case "split_model":
            return "Split the model over more GPUs (FSDP, ZeRO stage 3, pipeline or tensor parallelism)."
        case "smaller_optimizer":
            return "Use an 8-bit optimizer, or one with less state, such as Adafactor."
        case "train_fewer":
            return f"Train fewer parameters, as with LoRA: gradients and the optimizer's state take {saved}."
        case "free_stray_contexts":
            return free_stray_contexts(context)
        case "reuse_cache":
            return expand_segments(context)


def _shrink_by_phase(context: OomContext) -> Iterator[str]:
    """With no breakdown to size the changes by, the phase that failed says which are likely to help."""
    weights = "split the model over GPUs (FSDP, ZeRO-3, tensor parallelism)"
    optimizer = "With several GPUs, shard the optimizer's state over them (ZeRO or FSDP)."
    if context.uses("sharded_parameters"):
        weights = "spread the job over more GPUs"
        optimizer = "Add GPUs: each one's shard of the weights and the optimizer's state shrinks in proportion."
    elif context.uses("sharded_optimizer"):
        optimizer = "The optimizer's state is sharded but the weights are not: move to ZeRO-3, or add GPUs."
    if context.could_add("quantized_weights"):
        weights = f"keep the weights in fewer bits (bfloat16; 8 or 4 bits if they are frozen), or {weights}"
    if context.phase in _INFER_LESS:
        yield _INFER_LESS[context.phase]
    if context.phase in ("loading", "generation"):
        yield f"{upper_first(weights)}."
    elif context.phase == "optimizer":
        yield optimizer
        ways = "Use an 8-bit optimizer" + (", offload it to the CPU" if context.could_add("cpu_offload") else "")
        yield f"{ways}, or train fewer parameters. A smaller batch does not shrink the optimizer's state."
    elif context.phase != "evaluation":
        when = "" if context.phase == "backward" else "when training, "
        yield f"Lower the batch size or the input's length on each GPU; {when}make up for it by accumulating gradients."
        if context.could_add("gradient_checkpointing"):
            yield upper_first(f"{when}turn on gradient checkpointing if it is off: it trades compute for activations.")
        yield f"If even one sample does not fit: {weights}."

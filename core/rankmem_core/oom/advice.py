"""What to do about each cause of an OOM, most promising first."""

from collections.abc import Callable, Iterator

from rankmem_core.oom.figures import OomFigures, Setup
from rankmem_core.wording import GIB, lower_first, size, upper_first

BIND_EACH_RANK = (
    "Call torch.cuda.set_device(local_rank) before any other CUDA call, and load checkpoints with "
    "map_location='cpu', so that no rank opens a context on another rank's card."
)
GENERATE_LESS = "Generate fewer sequences at once, or shorter ones: the KV cache grows with both."


def advise(cause: str, figures: OomFigures, setup: Setup) -> tuple[str, ...]:
    return tuple(_ADVISERS[cause](figures, setup))


def _capacity(figures: OomFigures, setup: Setup) -> Iterator[str]:
    if setup.phase == "loading":
        yield from _shrink_weights(setup)
    elif setup.phase == "optimizer":
        yield from _shrink_optimizer(setup)
    elif setup.phase == "generation":
        yield GENERATE_LESS
        yield from _shrink_weights(setup)
    elif setup.phase == "evaluation":
        yield "Lower the evaluation batch size, and move results to the CPU as they come."
    else:
        yield from _shrink_step(setup)
    if figures.stray_contexts:
        yield BIND_EACH_RANK
    needed = figures.needed_bytes
    if needed and (figures.cached_bytes or 0) >= max(needed, GIB) and setup.could_add("expandable_segments"):
        yield from tidy_cache(figures, setup)


def _shrink_step(setup: Setup) -> Iterator[str]:
    training = "" if setup.phase == "backward" else "when training, "
    yield f"Lower the batch size or the input's length on each GPU; {training}make up for it by accumulating gradients."
    if setup.could_add("gradient_checkpointing"):
        yield upper_first(f"{training}turn on gradient checkpointing if it is off: it trades compute for activations.")
    for advice in _shrink_weights(setup):
        yield f"If even one sample does not fit: {lower_first(advice)}"


def _shrink_weights(setup: Setup) -> Iterator[str]:
    ways = []
    if setup.could_add("quantized_weights"):
        ways.append("keep the weights in fewer bits (bfloat16; 8 or 4 bits if they are frozen)")
    if setup.could_add("sharded_parameters"):
        ways.append("split the model over GPUs (FSDP, ZeRO-3, tensor parallelism)")
    else:
        ways.append("spread the job over more GPUs")
    yield f"{upper_first(', or '.join(ways))}."


def _shrink_optimizer(setup: Setup) -> Iterator[str]:
    if setup.could_add("sharded_parameters") and setup.could_add("sharded_optimizer"):
        yield "With several GPUs, shard the optimizer's state over them (ZeRO or FSDP)."
    elif setup.could_add("sharded_parameters"):
        yield "The optimizer's state is sharded but the weights are not: move to ZeRO-3, or add GPUs."
    else:
        yield "Add GPUs: each one's shard of the weights and the optimizer's state shrinks in proportion."
    offload = ", offload it to the CPU" if setup.could_add("cpu_offload") else ""
    yield (
        f"Use an 8-bit optimizer{offload}, or train fewer parameters. "
        "A smaller batch does not shrink the optimizer's state."
    )


def tidy_cache(figures: OomFigures, setup: Setup) -> Iterator[str]:
    cached = size(figures.cached_bytes or 0)
    # Some versions ignore these settings under the variable's newer name, PYTORCH_ALLOC_CONF.
    if setup.could_add("expandable_segments"):
        yield f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that the {cached} in the cache can be reused."
    elif "expandable_segments" in setup.unavailable and setup.could_add("max_split_size"):
        yield "Set PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128, so that large blocks are not cut up."


def _fragmentation(figures: OomFigures, setup: Setup) -> Iterator[str]:
    yield from tidy_cache(figures, setup)
    yield "Keep tensor shapes steady (pad to a few fixed lengths), or run the largest batch first."
    yield "Look for small tensors that outlive their step: each one pins the large block that it was cut from."


def _other_process(figures: OomFigures, setup: Setup) -> Iterator[str]:
    if figures.others_bytes:
        yield f"See what {figures.name_others(1)} is (`ps -fp PID` on the host), and stop it or use a free card."
    else:
        yield "Run nvidia-smi on the host to see who else is on the card, and stop them or use a free card."
    if figures.process_bytes is None and not figures.others:
        yield "If the job is alone there, limit the other GPU library inside it (JAX, TensorFlow, CuPy)."
    else:
        yield "If the others are ranks of this job, give each its own card: torch.cuda.set_device(local_rank)."


def _stray_context(figures: OomFigures, setup: Setup) -> Iterator[str]:
    yield BIND_EACH_RANK


def free_stray_contexts(figures: OomFigures) -> str:
    return f"{BIND_EACH_RANK} That frees {size(figures.bytes_held_by('stray'))}."


def _non_torch(figures: OomFigures, setup: Setup) -> Iterator[str]:
    if figures.source == "allocator":
        yield (
            "Limit the other GPU libraries in this process. JAX and TensorFlow take most of a card unless "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false or TF_FORCE_GPU_ALLOW_GROWTH=true is set."
        )
        yield "Create fewer process groups: each NCCL communicator keeps buffers of its own."
        return
    yield "Check with nvidia-smi that the card is free before the job starts, and that each rank has its own."
    yield (
        f"Leave {figures.source} room: it cannot use PyTorch's cache. Call torch.cuda.empty_cache() before the call "
        "that fails, or lower the batch size."
    )
    if figures.source == "CUDA":
        yield "If the card has room, try pin_memory=False: a failure to pin host memory reads the same."


def _oversized_request(figures: OomFigures, setup: Setup) -> Iterator[str]:
    if figures.beyond_any_card:
        yield "Look for a corrupt or negative size. Across ranks, mismatched or timed-out collectives produce them."
        return
    yield "Check the shapes on the line that failed: an unintended broadcast or a wrong size makes such a tensor."
    yield "If the size is meant, compute it in pieces: tiles, chunks, shorter inputs or fused attention."


def _fraction_cap(figures: OomFigures, setup: Setup) -> Iterator[str]:
    requested, free = figures.requested_bytes, figures.free_bytes
    if requested is not None and free is not None and requested > free:
        yield from _capacity(figures, setup)  # the card itself has no room either
    else:
        yield "Raise or remove the cap: torch.cuda.set_per_process_memory_fraction, or the allocator's setting."
        yield "If the cap must stay, lower the batch size."


def _host_oom(figures: OomFigures, setup: Setup) -> Iterator[str]:
    yield "Give the job more host RAM (Slurm's --mem, the container's memory limit), or run fewer ranks on each node."
    if "cpu_offload" in setup.in_use:
        yield "Offload less to the CPU: every rank on the node keeps its share in the same RAM."
    yield "Use fewer DataLoader workers, and do not load a whole checkpoint into RAM on every rank at once."


def _unknown(figures: OomFigures, setup: Setup) -> Iterator[str]:
    if figures.is_short_of_unowned:
        yield (
            f"Get back the {size(figures.unowned_bytes or 0)} that no process holds. On GH200 and GB200 it is page "
            "cache: `echo 1 > /proc/sys/vm/drop_caches` as root. Elsewhere, have the GPU reset."
        )
    elif figures.free_bytes is not None and figures.allocated_bytes is not None:
        yield "Look for a limit that is not shown: set_per_process_memory_fraction, MPS, a shared or virtual GPU."
        yield "On Windows or WSL, check the host's RAM and page file, which must back GPU memory."
    else:
        yield "Run the job under `rankmem run`, which records the figures at the moment of the OOM."


_ADVISERS: dict[str, Callable[[OomFigures, Setup], Iterator[str]]] = {
    "capacity": _capacity,
    "fragmentation": _fragmentation,
    "other_process": _other_process,
    "stray_context": _stray_context,
    "non_torch": _non_torch,
    "oversized_request": _oversized_request,
    "fraction_cap": _fraction_cap,
    "host_oom": _host_oom,
    "unknown": _unknown,
}

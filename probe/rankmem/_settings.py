"""The settings that bear on memory, as the job's objects have them."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterable, NamedTuple

from rankmem._allocator import settings_in_environment
from rankmem._heap import attributes, loaded
from rankmem._patching import wrap_in
from rankmem._storages import Shard, dtype_name

_SHARDING_OPTIMIZERS = ("ZeroRedundancyOptimizer", "DistributedFusedAdam")
_checkpointed = False


class Settings(NamedTuple):
    """In the order of rank.proto's fields."""

    zero_stage: int | None = None
    offload_optimizer: str | None = None
    offload_parameters: str | None = None
    micro_batch_size: int | None = None
    accumulation_steps: int | None = None
    fsdp: int | None = None
    ddp: bool | None = None
    gradient_checkpointing: bool | None = None
    quantized: bool | None = None
    weights_dtype: str | None = None
    trainable_dtype: str | None = None
    optimizer: str | None = None
    sharded_optimizer: bool | None = None
    allocator: str | None = None


def watch_checkpointing() -> None:
    """checkpoint() leaves no object to find, so this wraps a helper that it calls, reentrant or not."""

    def note(*args: Any, **kwargs: Any) -> None:
        global _checkpointed  # noqa: PLW0603
        _checkpointed = True

    wrap_in("settings", "torch.utils.checkpoint", "_get_autocast_kwargs", after=note, once=True)


def _allocator_settings(torch: Any) -> str:
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):  # this also knows of changes at run time
        return str(torch._C._accelerator_getAllocatorSettings())
    return settings_in_environment()


def read(
    torch: Any, found: dict[str, list[Any]], optimizers: list[Any], weights: list[Shard], trainable: list[Shard]
) -> Settings:
    settings = Settings(
        ddp=bool(found["ddp"]),
        gradient_checkpointing=_checkpoints(found["module"]),
        quantized=any(shard.element_bytes == 1 for shard in weights),
        weights_dtype=_main_dtype(weights),
        trainable_dtype=_main_dtype(trainable),
        optimizer=", ".join(sorted({type(optimizer).__name__ for optimizer in optimizers})) or None,
        sharded_optimizer=any(type(optimizer).__name__ in _SHARDING_OPTIMIZERS for optimizer in found["optimizer"]),
        allocator=_allocator_settings(torch),
    )
    for parameter in found["fsdp2_parameter"][:1]:
        settings = _with_fsdp(settings, 2, attributes(parameter).get("offload_to_cpu"))
    for model in found["fsdp1"][:1]:
        settings = _with_fsdp(settings, 1, getattr(attributes(model).get("cpu_offload"), "offload_params", False))
    configs = [attributes(engine).get("_config") for engine in found["deepspeed_engine"]]
    config = max(configs, key=lambda config: getattr(config, "zero_optimization_stage", 0), default=None)
    return _with_deepspeed(settings, config) if hasattr(config, "zero_config") else settings


def _with_fsdp(settings: Settings, version: int, offloads: Any) -> Settings:
    place = "cpu" if offloads else "none"
    return settings._replace(fsdp=version, sharded_optimizer=True, offload_optimizer=place, offload_parameters=place)


def _with_deepspeed(settings: Settings, config: Any) -> Settings:
    def place(offload: Any) -> str:
        device = getattr(offload, "device", "none")
        return str(getattr(device, "value", device))

    stage = int(config.zero_optimization_stage)
    return settings._replace(
        zero_stage=stage,
        sharded_optimizer=stage >= 1,
        # DeepSpeed accepts these at any stage, and ignores them below the one that they need.
        offload_optimizer=place(config.zero_config.offload_optimizer if stage >= 1 else None),
        offload_parameters=place(config.zero_config.offload_param if stage >= 3 else None),
        micro_batch_size=int(config.train_micro_batch_size_per_gpu),
        accumulation_steps=int(config.gradient_accumulation_steps),
    )


def _checkpoints(modules: list[Any]) -> bool | None:
    if _checkpointed or any(
        attributes(module).get("gradient_checkpointing") is True or type(module).__name__ == "CheckpointWrapper"
        for module in modules
    ):
        return True
    # torch.compile, Megatron and DeepSpeed's pipelines checkpoint in ways of their own.
    compiled = (loaded("torch._dynamo.utils.counters") or {}).get("stats", {}).get("unique_graphs")
    own_way = any(type(module).__module__.startswith(("megatron.", "deepspeed.runtime.pipe")) for module in modules)
    return None if compiled or own_way or not modules else False


def _main_dtype(shards: Iterable[Shard]) -> str | None:
    sizes: Counter[Any] = Counter()
    for shard in shards:
        sizes[shard.dtype] += shard.size_bytes
    return dtype_name(sizes.most_common(1)[0][0]) if sizes else None

"""Plays one rank of a large world under each framework in turn, and prints what the probe made of it as JSON.

One process does it all because imports are the cost. Collectives go to torch's `fake` backend.
"""

import contextlib
import gc
import json
import os
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from rankmem import _hooks

RESULTS = {}


@contextlib.contextmanager
def world(case, rank, size):
    """Notes the coordinates only once the group is destroyed, as a job's last report does."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    result = RESULTS[case] = {}
    steps_before = _hooks._rank._steps.count
    yield result
    dist.destroy_process_group()
    result.update(
        coordinates=_hooks._rank.shared.topology.coordinates(), steps=_hooks._rank._steps.count - steps_before
    )


def places(mesh, **dimensions):
    return {axis: (mesh.get_local_rank(name), mesh[name].size()) for axis, name in dimensions.items()}


def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda()


def meshes():
    from torch.distributed.fsdp import fully_shard

    with world("fsdp2 with no mesh", 5, 8):
        fully_shard(model())
    with world("hsdp with tp", 13, 24):
        mesh = init_device_mesh("cuda", (3, 4, 2), mesh_dim_names=("dp_replicate", "dp_shard", "tp"))
        fully_shard(model(), mesh=mesh["dp_replicate", "dp_shard"])
    with world("one axis over the whole world", 3, 4):
        init_device_mesh("cuda", (4,), mesh_dim_names=("tp",))
    with world("ranks out of order", 1, 4):
        DeviceMesh("cuda", [[3, 2], [1, 0]], mesh_dim_names=("pp", "dp"))
    with world("names of the user's own", 1, 4):
        init_device_mesh("cuda", (2, 2), mesh_dim_names=("rows", "columns"))
    with world("torchtitan", 45, 64) as result:
        root = init_device_mesh("cuda", (64,), mesh_dim_names=("world",))
        loading = root._unflatten(0, (4, 4, 2, 2), ("pp", "batch", "cp", "tp"))
        loading["batch", "cp"]._flatten("loss_mesh")
        root._unflatten(0, (4, 2, 4, 2), ("pp", "dp_replicate", "fsdp", "tp"))
        sparse = root._unflatten(0, (4, 2, 2, 4, 1), ("pp", "dp_replicate", "efsdp", "ep", "etp"))
        result["own"] = places(loading, pp="pp", dp="batch", cp="cp", tp="tp") | places(sparse, ep="ep")


def accelerate_mesh():
    from accelerate import ParallelismConfig

    with world("accelerate", 21, 24) as result:
        config = ParallelismConfig(dp_replicate_size=2, dp_shard_size=3, cp_size=2, tp_size=2)
        mesh = config.build_device_mesh("cuda")
        result["own"] = places(mesh, dp="dp", cp="cp", tp="tp")


def pipelining():
    from torch.distributed.pipelining import PipelineStage

    with world("two stages a rank", 5, 8) as result:
        group = init_device_mesh("cuda", (4, 2), mesh_dim_names=("outer", "dp")).get_group("outer")
        stages = [weakref.ref(PipelineStage(model(), index, 8, torch.device("cuda"), group=group)) for index in (2, 6)]
        gc.collect()
        result["kept_alive"] = any(stage() for stage in stages)
    with world("a pipeline of one rank", 0, 1):
        PipelineStage(model(), 0, 1, torch.device("cuda"))


def megatron():
    from megatron.core import parallel_state as state

    getters = {"pp": "pipeline_model", "tp": "tensor_model", "dp": "data", "cp": "context", "ep": "expert_model"}
    sizes = {"context_parallel_size": 2, "expert_model_parallel_size": 4}
    for case, pp, settings in (
        ("megatron", 4, sizes),
        ("megatron in another order", 4, {"order": "tp-cp-ep-pp-dp"}),
        ("megatron with no pipeline", 1, {}),
    ):
        with world(case, 45, 64) as result:
            state.initialize_model_parallel(2, pp, create_gloo_process_groups=False, **settings)
            result["own"] = {
                axis: [getattr(state, f"get_{name}_parallel_{what}")() for what in ("rank", "world_size")]
                for axis, name in getters.items()
            }
            state.destroy_model_parallel()


@contextlib.contextmanager
def deepspeed_engine(case, rank, size, build, optimizer="AdamW", **config):
    import deepspeed

    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    config["optimizer"] = {"type": optimizer, "params": {"torch_adam": True}}
    with world(case, rank, size):
        deepspeed.init_distributed()
        module = build()
        groups = [{"name": name, "params": [weight]} for name, weight in module.named_parameters()]
        engine, *_ = deepspeed.initialize(model=module, model_parameters=groups, config=config)
        yield engine
    deepspeed.utils.groups._WORLD_GROUP = deepspeed.utils.groups.mpu = None  # they outlive their world


def deepspeed_jobs():
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import LayerSpec, PipelineModule
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
    from deepspeed.runtime.zero import partitioned_param_coordinator, stage3

    def pipeline():
        topology = PipeModelDataParallelTopology(num_pp=4, num_mp=2, num_dp=3)
        return PipelineModule([LayerSpec(nn.Linear, 8, 8) for _ in range(4)], topology=topology)

    # ZeRO-3 prints parameters, checks gradients and compares notes with other ranks; here none has values.
    stage3.is_invalid_grad_norm = lambda norm: False
    nn.Parameter.__repr__ = object.__repr__
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda ints: None
    for stage, optimizer in ((1, "AdamW"), (2, "AdamW"), (3, "AdamW"), (2, "Muon")):
        config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True, "check_grad_overflow": False}}
        with deepspeed_engine(f"zero {stage} with {optimizer}", 3, 4, model, optimizer, **config) as engine:
            for _ in range(6):
                engine.backward(engine(torch.ones(1, 8, device="cuda", dtype=torch.bfloat16)).sum())
                engine.step()
    with deepspeed_engine("deepspeed pipeline", 15, 24, pipeline):
        pass
    with deepspeed_engine("deepspeed experts", 6, 8, lambda: MoE(8, nn.Linear(8, 8), num_experts=4, ep_size=4)):
        pass


def vllm():
    sys.path.append(str(Path(__file__).with_name("topology_stand_ins")))
    from vllm.distributed import parallel_state as state

    with world("vllm", 13, 16):
        state.initialize_model_parallel(2, 4, data_parallel_size=2)
        state.destroy_model_parallel()
    with world("vllm beside a trainer", 13, 16):
        init_device_mesh("cuda", (16,), mesh_dim_names=("fsdp",))
        state.initialize_model_parallel(2, 4, data_parallel_size=2)


def settings():
    with world("settings fill the gaps", 5, 8):
        init_device_mesh("cuda", (4, 2), mesh_dim_names=("outer", "tp"))
        os.environ.update(RANKMEM_LAYOUT="pp,tp=2", RANKMEM_COORDINATES="tp=7/8")


for play in (meshes, accelerate_mesh, pipelining, megatron, deepspeed_jobs, vllm, settings):
    play()
Path(sys.argv[1]).write_text(json.dumps(RESULTS))

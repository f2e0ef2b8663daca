"""A stand-in for vLLM, which is too large to install: its module's name, globals, attributes and order of ranks."""

from types import SimpleNamespace

import torch

_TP = _PP = _DP = _PCP = _EP = None


def _coordinator(groups):
    rank = torch.distributed.get_rank()
    ranks = next(ranks for ranks in groups.tolist() if rank in ranks)
    return SimpleNamespace(rank=rank, ranks=ranks, rank_in_group=ranks.index(rank), world_size=len(ranks))


def initialize_model_parallel(tensor_model_parallel_size, pipeline_model_parallel_size, *, data_parallel_size):
    """The real one takes `data_parallel_size` from vLLM's configuration."""
    grid = torch.arange(torch.distributed.get_world_size())
    grid = grid.view(data_parallel_size, pipeline_model_parallel_size, 1, tensor_model_parallel_size)
    for name, dims in {"_DP": [0], "_PP": [1], "_PCP": [2], "_TP": [3], "_EP": [0, 2, 3]}.items():
        others = [dim for dim in range(grid.ndim) if dim not in dims]
        globals()[name] = _coordinator(grid.permute(*others, *dims).flatten(len(others)).flatten(0, -2))


def destroy_model_parallel():
    globals().update(_TP=None, _PP=None, _DP=None, _PCP=None, _EP=None)

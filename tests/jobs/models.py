"""Models with much memory and few operations. Each takes a batch size, makes up that batch and returns a loss."""

from collections.abc import Callable

import torch
from common import compute, rng
from torch import nn
from torch.nn import functional as F


def feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden, device="cuda"), nn.GELU(), nn.Linear(hidden, width, device="cuda"))


def token_ids(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.long, device="cuda")


class Mlp(nn.Module):
    def __init__(self, width: int = 4096, layers: int = 2) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(*(feed_forward(width, width) for _ in range(layers)))

    def forward(self, rows: int) -> torch.Tensor:
        weight = self.layers[0][0].weight
        return self.layers(torch.empty(rows, self.width, dtype=weight.dtype, device=weight.device)).square().mean()


class Transformer(nn.Module):
    def __init__(
        self, width: int = 2048, layers: int = 2, vocab: int = 32000, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__()
        how = {"device": "cuda", "dtype": dtype}
        self.embed = nn.Embedding(vocab, width, **how)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 16, 4 * width, 0, batch_first=True, **how) for _ in range(layers))
        )
        self.head = nn.Linear(width, vocab, bias=False, **how)

    def forward(self, length: int) -> torch.Tensor:
        tokens = token_ids(1, length)
        return F.cross_entropy(self.head(self.layers(self.embed(tokens)))[0].float(), tokens[0])


class Recommender(nn.Module):
    """Nearly all of it is embedding tables, so its peak comes in the optimizer's step."""

    def __init__(self, rows: int = 1_000_000) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 128, device="cuda") for _ in range(4))
        self.top = feed_forward(512, 2048)

    def forward(self, users: int) -> torch.Tensor:
        return self.top(torch.cat([table(token_ids(users)) for table in self.tables], 1)).mean()


class Experts(nn.Module):
    """A mixture of experts whose router splits each batch differently."""

    def __init__(self, width: int = 2048, experts: int = 4) -> None:
        super().__init__()
        self.width = width
        self.experts = nn.ModuleList(feed_forward(width, 4 * width) for _ in range(experts))

    def forward(self, tokens: int) -> torch.Tensor:
        cuts = sorted(rng.sample(range(1, tokens), len(self.experts) - 1))
        shares = torch.empty(tokens, self.width, device="cuda").tensor_split(cuts)
        return torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True)]).mean()


def trainer(model: nn.Module, kind: Callable = torch.optim.AdamW) -> Callable[..., None]:
    """Returns `train(size, micro_batches=1)`, which takes one optimizer step."""
    optimizer = kind(model.parameters())

    def train(size: int, micro_batches: int = 1) -> None:
        for _ in range(micro_batches):
            loss = model(size)
            compute(0.4 / micro_batches)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


@torch.no_grad()
def infer(model: nn.Module, size: int) -> torch.Tensor:
    return model(size)

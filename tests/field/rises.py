"""Memory that rises for 20 s or more: harmless start-ups, which must get no warning, and leaks that look like them."""

import gc

import torch
from common import batch, infer, language_model, learner, pause, run, take_outside_torch, train, train_step
from torch import nn


class Quantised(nn.Module):
    """A linear layer in 8 bits. As in GPTQ, its weights are buffers, not parameters."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        scale = torch.stack([rows.abs().amax(1, keepdim=True) / 127 for rows in weight.chunk(8)]).flatten(0, 1)
        self.register_buffer("scale", scale)
        self.register_buffer("codes", (weight / scale).round().to(torch.int8))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden @ (self.codes * self.scale).T


def quantised_loading() -> None:
    """Quantises 28 GiB of weights as it reads them, in 22 s, freeing many tensors for each that it keeps. Harmless."""
    model = nn.Sequential(nn.Embedding(32000, 8192, device="cuda", dtype=torch.float16))
    for _ in range(440):
        model.append(Quantised(torch.empty(8192, 8192, device="cuda", dtype=torch.float16)))
        pause(0.05)
    for _ in range(20):
        infer(model, seconds=0.2)


class CachingBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(2048, 3 * 2048, device="cuda")

    def forward(self, hidden: torch.Tensor, cache: list, seconds: float) -> torch.Tensor:
        query, key, value = self.project(hidden.softmax(-1)).chunk(3, -1)
        cache += key.contiguous(), value.contiguous()
        pause(seconds)
        return hidden + (query * key).softmax(-1) * value


class CachingModel(nn.ModuleList):
    def forward(self, length: int, seconds_a_block: float) -> torch.Tensor:
        hidden, cache = torch.empty(length, 2048, device="cuda"), []
        for block in self:
            hidden = block(hidden, cache, seconds_a_block)
        return hidden


@torch.inference_mode()
def first_inference() -> None:
    """Its first forward pass tunes kernels for 22 s, and fills three quarters of the room with a KV cache. Harmless."""
    model = CachingModel(CachingBlock() for _ in range(80))
    model(21_000, 0.27)
    for _ in range(8):
        model(21_000, 0.005)


def sweep_keeps_models() -> None:
    """Keeps every trial's model and optimizer, to pick the best at the end. Each rise is a new model, and a leak."""
    trials = []
    for _ in range(40):
        model, optimizer = learner(width=1536)
        for _ in range(16):
            train_step(model, optimizer, batch(2048), seconds=0.13)
        trials.append((model, optimizer))
        gc.collect()
        torch.cuda.empty_cache()


def leak_before_training() -> None:
    """The evaluation before the first step keeps every batch's logits, so that step never comes."""
    model, optimizer = learner()
    logits = [infer(model, 2048, seconds=0.24) for _ in range(200)]
    print(f"evaluated {len(logits)} batches")
    train(model, optimizer, 10)


def server_keeps_sessions() -> None:
    """A server keeps a tensor for each session in a dict on its model, and never drops one. They are no weights."""
    model = language_model().eval()
    model.sessions = {}
    for request in range(400):
        model.sessions[request] = infer(model, 1024 + 16 * (request % 7), seconds=0.12)


def server_leaks_outside_torch() -> None:
    """A server is steady for 8 s. From then on a decoder takes 128 MiB outside torch for each request, for good."""
    model = language_model().eval()
    for request in range(500):
        if request >= 80:
            take_outside_torch(128 << 20)
        infer(model, 2048 if request % 2 else 512)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    run(globals())

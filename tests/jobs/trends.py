"""Jobs that run out foreseeably with no tensor leaking: rising peaks, libraries, neighbours and the host."""

import ctypes

import torch
from common import MIB, RANK, host_ballast, paced, rng, run
from models import Experts, Mlp, Transformer, infer, trainer


def library_malloc(mib: int) -> None:
    """Allocates behind torch's back and checks nothing, so a failure surfaces in torch's next kernel."""
    ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib * MIB))


def growth_curriculum() -> None:
    train = trainer(Transformer())
    for step in paced(300, 0.15):
        train(2048 + 220 * step)


def growth_noisy() -> None:
    train = trainer(Mlp())
    for step in paced(450, 0.1):
        train(int((8192 + 550 * step * RANK) * rng.uniform(0.8, 1)))


def growth_generation() -> None:
    model = Transformer(vocab=128256)
    for step in paced(450, 0.1):
        infer(model, 1024 + 100 * step)  # the whole conversation, again at each turn
        torch.cuda.empty_cache()


def non_torch() -> None:
    train = trainer(Mlp())
    for _ in paced(450, 0.1):
        train(8192)
        if RANK == 1:
            library_malloc(70)


def non_torch_squeeze() -> None:
    train = trainer(Experts())
    for _ in paced(240, 0.2):
        train(65536)
        torch.cuda.empty_cache()
        library_malloc(190)


def squeezed() -> None:
    train = trainer(Transformer())
    for _ in paced(330, 0.15):
        train(12288)
        torch.cuda.empty_cache()


def squeezed_at_evaluation() -> None:
    model = Transformer()
    train = trainer(model)
    for step in paced(500, 0.1):
        train(4096)
        if step % 20 == 0:
            infer(model, 24000)
            torch.cuda.empty_cache()


def host_leak() -> None:
    train = trainer(Mlp())
    samples = []
    for _ in paced(550, 0.1):
        train(8192)
        samples.append(host_ballast(5))


def host_leak_one_rank() -> None:
    model = Transformer()
    outputs = []
    for _ in paced(260, 0.2):
        infer(model, 2048)
        if RANK == 1:
            outputs.append(host_ballast(rng.uniform(6, 14)))


if __name__ == "__main__":
    run(globals())

"""Trains for five steps in each of many styles, on the CPU, and prints how many steps the probe counted as JSON."""

import functools
import json

import torch
from torch import nn
from torch.optim import LBFGS, SGD
from torch.utils.checkpoint import checkpoint

from rankmem import _hooks

STEPS = 5


def model():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))


def backward(net):
    loss = net(torch.ones(1, 2)).square().sum()
    loss.backward()
    return loss


def training(net, *optimizers, passes=1):
    def step():
        for _ in range(passes):
            backward(net)
        for optimizer in optimizers:
            optimizer.step()

    return step


def plain(net):
    return training(net, SGD(net.parameters()))


def accumulation(net):
    return training(net, SGD(net.parameters()), passes=3)


def several_optimizers(net):
    return training(net, *(SGD(layer.parameters()) for layer in net))


def no_forward_pass(net):
    backward(net)
    return training(net, *(SGD(layer.parameters()) for layer in net), passes=0)


def forward_pass_at_first_only(net):
    """As when a CUDA graph is captured after some steps of warm-up."""
    optimizer, passes = SGD(net.parameters()), iter((1, 1, 1, 0, 0))
    return lambda: training(net, optimizer, passes=next(passes))()  # noqa: PLW0108  (the next number at each call)


class Subclass(SGD):
    @torch.no_grad()
    def step(self, closure=None):
        return super().step(closure)


def subclass(net):
    return training(net, Subclass(net.parameters()))


def subclass_with_no_forward_pass(net):
    backward(net)
    return training(net, Subclass(net.parameters()), passes=0)


def wrapper_with_scheduler(net):
    class Wrapper(SGD):
        @torch.no_grad()
        def step(self, closure=None):
            inner.step()

    inner = Subclass(net.parameters())
    torch.optim.lr_scheduler.StepLR(inner, 1)  # wraps inner.step once more
    return training(net, Wrapper(net.parameters()))


def lbfgs(net):
    return functools.partial(LBFGS(net.parameters(), max_iter=4).step, lambda: backward(net))


def accelerate_accumulation(net):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    net, optimizer = accelerator.prepare(net, SGD(net.parameters()))

    def step():
        for _ in range(3):
            with accelerator.accumulate(net):
                accelerator.backward(net(torch.ones(1, 2)).sum())
                optimizer.step()

    return step


def a_new_model_each_time(_):
    def step():
        plain(model())()

    return step


def parameters_replaced(net):
    optimizer = SGD(net.parameters())
    replaced = []

    def step():
        replaced.append(model())
        optimizer.param_groups[0]["params"] = list(replaced[-1].parameters())
        training(replaced[-1], optimizer)()

    return step


def in_backward(net):
    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(lambda _, optimizer=SGD([weight]): optimizer.step())  # noqa: B008
    return training(net)


def in_backward_with_checkpoints(net):
    in_backward(net)
    return training(
        lambda x: functools.reduce(lambda x, layer: checkpoint(layer, x, use_reentrant=False), net, x),
    )


def adversaries(net):
    turns = plain(net), plain(model())
    return lambda: [turn() for turn in turns]


def counted(style, warm_up=0):
    step, counter = style(model()), _hooks._rank._steps
    for _ in range(warm_up):
        step()
    before = counter.count
    for _ in range(STEPS):
        step()
    return counter.count - before


exact = (plain, accumulation, several_optimizers, no_forward_pass, subclass, subclass_with_no_forward_pass, lbfgs)
exact += (wrapper_with_scheduler, accelerate_accumulation, a_new_model_each_time, parameters_replaced, in_backward)
exact += (forward_pass_at_first_only,)
counts = {style.__name__: counted(style) for style in exact}
# Each optimizer's first call after a forward pass of its own counts as a step.
counts |= {style.__name__: counted(style, warm_up=1) for style in (adversaries, in_backward_with_checkpoints)}
print(json.dumps(counts))

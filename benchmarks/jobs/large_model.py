"""Loads LLaMA-7B slowly and trains it, whole or with LoRA. Prints as JSON the longest that the probe held it up.

That is the CPU time of a step's hooks, or of the probe's thread from waking to sleeping again.
"""

import json
import sys
import time

import torch
from timed_steps import StepEnds
from transformers import AutoModelForCausalLM, LlamaConfig

from rankmem._reporter import Reporter

STEPS = 12


def time_turns():
    """Returns a list that gains the CPU time of each turn of the probe's thread."""
    turn, turns_seconds = Reporter._turn, []

    def timed(*arguments):
        began = time.thread_time()
        turn(*arguments)
        turns_seconds.append(time.thread_time() - began)

    Reporter._turn = timed
    return turns_seconds


def main(kind):
    turns_seconds = time_turns()
    slow_disk = torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: time.sleep(0.01))
    with slow_disk, torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False), dtype=torch.bfloat16)
    if kind == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    ends, tokens, hooks_seconds = StepEnds(optimizer), torch.zeros(1, 256, dtype=torch.long, device="cuda"), []
    for _ in range(STEPS):
        time.sleep(0.2)
        model(input_ids=tokens, labels=tokens).loss.backward()
        time.sleep(0.2)
        ends.restart()
        ends.step()
        hooks_seconds.append(ends.added_seconds())
        optimizer.zero_grad()
    print(json.dumps({"hook_seconds": max(hooks_seconds), "thread_seconds": max(turns_seconds)}))


if __name__ == "__main__":
    main(sys.argv[1])

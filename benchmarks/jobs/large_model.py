"""Loads LLaMA-7B slowly and trains it, whole or with LoRA. Prints as JSON the longest that the probe held it up.

That is the CPU time of a step's hooks, or of the probe's thread between two of the job's looks at its clock.
"""

import json
import sys
import time

import torch
from timed_steps import StepEnds, other_threads_seconds
from transformers import AutoModelForCausalLM, LlamaConfig

STEPS = 12


class OtherThreads:
    def __init__(self):
        self.longest_seconds, self._seconds = 0.0, other_threads_seconds()

    def pause(self, seconds):
        time.sleep(seconds)
        before, self._seconds = self._seconds, other_threads_seconds()
        self.longest_seconds = max(self.longest_seconds, self._seconds - before)


def main(kind):
    others = OtherThreads()
    slow_disk = torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: others.pause(0.01))
    with slow_disk, torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False), dtype=torch.bfloat16)
    if kind == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    ends, tokens, hooks_seconds = StepEnds(optimizer), torch.zeros(1, 256, dtype=torch.long, device="cuda"), []
    for _ in range(STEPS):
        others.pause(0.2)
        model(input_ids=tokens, labels=tokens).loss.backward()
        others.pause(0.2)
        ends.restart()
        ends.step()
        hooks_seconds.append(ends.added_seconds())
        optimizer.zero_grad()
    print(json.dumps({"hook_seconds": max(hooks_seconds), "thread_seconds": others.longest_seconds}))


if __name__ == "__main__":
    main(sys.argv[1])

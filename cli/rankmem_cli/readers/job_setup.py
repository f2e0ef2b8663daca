"""Reads how a job was set up, and where it failed, from its tracebacks and settings. The text comes squeezed."""

import re

from rankmem_core.oom.breakdown import Technique
from rankmem_core.oom.context import Phase

_TECHNIQUES: dict[Technique, re.Pattern[str]] = {
    "expandable_segments": re.compile(r"expandable_segments:(?:true|memorymapping)"),
    "max_split_size": re.compile(r"max_split_size_mb:\d"),
    "gradient_checkpointing": re.compile(r"utils/checkpoint\.py|(?:gradient|activation)_checkpointing[=:]true"),
    "sharded_optimizer": re.compile(r"zero/stage(?:_1_and_2|[12])\.py|zero_optimization_stage\.{0,40}[12]"),
    "sharded_parameters": re.compile(
        r"zero/stage3\.py|zero_optimization_stage\.{0,40}3|distributed/(?:_composable/)?fsdp/"
    ),
    "cpu_offload": re.compile(r"deepspeedcpuadam|cpuoffload:true|offload_optimizer[=:]\S{0,50}device[=:]cpu"),
    "quantized_weights": re.compile(r"bitsandbytes/(?:nn|autograd)/|load_in_[48]bit[=:]true"),
}
# An OOM message suggests this setting itself, which is no sign that it is on.
_SUGGESTION = re.compile(r"trysettingpytorch_\w{0,20}=expandable_segments:true")

# In order of precedence: a backward pass may run forward code, and a closure runs both inside the optimizer.
_PHASES: dict[Phase, re.Pattern[str]] = {
    "backward": re.compile(r"line\d+,in_?backward|\.backward\(|run_backward"),
    "generation": re.compile(r"line\d+,ingenerate|generation/utils\.py"),
    "evaluation": re.compile(r"line\d+,in(?:evaluation_loop|evaluate|validation_step|prediction_step)"),
    "forward": re.compile(r"line\d+,inforward"),
    "optimizer": re.compile(
        r"torch/optim/|optimizer\.step\(|line\d+,in(?:_optimizer_step|initialize_optimizer_states)"
    ),
    "loading": re.compile(r"line\d+,in(?:from_pretrained|load_state_dict)|torch/serialization\.py|module\._apply\(fn"),
}


def read_techniques(text: str) -> frozenset[Technique]:
    text = _SUGGESTION.sub("", text)
    return frozenset(technique for technique, sign in _TECHNIQUES.items() if sign.search(text))


def read_unsupported(text: str) -> frozenset[Technique]:
    return frozenset({"expandable_segments"} if "expandable_segmentsnotsupported" in text else ())


def read_phase(before_message: str) -> Phase | None:
    traceback = before_message.rpartition("mostrecentcalllast")[2]
    return next((phase for phase, sign in _PHASES.items() if sign.search(traceback)), None)

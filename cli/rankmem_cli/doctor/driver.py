"""Is the driver loaded, and what does NVML tell?"""

import asyncio
import re
from pathlib import Path

from rankmem_agent.gpu.gpus import GpuSource
from rankmem_cli.doctor.finding import Finding
from rankmem_core.wording import count
from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.control_pb2 import AgentStatus
from rankmem_proto.v1.machine_pb2 import Cards

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_LOAD = "Install the NVIDIA driver and load it: `nvidia-smi` as root does, and nvidia-persistenced does at boot."
_RESET = "Look for an Xid in `dmesg`. Then `rankmem pause`, reset the GPU or reboot, and `rankmem resume`."
_ALLOW = "Let it open /dev/nvidia*: no PrivateDevices or DeviceAllow in its unit, and no device cgroup."
# Keyed by part of the error's text.
_FIXES = {
    "wrong pynvml": "pip uninstall -y pynvml nvidia-ml-py3 && pip install --force-reinstall 'nvidia-ml-py>=12.560.30'",
    "Not Loaded": _LOAD,
    "version mismatch": "The library is not the loaded driver's. Reboot, or `rankmem pause` and reload the driver.",
    "Library Not Found": "Install libnvidia-ml.so.1. A container needs NVIDIA_DRIVER_CAPABILITIES=utility.",
    "Permissions": _ALLOW,
    "operating system": _ALLOW,
    "Unknown Error": f"A container that has lost its devices must be made anew. Otherwise: {_RESET}",
}


def check(status: AgentStatus | None, root: Path = Path("/")) -> list[Finding]:
    """Uses the agent's reading if there is one: its permissions are what matter, and it may be paused for a reset."""
    gpus = status.cards if status else asyncio.run(_read_in_a_child())
    driver = _driver(gpus, root)
    if driver.status == "warning":
        return [driver, Finding("nvml", "skipped", "there is no driver")]
    return [driver, _nvml(gpus, "the agent" if status else "this command")]


async def _read_in_a_child() -> Cards:
    source = GpuSource()
    try:
        while (gpus := source.summary()).state == machine_pb2.NVML_STATE_STARTING:
            await source.read()
            await asyncio.sleep(0.05)
        return gpus
    finally:
        await source.close()


def _driver(gpus: Cards, root: Path) -> Finding:
    if version := re.search(r"\s(\d{3}\.[\d.]+)\s", _text(root / "proc/driver/nvidia/version")):
        return Finding("driver", "ok", f"{version[1]} is loaded")
    if gpus.state in (machine_pb2.NVML_STATE_PAUSED, machine_pb2.NVML_STATE_STARTING) or "wrong pynvml" in gpus.error:
        return Finding("driver", "skipped", "no kernel module is in sight, and NVML has not been asked")
    if "Not Loaded" in gpus.error or (gpus.state == machine_pb2.NVML_STATE_ABSENT and _has_gpu(root)):
        return Finding("driver", "failed", "the NVIDIA driver is not loaded", _LOAD)
    if gpus.state == machine_pb2.NVML_STATE_ABSENT:
        fix = "On a machine with no GPU there is nothing to do: ranks' host memory is still watched."
        return Finding("driver", "warning", "there is no NVIDIA GPU or driver", fix)
    return Finding("driver", "ok", "NVML finds one")  # WSL has no kernel module of NVIDIA's


def _nvml(gpus: Cards, who: str) -> Finding:
    if gpus.state == machine_pb2.NVML_STATE_PAUSED:
        return Finding("nvml", "warning", "the agent is paused", "When the work on the GPUs is done: rankmem resume")
    if gpus.state == machine_pb2.NVML_STATE_STARTING:
        return Finding("nvml", "warning", "the agent has not read it yet", "Try again in ten seconds.")
    fix = next((fix for words, fix in _FIXES.items() if words in gpus.error), _RESET)
    if gpus.state != machine_pb2.NVML_STATE_OK:
        return Finding("nvml", "failed", f"{who} gets no figures: {gpus.error}", fix)
    instances = sum(bool(gpu.parent_uuid) for gpu in gpus.cards)
    detail = f"{who} reads {count(len(gpus.cards), 'GPU')}" + (f", {instances} of them MIG instances" * bool(instances))
    if gpus.error:
        return Finding("nvml", "failed" if gpus.lost_cards else "warning", f"{detail}, but not all: {gpus.error}", fix)
    if not gpus.cards:
        return Finding(
            "nvml", "failed", detail, "Compare with `nvidia-smi -L`. A container needs to be given the GPUs."
        )
    if not all(gpu.HasField("total_bytes") for gpu in gpus.cards):
        fix = "Unified memory has no such figures. A GPU in MIG mode needs instances that the agent may open."
        return Finding("nvml", "warning", f"{detail}, but not every size, so there is no headroom", fix)
    if any(gpu.holders_incomplete for gpu in gpus.cards):
        fix = "Early drivers of the 535 series garble it: upgrade. Jetson has none."
        return Finding("nvml", "warning", f"{detail}, but no whole list of their processes", fix)
    return Finding("nvml", "ok", detail)


def _has_gpu(root: Path) -> bool:
    devices = (root / "sys/bus/pci/devices").glob("*")
    return any(
        _text(each / "vendor").startswith(_NVIDIA) and _text(each / "class")[:4] == _DISPLAY_CLASS for each in devices
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""Lightning, which moves the model to the CPU before it lets an OOM out."""

from rankmem._integrations.base import Integration, Listeners
from rankmem._patching import wrap_in


class Lightning(Integration):
    def watch(self, listeners: Listeners) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wrap_in("breakdown", f"{package}.trainer.trainer", "Trainer._teardown", before=listeners.freeing_model)

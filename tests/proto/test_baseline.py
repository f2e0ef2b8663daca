"""The check behind `make check-proto` catches each kind of breaking change, and lets additions pass."""

import runpy
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

BASELINE = runpy.run_path(str(Path(__file__).with_name("baseline.py")))


class Protocol:
    def __init__(self):
        self.files = BASELINE["current_files"]()

    def remove(self, path):
        siblings, found = self._locate(path)
        siblings.remove(found)

    def change(self, path, **values):
        found = self.find(path)
        for name, value in values.items():
            if value is None:
                found.ClearField(name)
            else:
                setattr(found, name, value)

    def find(self, path):
        return self._locate(path)[1]

    def _locate(self, path):
        scopes = self.files
        for name in path.split("."):
            lists = [value for scope in scopes for _, value in scope.ListFields() if hasattr(value, "add")]
            siblings, found = next((items, item) for items in lists for item in items if item.name == name)
            scopes = [found]
        return siblings, found


@pytest.mark.parametrize(
    "path",
    ["Goodbye", "Sample.steps", "Outcome", "Outcome.OUTCOME_FATAL", "QueryService", "QueryService.ListJobs"],
)
def test_a_removal_fails(path):
    protocol = Protocol()
    protocol.remove(path)
    with pytest.raises(SystemExit, match=rf"rankmem\.v1\.{path} "):
        BASELINE["check"](protocol.files)


CHANGES = {
    "renumbered field": ("Sample.steps", {"number": 99}),
    "renamed field": ("Sample.steps", {"name": "iterations"}),
    "retyped field": ("Sample.steps", {"type": Field.TYPE_SINT64}),
    "field of another message": ("Allocator.low", {"type_name": ".rankmem.v1.Pile"}),
    "field made repeated": ("Sample.steps", {"label": Field.LABEL_REPEATED}),
    "field made optional": ("Sample.steps", {"proto3_optional": True}),
    "field no longer optional": ("Identity.rank", {"proto3_optional": None, "oneof_index": None}),
    "field put in a oneof": ("RankMessage.ack_id", {"oneof_index": 0}),
    "field taken from a oneof": ("RankMessage.oom", {"oneof_index": None}),
    "retyped map": ("CollectorMessage.RisksEntry.key", {"type": Field.TYPE_UINT32}),
    "renumbered enum value": ("Outcome.OUTCOME_FATAL", {"number": 99}),
    "other request": ("QueryService.ListJobs", {"input_type": ".rankmem.v1.RecordsRequest"}),
    "other reply": ("QueryService.ListJobs", {"output_type": ".rankmem.v1.RecordsReply"}),
    "requests no longer a stream": ("RankService.Watch", {"client_streaming": False}),
    "replies made a stream": ("QueryService.ListJobs", {"server_streaming": True}),
}


@pytest.mark.parametrize(("path", "values"), CHANGES.values(), ids=CHANGES)
def test_a_change_fails(path, values):
    protocol = Protocol()
    protocol.change(path, **values)
    with pytest.raises(SystemExit, match=rf"rankmem\.v1\.{path} "):
        BASELINE["check"](protocol.files)


def test_additions_pass():
    protocol = Protocol()
    protocol.find("Sample").field.add(name="new", number=99, type=Field.TYPE_BOOL)
    protocol.find("RankMessage").field.add(name="new", number=99, type=Field.TYPE_BOOL, oneof_index=0)
    protocol.find("Outcome").value.add(name="OUTCOME_NEW", number=99)
    protocol.find("QueryService").method.add(name="New")
    protocol.files[0].message_type.add(name="New")
    BASELINE["check"](protocol.files)

"""Gives each storage on a card to the first part that claims it. It reads only what tensors know of themselves."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Iterator

from rankmem._heap import attributes, tensors_in


class Ledger:
    def __init__(self, torch: Any) -> None:
        self.bytes_on: dict[int, Counter[str]] = defaultdict(Counter)
        self._tensor_class = torch.Tensor
        self._strided = torch.strided
        self._no_dispatch = torch._C._disabled_torch_dispatch_impl
        self._claimed: set[int] = set()

    def claim(self, part: str, holder: Any) -> None:
        for tensor in self.plain(holder):
            self.claim_one(part, tensor)

    def claim_one(self, part: str, tensor: Any) -> int:
        """Returns the bytes that were not yet claimed."""
        identity, size_bytes = storage_of(tensor)
        if not tensor.is_cuda or identity in self._claimed:
            return 0
        self._claimed.add(identity)
        self.bytes_on[tensor.get_device()][part] += size_bytes
        return size_bytes

    def plain(self, holder: Any) -> Iterator[Any]:
        """The tensors in `holder` that have memory of their own. A wrapper such as DTensor only pretends to."""
        for tensor in tensors_in(holder, self._tensor_class):
            if type(tensor).__torch_dispatch__ is self._no_dispatch:
                if tensor.layout is self._strided:
                    yield tensor
            elif hasattr(type(tensor), "__tensor_flatten__"):
                yield from self.plain([getattr(tensor, name, None) for name in tensor.__tensor_flatten__()[0]])

    def shards(self, parameter: Any) -> Iterator[Any]:
        """What this rank keeps of a parameter. ZeRO-3 empties the parameter, and keeps its part beside it."""
        return self.plain(attributes(parameter).get("ds_tensor", parameter))


def storage_of(tensor: Any) -> tuple[int, int]:
    """Its identity and its size. The address would not do: asking for it makes a copy-on-write storage copy itself."""
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # such as a tensor inside vmap
        return 0, 0
    return storage._cdata, storage.nbytes()


def bytes_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]

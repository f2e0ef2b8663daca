"""Trains on two million rows of Python objects, which forked DataLoader workers share with their parent.

Anything that walks the parent's heap writes to each object's reference count, so the kernel copies the shared pages.
Right: the RAM (anonymous PSS) of the parent and its workers grows by under 5%, which the job asserts.
"""

import gc

import torch
from common import family_pss_mib, language_model, train_step
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, count: int) -> None:
        self.rows = [{"label": 0, "tokens": [1, 2, 3, 4, 5, 6, 7, 8]} for _ in range(count)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self.rows[index]["tokens"])


def main() -> None:
    model = language_model(width=512, layers=2)
    optimizer = torch.optim.AdamW(model.parameters())
    dataset = Rows(2_000_000)
    gc.collect()  # so that Python's own next full collection is far off
    batches = iter(DataLoader(dataset, batch_size=8, num_workers=2, multiprocessing_context="fork"))
    next(batches)
    before = family_pss_mib()
    for _ in range(100):
        train_step(model, optimizer, next(batches).flatten().cuda(), seconds=0.08)
    after = family_pss_mib()
    print(f"PSS went from {before} to {after} MiB")
    assert after < 1.05 * before


if __name__ == "__main__":
    main()

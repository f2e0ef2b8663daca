"""A rank with forked and with spawned DataLoader workers, which do what would make any other process a rank."""

import torch


class Batches(torch.utils.data.Dataset):
    def __init__(self, use_cuda):
        self._use_cuda = use_cuda

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self._use_cuda:
            torch.empty(8, device="cuda")
        else:
            torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        return torch.ones(8)


def main():
    model = torch.nn.Linear(8, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    for method, workers, epochs in (("fork", 2, 3), ("spawn", 1, 1)):
        batches = Batches(use_cuda=method == "spawn")
        loader = torch.utils.data.DataLoader(batches, num_workers=workers, multiprocessing_context=method)
        for _ in range(epochs):
            for batch in loader:
                model(batch.cuda()).sum().backward()
                optimizer.step()
    print("done")


if __name__ == "__main__":
    main()

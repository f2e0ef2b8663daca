import contextlib
import threading
from types import SimpleNamespace

import torch  # noqa: F401  (a call site is told from torch's own files)

from rankmem._ooms import OomTracker
from rankmem._recovery import Progress


def test_a_library_error_that_two_threads_find_at_once_is_one_oom():
    both_inside, sent = threading.Barrier(2), []

    def context_of(found):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait(0.2)
        return {"source": found.source}

    context = SimpleNamespace(context_of=context_of, progress=lambda: Progress(0, 0, 0, 0, 0, 0), send=sent.append)
    tracker, error = OomTracker(context, "p"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
    threads = [threading.Thread(target=tracker.shown, args=(error,)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [(oom.id, oom.source) for oom in sent] == [("p-1", "cuBLAS")]

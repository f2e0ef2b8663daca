"""Small jobs that share one import of torch: for each name on stdin, a forked child plays that function.

Each is a job of its own, with the line as its id.
"""

import contextlib
import os
import signal
import sys

import torch
import torch._dynamo  # an optimizer would load it again in each child

from rankmem import _reporter

MIB = 1 << 20


def ballast(mib, gpu=0):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=f"cuda:{gpu}")


def step():
    weight = torch.ones(8, device="cuda", requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight]).step()


def overflow():
    ballast(1 << 22)


def catch_an_oom():
    with contextlib.suppress(torch.OutOfMemoryError):
        overflow()


def read_line():
    return b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b"")).decode()  # unbuffered: children share the pipe


def pause():
    print(f"{os.environ['RANKMEM_JOB_ID']} waits", flush=True)
    read_line()


def first_allocation():
    overflow()


def settle_in():
    step()
    pause()


def uncaught():
    settle_in()
    overflow()


def wrapped():
    settle_in()
    try:
        overflow()
    except torch.OutOfMemoryError as error:
        raise ValueError("the step failed") from error


def sys_exit_1():
    settle_in()
    catch_an_oom()
    sys.exit(1)


def os_exit_1():
    settle_in()
    catch_an_oom()
    os._exit(1)


def killed():
    settle_in()
    try:
        overflow()
    except torch.OutOfMemoryError:
        pause()
        os.kill(os.getpid(), signal.SIGKILL)


def exit_0():
    settle_in()
    catch_an_oom()


def went_on():
    settle_in()
    catch_an_oom()
    step()
    sys.exit(1)


def no_cuda():
    weight = torch.ones(8, requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight]).step()
    pause()
    sys.exit(torch.cuda.is_initialized())


def two_cards():
    kept = ballast(300, gpu=0), ballast(700, gpu=1)
    step()
    pause()
    return kept


def capped():
    """Its cache of 600 MiB must go before 700 MiB fit under the cap, and 1,100 MiB never do."""
    torch.cuda.set_per_process_memory_fraction(1024.5 * MIB / torch.cuda.get_device_properties(0).total_memory)
    ballast(600)
    ballast(700)
    ballast(1100)


def peak_reset():
    ballast(900)
    pause()
    torch.cuda.reset_peak_memory_stats()
    ballast(100)
    step()


def spike():
    kept = ballast(100)
    ballast(400)
    step()
    pause()
    return kept


def stubborn():
    for part in range(2):
        for _ in range(20):
            catch_an_oom()
            step()
        if part == 0:
            pause()
    print("result", torch.cuda.memory_stats()["num_ooms"], torch.cuda.max_memory_allocated(), flush=True)
    catch_an_oom()
    sys.exit(3)


def main():
    while job_id := read_line():
        os.environ["RANKMEM_JOB_ID"] = job_id
        if not (child := os.fork()):
            if "frozen" not in job_id:  # or a job that dies at once would lose what a slow agent had not read
                _reporter.ACK_WAIT_SECONDS = 60
            globals()[job_id.partition(":")[0]]()
            return
        print(f"{job_id} ended with {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}", flush=True)


if __name__ == "__main__":
    main()

import time


def wait_for(condition, what, seconds=90):
    """Returns the first true value. The limit is generous, since it is only there to end a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.1)
    return value

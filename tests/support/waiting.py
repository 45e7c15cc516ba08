import time


def until(condition, seconds=300):
    """The condition's first true value. A long wait asks less often, as many conditions start a process."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(0.1 if waited < 3 else 0.4)
    return value

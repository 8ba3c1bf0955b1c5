"""Functions for worker processes to import."""

import os
import time
from pathlib import Path


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def power(base, exponent=2):
    return base**exponent


def raises(kind):
    raise Awkward(1, 2) if kind == "awkward" else KeyError(kind)


def returns_a_lambda(_):
    return lambda: None


def meet(folder, count):
    """Return only once `count` processes are here at the same time."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return os.getpid()

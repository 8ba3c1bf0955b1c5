"""One hard batch, beside the usual stack with the right numbers and with a guess."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import ROOT, table

# isort: split
from hard_server import trial

USUAL = ROOT / "benchmarks" / "usual_stack.py"
BATCH = ROOT / "tests" / "support" / "sdk_batches.py"
EXAMPLE = ROOT / "examples" / "prompts.py"
CONTENDERS = {
    "runpool, with a transport": [EXAMPLE],
    "the same, and no quota headers": [EXAMPLE],
    "runpool, with no transport": [BATCH, "openai", "adaptive"],
    "usual stack, told 20 at once and 40 a second": [USUAL, 20, 40],
    "usual stack, guessing 50 and 100": [USUAL, 50, 100],
}


def row(name):
    script, *arguments = CONTENDERS[name]
    time.sleep(5 * list(CONTENDERS).index(name))  # so that they do not all import the SDK at once
    with tempfile.TemporaryDirectory() as folder:
        return trial(script, Path(folder), *arguments, advertises="no quota" not in name)


def run():
    with ProcessPoolExecutor(len(CONTENDERS)) as pool:
        results = dict(zip(CONTENDERS, pool.map(row, CONTENDERS), strict=True))
    shares = ("refused", "quota used")
    rows = [
        [name, *(f"{n:.1%}" if what in shares else f"{n:.0f}" for what, n in found.items())]
        for name, found in results.items()
    ]
    return table(["contender", *next(iter(results.values()))], rows)

"""One hard batch, beside the usual stack with the right numbers and with a guess."""

import tempfile
from pathlib import Path

from harness import ROOT, table

# isort: split
from hard_server import trial

USUAL = ROOT / "benchmarks" / "usual_stack.py"
BATCH = ROOT / "tests" / "support" / "sdk_batches.py"
EXAMPLE = ROOT / "examples" / "hard_batch.py"
CONTENDERS = {
    "runpool, with a transport": [EXAMPLE],
    "the same, and no quota headers": [EXAMPLE],
    "runpool, with no transport": [BATCH, "openai", "adaptive"],
    "usual stack, told 20 at once and 40 a second": [USUAL, 20, 40],
    "usual stack, guessing 50 and 100": [USUAL, 50, 100],
}


def run():
    rows = []
    for name, (script, *numbers) in CONTENDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            found = trial(script, Path(folder), *numbers, advertises="no quota" not in name)
        shown = [
            f"{n:.1%}" if what in ("refused", "quota used") else f"{n:.0f}"
            for what, n in found.items()
        ]
        rows.append([name, *shown])
    return table(["contender", *found], rows)

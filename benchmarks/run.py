"""Run the benchmarks, or those named, and write their tables into the docs."""

import importlib
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from harness import ROOT

SECTIONS = [
    "core",
    "options",
    "doors",
    "batches",
    "ingest",
    "fair",
    "workers",
    "features",
    "rates",
    "scale",
    "growth",
    "history",
    "checkpoint",
    "blocking",
    "transport",
    "hard_batch",
    "adaptive",
    "adaptive_runs",
    "adaptive_batches",
    "adaptive_quotas",
    "adaptive_nginx",
    "adaptive_http",
    "threads",
    "processes",
    "redis",
    "redis_latency",
]
PACKAGES = (
    "anyio trio coredis httpx streamable aiometer aiostream aioitertools asyncio-pool aiolimiter "
    "aiojobs stamina diskcache joblib pyrate-limiter redis-rate-limiters "
    "aiodataloader batched async-batcher"
)


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES.split())
    return (
        f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}; {packages}."
    )


def write(section, text):
    print(f"{text}\n", flush=True)
    page = ROOT / "docs" / f"{'adaptive-' * section.startswith('adaptive')}benchmarks.md"
    block = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    filled = block.sub(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text("utf-8"))
    page.write_text(filled, "utf-8")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no benchmark called {', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    write("machine", machine())
    for name in sys.argv[1:] or SECTIONS:
        write(name, importlib.import_module(f"bench_{name}").run())

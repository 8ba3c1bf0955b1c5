"""Run the benchmarks that are in the docs, or those named, and write their tables there."""

import importlib
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from harness import HAS_PYARALLEL, ROOT

PAGES = ROOT / "docs" / "benchmarks.md", ROOT / "benchmarks" / "README.md"
# These help to find a regression, and are only printed. After a colon comes the function to call.
OTHERS = [
    "growth",
    "history",
    "scale:times",
    "checkpoint:more",
    "adaptive_runs",
    "adaptive_http",
    "redis_latency",
]
PACKAGES = (
    "anyio trio coredis httpx streamable aiometer aiostream aioitertools asyncio-pool aiolimiter "
    "aiojobs stamina diskcache joblib pyrate-limiter redis-rate-limiters "
    "aiodataloader batched async-batcher"
) + " pyarallel" * HAS_PYARALLEL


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
    block = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in PAGES:
        filled = block.sub(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text("utf-8"))
        page.write_text(filled, "utf-8")


if __name__ == "__main__":
    named = re.findall(r"<!-- (\w+) -->", "".join(page.read_text("utf-8") for page in PAGES))
    sections = [name for name in named if name not in ("machine", "end")]
    if unknown := set(sys.argv[1:]) - {*sections, *OTHERS}:
        choices = ", ".join(sections + OTHERS)
        sys.exit(f"no benchmark called {', '.join(unknown)}: choose from {choices}")
    write("machine", machine())
    for name in sys.argv[1:] or sections:
        module, _, function = name.partition(":")
        write(name, getattr(importlib.import_module(f"bench_{module}"), function or "run")())

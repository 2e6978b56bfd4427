"""Run each topic in a process of its own, and rewrite its table in docs/benchmarks.md."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import SkipTest

from benchmarks.harness import ROOT, table

PAGE = ROOT / "docs" / "benchmarks.md"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def topics() -> list[str]:
    """The modules that define ``run``. They are not imported here, since each loads heavy peers."""
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in modules if re.search(r"^def run\(", path.read_text("utf-8"), re.MULTILINE)]


def hardware(cores: int) -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = name[1] if name else platform.processor() or platform.machine()
    versions = f"Python {platform.python_version()}, torch {version('torch')}, Numba {version('numba')}"
    return f"{cores} core{'s' * (cores > 1)} of {processor}; {versions}"


def rewrite(topic: str, heading: str, body: str) -> None:
    """Replace what lies between the topic's markers, or add a section for it."""
    start, end = f"<!-- {topic} -->", f"<!-- /{topic} -->"
    page = PAGE.read_text("utf-8")
    if start not in page:
        page += f"\n## {heading}\n\n{start}\n{end}\n"
    PAGE.write_text(f"{page[: page.index(start)]}{start}\n{body}\n{page[page.index(end) :]}", "utf-8")


def measure(topic: str, cores: int, write: bool) -> int:
    """Run one topic in this process. The exit status is 1 if a row misses its target."""
    try:
        module = importlib.import_module(f"benchmarks.{topic}")
        rows = module.run()
    except (SkipTest, ModuleNotFoundError) as reason:
        if str(getattr(reason, "name", "")).startswith(("torchsysid", "benchmarks", "tests")):
            raise  # a fault of ours, not a peer that is missing
        print(f"{topic}: skipped: {reason}. docs/benchmarks.md says what is needed")
        return 2
    body = f"{table(rows)}\n\n`python -m benchmarks {topic} --cores {cores}`, on {hardware(cores)}."
    print(f"\n{body}", flush=True)
    if write:
        rewrite(topic, (module.__doc__ or topic).splitlines()[0].rstrip("."), body)
    return int(any(row.missed for row in rows))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topic", nargs="*", help=f"by default all: {', '.join(topics())}")
    parser.add_argument("--cores", type=int, default=1, help="for both sides (default 1: most peers use one)")
    parser.add_argument("--print-only", action="store_true", help="leave the page as it is")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.topic) - set(topics()):
        parser.error(f"there is no topic {', '.join(sorted(unknown))}. Choose from {', '.join(topics())}")
    if options.worker:
        return measure(options.topic[0], options.cores, not options.print_only)
    if hasattr(os, "sched_setaffinity"):  # JAX ignores the variables below
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(options.cores))
    command = [sys.executable, "-m", "benchmarks", "--worker", f"--cores={options.cores}"]
    command += ["--print-only"] * options.print_only
    statuses = [
        subprocess.run([*command, topic], cwd=ROOT, env=environment).returncode
        for topic in options.topic or topics()
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())

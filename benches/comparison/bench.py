"""Running commands in turns, and measuring them."""

import math
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MIB = 1 << 20
CORES = len(os.sched_getaffinity(0))


class Unavailable(Exception):
    """What a suite needs and this machine lacks."""


def shell(command: str) -> str:
    """Ends the program if the command fails."""
    done = subprocess.run(["bash", "-o", "pipefail", "-ec", command], capture_output=True, text=True, cwd="/")
    if done.returncode != 0:
        sys.exit(f"failed: {command}\n{done.stdout}{done.stderr}")
    return done.stdout


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise Unavailable(", ".join(missing))


def mebibytes(*paths: Path) -> float:
    """Without the uncompressed WAL that pg_basebackup adds."""
    if not paths:
        return 0
    lines = shell(f"du -sbD --exclude 'pg_wal*' {' '.join(map(str, paths))}").splitlines()
    return sum(int(line.split()[0]) for line in lines) / MIB


def warm(*paths: Path) -> None:
    shell(f"find {' '.join(map(str, paths))} -type f -exec cat {{}} + >/dev/null")


def evict(path: Path) -> None:
    os.sync()
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Result:
    seconds: float
    #: Of the whole machine, so that the server's share and the kernel's count too.
    cpu_seconds: float
    #: Of the command's largest process.
    peak_mib: float
    size_mib: float = 0


def busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def measure(command: str) -> Result:
    with tempfile.NamedTemporaryFile("r") as peak:
        began, busy = time.monotonic(), busy_seconds()
        shell(f"command time -o {peak.name} -f %M bash -o pipefail -ec {shlex.quote(command)}")
        return Result(time.monotonic() - began, busy_seconds() - busy, int(peak.read()) / 1024)


class Bench:
    def __init__(self, work: Path, runs: int, bindir: Path | None, stock_combine: str | None, chart: Path | None):
        subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=ROOT, check=True)
        subprocess.run([ROOT / "tests/run", "--install-only"], check=True)
        if not shutil.which("time"):
            sys.exit("benches/compare needs GNU time")
        target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
        work.mkdir(parents=True, exist_ok=True)
        # The server's user runs it too, and may not be able to reach the checkout.
        (work / "bin").mkdir(exist_ok=True)
        shutil.copy(target / "release/pbackup", work / "bin")
        os.environ["PATH"] = f"{work / 'bin'}:{os.environ['PATH']}"
        self.work, self.out, self.runs = work, work / "out", runs
        self.bindir, self.stock_combine, self.chart = bindir, stock_combine, chart

    def race(
        self,
        source_mib: float,
        commands: dict[str, str],
        outputs: Sequence[Path] = (),
        prepare: Callable[[], object] = lambda: None,
    ) -> dict[str, Result]:
        """Each command writes to some of `outputs`, or to `out`. Ratios are to the first."""
        outputs = outputs or [self.out]
        runs: dict[str, list[Result]] = {name: [] for name in commands}
        for _ in range(self.runs):
            for name, command in commands.items():
                shell(f"rm -rf {' '.join(map(str, outputs))}")
                prepare()
                os.sync()
                runs[name].append(measure(command))
                runs[name][-1].size_mib = mebibytes(*filter(Path.exists, outputs))
        shell(f"rm -rf {' '.join(map(str, outputs))}")
        results = {name: median(results) for name, results in runs.items()}
        first = next(iter(results.values()))
        print(f"{'':46}seconds  faster  CPU s/GiB  peak MiB  size MiB  of first")
        for name, result in results.items():
            print(
                f"{name:46}{result.seconds:7.2f} {first.seconds / result.seconds:7.2f}"
                f" {result.cpu_seconds * 1024 / source_mib:10.2f} {result.peak_mib:9.0f}"
                f" {result.size_mib:9.1f} {result.size_mib / (first.size_mib or math.nan):9.3f}"
            )
        print(flush=True)
        return results


def median(results: list[Result]) -> Result:
    columns = zip(*(vars(result).values() for result in results))
    return Result(*map(statistics.median, columns))

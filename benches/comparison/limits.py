"""What could cap a large machine: the source's disks, long chains, and work that one thread does."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from .bench import MIB, Bench, evict, mebibytes, require, shell, warm
from .cluster import AS_SERVER_USER, running
from .disk import mounted
from .take import COLUMNS, release_1

DISK_MEGABYTES_PER_SECOND = 40
POLL_SECONDS = 0.005


def sources(bench: Bench) -> None:
    """A tablespace on each of three slow disks, and then a backup that is striped over them."""
    with ExitStack() as stack:
        disks = [stack.enter_context(mounted(bench.work / f"disk-{index}", 1000)) for index in range(3)]
        cluster = stack.enter_context(running(bench, "spread", rows=1000))
        stack.callback((cluster.home / "ready").unlink)
        for index, disk in enumerate(disks):
            shell(f"chmod 1777 {disk.path}; {AS_SERVER_USER}mkdir {disk.path}/space")
            cluster.sql(
                f"CREATE TABLESPACE s{index} LOCATION '{disk.path}/space';"
                f"CREATE TABLE t{index} TABLESPACE s{index} AS SELECT s.* FROM sales s, generate_series(1, 2400);"
                "VACUUM FREEZE; CHECKPOINT"
            )
        spaces, stripe = [disk.path / "space" for disk in disks], [disk.path / "backup" for disk in disks]
        os.sync()
        for disk, space in zip(disks, spaces):
            warm(space)  # A disk that is being read absorbs less, so the stripes would be uneven by chance.
            disk.set_speed(DISK_MEGABYTES_PER_SECOND)
        shell(f"{cluster.take} -Z none {' '.join(f'-o {path}' for path in stripe)}")
        print("the stripes have", ", ".join(f"{mebibytes(path):.0f}" for path in stripe), "MiB\n")
        out = bench.out
        moved = " ".join(f"-T {space}={out}/{index}" for index, space in enumerate(spaces))
        for name, command, read in [
            ("take", f"{cluster.take} -Z lz4 -o {out}", spaces),
            ("verify", f"pbackup verify {stripe[0]}", stripe),
            ("combine", f"pbackup combine {stripe[0]} -o {out}/data {moved}", stripe),
        ]:
            ideal = mebibytes(*read) * MIB / 1e6 / (DISK_MEGABYTES_PER_SECOND * len(disks))
            commands = {name: command} | release_1(name, command)
            results = bench.race(mebibytes(*read), commands, prepare=lambda: [evict(path) for path in read])
            for who, result in results.items():
                print(f"{who}: {ideal / result.seconds:.0%} of the disks' summed speed\n")
        disks[1].set_speed(DISK_MEGABYTES_PER_SECOND / 2)
        for space in spaces:
            evict(space)
        report = json.loads(shell(f"{cluster.take} -Z lz4 -o {out} --json; rm -r {out}"))
        print(f"with {disks[1].path} at half its speed, the summary names {report['bottleneck']['path']}")


def cold(bench: Bench) -> None:
    """A cold take, beside the two things that it has to do."""
    with running(bench) as cluster:
        size, base, take = cluster.mebibytes(), cluster.data / "base", f"{cluster.take} -o {bench.out} -Z"
        takes = {spec: f"{take} {spec}" for spec in ("lz4", COLUMNS)}
        warmed = bench.race(size, {f"warm, {spec}": line for spec, line in takes.items()}, prepare=lambda: warm(base))
        commands = {"bare cold read": f"find {base} -type f -print0 | xargs -0 -P4 -n64 cat >/dev/null"}
        commands |= {f"cold, {spec}": line for spec, line in takes.items()} | release_1("cold, lz4", takes["lz4"])
        results = bench.race(size, commands, prepare=lambda: evict(base))
        for spec in takes:
            floor = max(warmed[f"warm, {spec}"].seconds, results["bare cold read"].seconds)
            print(f"cold, {spec}: {results[f'cold, {spec}'].seconds / floor:.2f} times the larger")


class CpuSeconds(NamedTuple):
    #: Of the busiest thread that neither more jobs nor more devices multiply.
    serial: float
    #: Of the busiest feeder. Each source device has at least one.
    feeder: float
    whole: float


def thread_seconds(command: str) -> CpuSeconds:
    """The first thread's time is exact. Another may have run for one poll longer than it shows."""
    child = subprocess.Popen(shlex.split(command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
    threads: dict[Path, tuple[str, float]] = {}
    has_ended = False
    while not has_ended:
        time.sleep(POLL_SECONDS)
        has_ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None
        for task in Path(f"/proc/{child.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                nanoseconds = int((task / "schedstat").read_text().split()[0])
                threads[task] = (task / "comm").read_text().strip(), nanoseconds / 1e9
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        raise SystemExit(f"failed: {command}")
    return CpuSeconds(
        serial=max(seconds for name, seconds in threads.values() if name not in ("feeder", "worker", "writer")),
        feeder=max((seconds for name, seconds in threads.values() if name == "feeder"), default=0),
        whole=usage.ru_utime + usage.ru_stime,
    )


def medians(bench: Bench, command: str) -> CpuSeconds:
    runs = []
    for _ in range(bench.runs):
        runs.append(thread_seconds(command))
        shutil.rmtree(bench.out, ignore_errors=True)
    return CpuSeconds(*map(statistics.median, zip(*runs)))


def serial(bench: Bench) -> None:
    """What one thread would allow, if the work of all the others were shared out among enough cores."""
    require("age-keygen")
    with running(bench) as cluster:
        parent, key, out = bench.work / "parent", bench.work / "key", bench.out
        shell(f"rm -rf {parent} {key}; age-keygen -o {key}; {cluster.take} --changes hashes -o {parent}")
        cluster.change(1)
        cluster.sql("CHECKPOINT")
        warm(cluster.data / "base", parent)
        gigabytes = cluster.mebibytes() * MIB / 1e9
        commands = {
            "take": f"{cluster.take} -o {out}",
            "take, by hashes": f"{cluster.take} -i {parent} --changes hashes -o {out}",
            "take, encrypted": f"{cluster.take} --encrypt-to {shell(f'age-keygen -y {key}').strip()} -o {out}",
            "restore": f"pbackup combine {parent} -o {out}",
        }
        for name, command in commands.items():
            cpu = medians(bench, command)
            print(
                f"{name:20}serial {cpu.serial:.3f} s, which allows {gigabytes / cpu.serial:.0f} GB/s;"
                f" feeder {cpu.feeder:.3f} s; all {cpu.whole / (cluster.mebibytes() / 1024):.2f} s/GiB"
            )
        shell(f"rm -rf {parent} {key}")


def chains(bench: Bench) -> None:
    """CPU seconds, on a cluster that has little beside its catalogs."""
    repo = bench.work / "chain-repo"
    with running(bench, "fresh", rows=1000) as cluster:
        take = f"{cluster.take} -N --changes hashes"
        shell(f"rm -rf {repo} {bench.out}; pbackup init {repo}")
        for length in range(1, 201):
            cluster.sql(f"UPDATE sales SET price = price + 1 WHERE id = {length}")
            taken = shell(f"{take} --repo {repo} {'-i latest' if length > 1 else ''} --json")
            if length not in (25, 200):
                continue
            newest = json.loads(taken)["destinations"][0]["path"]
            commands = {
                "restore": f"pbackup combine {newest} -N -o {bench.out}",
                "next incremental": f"{take} -i {newest} -o {bench.out}",
            }
            commands |= {k: v for name, command in commands.items() for k, v in release_1(name, command).items()}
            for name, command in (commands | {"verify --repo": f"pbackup verify --repo {repo}"}).items():
                print(f"a chain of {length:3}, {name:30}{medians(bench, command).whole:6.2f} CPU s", flush=True)
    shutil.rmtree(repo)


def wide_chain(bench: Bench) -> None:
    """A chain of many files, of which each backup has changed one."""
    home, files, length = bench.work / "wide", 10_000, 50
    source, newest, out = home / "source", home / str(length), bench.out
    shell(f"rm -rf {home}; mkdir -p {source}")
    for number in range(files):
        (source / str(number)).write_bytes(bytes(16 << 10))
    for number in range(1, length + 1):
        (source / str(number)).write_bytes(os.urandom(16 << 10))
        shell(f"pbackup take {source} -N -o {home}/{number} {f'-i {home}/{number - 1}' if number > 1 else ''}")
    for name, command in {
        "restore": f"pbackup combine {newest} -N -o {out}",
        "next incremental": f"pbackup take {source} -N -i {newest} -o {out}",
        "verify": f"pbackup verify {newest}",
    }.items():
        bench.race(mebibytes(source), {name: command} | release_1(name, command))
    shutil.rmtree(home)

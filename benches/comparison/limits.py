"""What could cap a large machine: the source's disks, long chains, and work that one thread does."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
from contextlib import ExitStack
from pathlib import Path

from .bench import MIB, Bench, evict, mebibytes, require, shell, warm
from .cluster import AS_SERVER_USER, running
from .disk import mounted
from .take import COLUMNS, release_1

DISK_MEGABYTES_PER_SECOND = 40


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
        stripe = [disk.path / "backup" for disk in disks]
        os.sync()
        for disk in disks:
            disk.set_speed(DISK_MEGABYTES_PER_SECOND)
        shell(f"{cluster.take} -Z none {' '.join(f'-o {path}' for path in stripe)}")
        spaces, out = [disk.path / "space" for disk in disks], bench.out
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


def thread_seconds(command: str) -> tuple[float, float]:
    """The CPU time of the command's first thread, and of all of them."""
    child = subprocess.Popen(shlex.split(command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    first = int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e9
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        raise SystemExit(f"failed: {command}")
    return first, usage.ru_utime + usage.ru_stime


def medians(bench: Bench, command: str) -> tuple[float, float]:
    runs = []
    for _ in range(bench.runs):
        runs.append(thread_seconds(command))
        shutil.rmtree(bench.out, ignore_errors=True)
    first, whole = map(statistics.median, zip(*runs))
    return first, whole


def serial(bench: Bench) -> None:
    """The first thread lists, plans and commits. It is also one of the feeders, and of the threads that compare hashes."""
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
            first, whole = medians(bench, command)
            print(f"{name:20}first thread {first:.3f} s, which allows {gigabytes / first:.0f} GB/s; all {whole:.2f} s")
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
                print(f"a chain of {length:3}, {name:30}{medians(bench, command)[1]:6.2f} CPU s", flush=True)
    shutil.rmtree(repo)

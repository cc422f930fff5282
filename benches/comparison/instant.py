"""Using a backup without restoring it."""

import json
import os
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .bench import MIB, Bench, Unavailable, evict, measure, mebibytes, require, shell, warm
from .cluster import AS_SERVER_USER, Cluster, running

PGBENCH_SECONDS = 20


def require_fuse() -> None:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise Unavailable("FUSE")


def cached_mib(path: Path) -> float:
    return sum(map(int, shell(f"find {path} -type f -exec fincore -bn -o RES {{}} +").split())) / MIB


def first_row(bench: Bench) -> None:
    """The large cluster is the benchmark's, with nine copies of its database."""
    require_fuse()
    require("fincore")
    small, large = bench.work / "open-small", bench.work / "open-large"
    with running(bench) as cluster:
        psql = f"{cluster.tool('psql')} -d template1"
        shell(f"rm -rf {small} {large}; {cluster.take} -o {small}")
        sizes = {small: cluster.mebibytes()}
        try:
            shell(f"for n in $(seq 9); do {psql} -c \"CREATE DATABASE copy$n TEMPLATE postgres STRATEGY file_copy\"; done")
            shell(f"{cluster.take} -o {large}")
            sizes[large] = cluster.mebibytes()
        finally:
            shell(f"for n in $(seq 9); do {psql} -c \"DROP DATABASE IF EXISTS copy$n\"; done")
    query = "psql -Atc 'SELECT id FROM sales WHERE id = 4567890'"
    print(f"{'cluster, MiB':>14}{'seconds':>9}{'read, MiB':>11}{'of backup':>11}")
    for backup, size in sizes.items():
        seconds, read = [], []
        for _ in range(bench.runs):
            evict(backup)
            command = f"pbackup open {backup} --bindir {cluster.bindir} --temp-dir {bench.work} -- {query}"
            seconds.append(measure(f"{command} | grep -x 4567890").seconds)
            read.append(cached_mib(backup))
        mib = statistics.median(read)
        print(f"{size:14.0f}{statistics.median(seconds):9.2f}{mib:11.1f}{mib / mebibytes(backup):11.1%}")
    shell(f"rm -rf {small} {large}")


@dataclass
class Served:
    cluster: Cluster
    #: That of the mount, if there is one.
    process: Path | None

    def peak_mib(self) -> float:
        found = re.search(r"VmHWM:\s*(\d+)", (self.process / "status").read_text()) if self.process else None
        return int(found[1]) / 1024 if found else 0


@contextmanager
def served(bench: Bench, bindir: Path, command: str) -> Iterator[Served]:
    """Runs a server on what `command` makes. There, DIR stands for the data directory."""
    cluster = Cluster(bench.out, bindir)
    shutil.rmtree(bench.out, ignore_errors=True)
    bench.out.mkdir()
    if AS_SERVER_USER:
        shutil.chown(bench.out, "postgres")
    socket = f"--set unix_socket_directories={bench.out}"
    pid = json.loads(shell(f"{command.replace('DIR', str(cluster.data))} {socket} --json")).get("pid")
    process = Path(f"/proc/{pid}") if pid else None
    cluster.control("start")
    try:
        yield Served(cluster, process)
    finally:
        cluster.control("stop -m immediate")
        if process:
            shell(f"umount {cluster.data}")
            while (process / "cwd").exists():
                time.sleep(0.05)
        shutil.rmtree(bench.out)


def scan(bench: Bench) -> None:
    """The backup is in the page cache, as for every restore here. The mount and its server are new."""
    require_fuse()
    backup = bench.work / "scanned"
    with running(bench) as cluster:
        cluster.sql("VACUUM sales")  # Else the scan writes each page that an earlier suite changed.
        shell(f"rm -rf {backup}; {cluster.take} -o {backup}")
        table = int(cluster.sql("SELECT pg_relation_size('sales')")) / MIB
    warm(backup)
    restores, scans, peaks = [], [], []
    for _ in range(bench.runs):
        shell(f"rm -rf {bench.out}; sync")
        seconds = measure(f"pbackup restore {backup} -o {bench.out}").seconds
        restores.append(mebibytes(bench.out) / seconds)
        with served(bench, cluster.bindir, f"pbackup mount {backup} DIR --temp-dir {bench.out}") as server:
            count = f"{server.cluster.tool('psql')} -Atc 'SET enable_indexonlyscan = off' -c 'SELECT count(*) FROM sales'"
            scans.append(table / measure(f"{count} | grep -x 9000000").seconds)
            peaks.append(server.peak_mib())
    restore, scanned = statistics.median(restores), statistics.median(scans)
    print(f"restore {restore:.0f} MiB/s; scan {scanned:.0f} MiB/s, which is {scanned / restore:.2f} of that")
    print(f"the mount's memory: {max(peaks):.0f} MiB")
    shell(f"rm -rf {backup}")


def filling(bench: Bench) -> None:
    """pgbench at scale 50, beside the benchmark's table. The rate keeps the mount filling until the end."""
    require_fuse()
    backup = bench.work / "filled"
    with running(bench) as cluster:
        shell(f"{cluster.tool('pgbench')} -iq -s 50 postgres; rm -rf {backup}; {cluster.take} -o {backup}")
        shell(f"{cluster.tool('pgbench')} -i -I d postgres")
    commands = {
        "a restored directory": f"pbackup restore {backup} -o DIR",
        "a filling mount": f"pbackup mount {backup} DIR --into DIR.real --max-rate 50M",
    }
    for clients in (1, 8):
        rates: dict[str, list[float]] = {name: [] for name in commands}
        peak = 0.0
        for _ in range(bench.runs):
            for name, command in commands.items():
                warm(backup)
                with served(bench, cluster.bindir, command) as server:
                    if not server.process:
                        warm(server.cluster.data / "base")
                    said = shell(f"{server.cluster.tool('pgbench')} -n -c {clients} -T {PGBENCH_SECONDS} postgres")
                    assert not (bench.out / "data.real/global/pg_control").exists(), "it was full too soon"
                    rates[name].append(float(re.findall(r"tps = ([\d.]+)", said)[0]))
                    peak = max(peak, server.peak_mib())
        plain, mounted = map(statistics.median, rates.values())
        print(f"{clients} clients: {plain:.0f} tps on a restored directory, {mounted:.0f} on a filling mount", end="")
        print(f" ({mounted / plain:.2f}), whose memory was {peak:.0f} MiB")
    shell(f"rm -rf {backup}")

"""How pbackup uses the machine: cores, page cache, mounts, and many files."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

from .bench import CORES, MIB, ROOT, Bench, evict, measure, mebibytes, require, shell, warm
from .cluster import running
from .disk import mounted
from .take import PAGES


def jobs(bench: Bench) -> None:
    with running(bench) as cluster:
        single = bench.work / "single"
        table = cluster.sql("SELECT pg_relation_filepath('sales')").strip()
        shell(f"rm -rf {single}; mkdir {single}; cp {cluster.data / table} {single}")
        for name, take, size in [
            ("cluster", cluster.take, cluster.mebibytes()),
            ("one file", f"pbackup take {single}", mebibytes(single)),
        ]:
            counts = sorted({1, 2, CORES})
            bench.race(size, {f"{name}, -j {count}": f"{take} -j {count} -o {bench.out}" for count in counts})
        shutil.rmtree(single)


def cached_mib(*paths: Path) -> float:
    sizes = shell(f"find {' '.join(map(str, paths))} -type f -size +0 -exec fincore -bn -o RES {{}} +")
    return sum(map(int, sizes.split())) / MIB


def kindness(bench: Bench) -> None:
    require("fincore")
    with running(bench) as cluster:
        out, size = bench.out, cluster.mebibytes()
        index = cluster.data / cluster.sql("SELECT pg_relation_filepath('sales_pkey')").strip()
        commands = {
            "pg_basebackup, plain, cold": f"{cluster.basebackup} -D {out}",
            "pbackup, plain, cold": f"{cluster.take} -F plain -o {out}",
            "pbackup, pages, cold": f"{cluster.take} -Z {PAGES} -o {out}",
        }
        bench.race(size, commands, prepare=lambda: evict(cluster.data))
        for name, command in commands.items():
            evict(cluster.data)
            warm(index)
            before = cached_mib(cluster.data)
            shell(command)
            print(
                f"{name}: {cached_mib(cluster.data, out) - before:.1f} MiB added to the page cache;"
                f" {cached_mib(index):.0f} of a cached index's {mebibytes(index):.0f} MiB are still there"
            )
            shutil.rmtree(out)
        warm(cluster.data / "base")
        for rate in [100, 250]:
            seconds = measure(f"{cluster.take} -r {rate}M -Z lz4 -o {out}").seconds
            print(f"--max-rate {rate}M: {size / seconds:.1f} MiB/s")
            shutil.rmtree(out)


def mounts(bench: Bench) -> None:
    speeds = [10, 20, 40, 80]
    with running(bench) as cluster, ExitStack() as stack:
        disks = [stack.enter_context(mounted(bench.work / f"disk-{speed}", speed)) for speed in speeds]
        outputs = [disk.path / "backup" for disk in disks]
        print(shell(f"pbackup probe -q --time 1s {' '.join(str(disk.path) for disk in disks)}"))

        def swap(order: list[int]) -> None:
            for disk, speed in zip(disks, order):
                disk.set_speed(speed)

        # The sum of the speeds stays the same, so the ideal does too.
        for name, later in [("steady", speeds), ("reversed after 4 s", speeds[::-1])]:
            for _ in range(bench.runs):
                swap(speeds)
                shell(f"rm -rf {' '.join(map(str, outputs))}; sync")
                timer = threading.Timer(4, swap, [later])
                timer.start()
                report = json.loads(shell(f"{cluster.take} -Z none --json {' '.join(f'-o {o}' for o in outputs)}"))
                timer.join()
                share = report["stored_bytes"] / report["seconds"] / 1e6 / sum(speeds)
                shares = ", ".join(f"{place['share']:.0%}" for place in report["destinations"])
                print(f"four mounts, {name}: {share:.1%} of their summed speed; shares {shares}", flush=True)
        swap(speeds)
        specs = ["none", "lz4", "zstd:3", PAGES]
        commands = {f"one mount of 80 MB/s, {spec}": f"{cluster.take} -Z {spec} -o {outputs[-1]}" for spec in specs}
        bench.race(cluster.mebibytes(), commands, outputs)


def scale(bench: Bench) -> None:
    source, backup, count = bench.work / "files", bench.work / "backup", 0
    shell(f"rm -rf {source} {backup} {bench.out}")
    for wanted in [20_000, 200_000, 1_000_000]:
        for count in range(count, wanted):
            directory = source / str(count // 2000)
            if count % 2000 == 0:
                directory.mkdir(parents=True)
            (directory / str(count)).write_bytes(f"row {count}\n".encode() * 100)
        count = wanted
        take = f"ulimit -n 256; pbackup take {source} -o "
        commands = {f"take {count} files in 256 descriptors": f"{take}{bench.out}"}
        bench.race(mebibytes(source), commands, prepare=lambda: warm(source))
        shell(f"{take}{backup}")
        for verb in [f"verify {backup}", f"combine {backup} -o {bench.out}"]:
            result = measure(f"ulimit -n 256; pbackup {verb}")
            print(f"{verb.split()[0]}: {result.seconds:.2f} s, {result.peak_mib:.0f} MiB", flush=True)
        shell(f"rm -rf {backup} {bench.out}")
    shutil.rmtree(source)


def volume(bench: Bench) -> None:
    source = bench.work / "holes"
    shell(f"rm -rf {source} {bench.out}; mkdir {source}")
    for gibibytes in [10, 100]:
        shell(f"cd {source}; truncate -s 1G $(seq {gibibytes})")
        result = measure(f"pbackup take {source} -o {bench.out}")
        print(f"take {gibibytes} GiB of holes: {result.seconds:.1f} s, {result.peak_mib:.0f} MiB", flush=True)
        shutil.rmtree(bench.out)
    shutil.rmtree(source)
    test = "test --quiet --release -p pbackup-store --lib a_catalog_for -- --ignored --nocapture"
    subprocess.run(["cargo", *test.split()], cwd=ROOT, check=True)


def sync(bench: Bench) -> None:
    command = "cargo bench --quiet --bench throughput -- sync/".split()
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"TMPDIR": str(bench.work)})

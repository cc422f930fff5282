"""What parity costs, and what resuming saves."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from .bench import MIB, Bench, evict, mebibytes, shell, warm
from .cluster import running
from .disk import mounted


def outputs(paths: list[Path]) -> str:
    return " ".join(f"-o {path}" for path in paths)


def mounts(bench: Bench) -> None:
    with running(bench) as cluster, ExitStack() as stack:
        disks = [stack.enter_context(mounted(bench.work / f"disk-{number}", 40)) for number in range(4)]
        paths, size = [disk.path / "backup" for disk in disks], cluster.mebibytes()
        take = f"{cluster.take} -Z none {outputs(paths)}"
        for speeds in [[40, 40, 40, 40], [10, 20, 40, 80]]:
            for disk, speed in zip(disks, speeds):
                disk.set_speed(speed)
            bare, guarded = bench.race(size, {f"{speeds} MB/s": take, "--parity 1": f"{take} --parity 1"}, paths).values()
            # With one parity stretch a group, the fastest disk adds nothing to the speed of data.
            speed, ideal = bare.size_mib * MIB / 1e6 / guarded.seconds, sum(speeds) - max(speeds)
            print(f"data at {speed:.1f} MB/s, which is {speed / ideal:.1%} of {ideal}\n", flush=True)

        for disk in disks:
            disk.set_speed(40)
        shell(f"{cluster.take} --parity 1 {outputs(paths)}")
        lose_one(bench, size, paths, is_cold=True)


def lose_one(bench: Bench, size: float, paths: list[Path], is_cold: bool) -> None:
    """Restores with all destinations, and without the one that has the most data."""
    lost = max(paths, key=lambda path: mebibytes(*path.glob("volume-*")))
    given, away = next(path for path in paths if path != lost), lost.parent / "away" / "lost"
    away.parent.mkdir(exist_ok=True)
    restore = f"pbackup restore {given} -o {bench.out} --accept-warnings backup-defect"
    commands = {"restore": restore, "with one destination lost": f"mv {lost} {away}; {restore}; mv {away} {lost}"}
    bench.race(size, commands, prepare=lambda: [evict(path) if is_cold else warm(path) for path in paths])


def cost(bench: Bench) -> None:
    with running(bench) as cluster:
        paths, size = [bench.work / f"stripe-{number}" for number in range(4)], cluster.mebibytes()
        take = f"{cluster.take} {outputs(paths)}"
        flags = ["", "--parity 1", "--parity 2", "--copies 2", "--resume"]
        bench.race(size, {f"zstd:3 {flag}": f"{take} {flag}" for flag in flags}, paths)
        for flag in ["--parity 1", "--parity 2", "--parity 1 -Z none"]:
            print(flag)
            shell(f"{take} {flag}")
            lose_one(bench, size, paths, is_cold=False)
            for path in paths:
                shutil.rmtree(path)


def resume(bench: Bench) -> None:
    with running(bench) as cluster:
        paths = [bench.work / f"stripe-{number}" for number in range(4)]
        for used, flags in [(paths[:1], ""), (paths[:2], ""), (paths, ""), (paths, "--parity 1")]:
            take = f"{cluster.take} {outputs(used)} {flags} --volume-size 32M --resume --json"
            full = json.loads(shell(take))
            shell(f"rm -rf {' '.join(map(str, used))}")
            first = subprocess.Popen(f"exec {take}", shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            while written_bytes(used) < 0.8 * full["stored_bytes"] and first.poll() is None:
                time.sleep(0.005)
            first.kill()
            first.wait()
            cluster.change(1)
            cluster.sql("CHECKPOINT")
            second = json.loads(shell(take))
            share = (second["stored_bytes"] - second["resumed_bytes"]) / full["stored_bytes"]
            print(
                f"{len(used)} destinations {flags:10}: writes {share:.1%} of a full one, in"
                f" {second['seconds'] / full['seconds']:.0%} of its time, and then has"
                f" {second['stored_bytes'] / full['stored_bytes']:.2f} times its size",
                flush=True,
            )
            shell(f"pbackup verify {used[0]}; rm -rf {' '.join(map(str, used))}")


def written_bytes(paths: list[Path]) -> int:
    files = [file for path in paths for kind in ["volume", "parity"] for file in path.glob(f"{kind}-*")]
    return sum(file.stat().st_size for file in files)

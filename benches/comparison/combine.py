"""Combining chains."""

import os
import shutil
import time

from .bench import MIB, Bench, evict, measure, mebibytes, shell, warm
from .cluster import running
from .disk import mounted

#: Each step adds what brings the changed share of the blocks to its name.
STEPS = {1: 1, 10: 9.1, 20: 11.1}


def methods(bench: Bench) -> None:
    with running(bench) as cluster:
        chain = cluster.home / "chain"
        shell(f"rm -rf {chain}; mkdir {chain}; {cluster.basebackup} -D {chain}/full")
        for percent, step in STEPS.items():
            cluster.change(step)
            shell(f"{cluster.basebackup} -D {chain}/{percent} -i {chain}/full/backup_manifest")
    stock = bench.stock_combine or f"{cluster.bindir}/pg_combinebackup"
    # It is a matter of how the program was built, and shows only when it runs.
    stock_shares = "not supported" not in shell(f"{stock} -n --copy-file-range {chain}/full -o {bench.out} 2>&1 || true")
    if not stock_shares:
        print(f"{stock} has no --copy-file-range; name one that has with --pg-combinebackup")
    size = mebibytes(chain / "full")
    for filesystem in ["xfs", "btrfs"]:
        with mounted(bench.work / filesystem, None, filesystem) as disk:
            shell(f"cp -a {chain}/* {disk.path}")
            full, out = disk.path / "full", disk.path / "out"
            for percent in STEPS:
                warm(full, disk.path / str(percent))
                commands = {
                    f"{filesystem} {percent} %, {name} {method}": f"{program} {method} {full} {disk.path}/{percent} -o {out}"
                    for method in ["--copy", "--copy-file-range"]
                    for name, program in [("pg_combinebackup", stock), ("pbackup", "pbackup combine")]
                    if stock_shares or program != stock or method == "--copy"
                }
                bench.race(size, commands, [out])
            evict(disk.path)
            # Filesystems give the space of removed files back in the background.
            time.sleep(5)
            free, trusting = shutil.disk_usage(out.parent).free, f"-q --copy-file-range --trust-inputs {full} {disk.path}/1"
            sectors = int(shell(f"command time -f %I pbackup combine {trusting} -o {out} 2>&1").split()[-1])
            os.sync()
            used = free - shutil.disk_usage(out).free
            print(f"{filesystem} 1 %, --trust-inputs: {sectors * 512 / MIB:.0f} MiB read, {used / MIB:.1f} MiB of new space\n")
            shell(f"{cluster.bindir}/pg_verifybackup {out}")
    shutil.rmtree(chain)


def long_chain(bench: Bench) -> None:
    out = bench.out
    with running(bench) as cluster:
        shell(f"rm -rf {out}; {cluster.take} -o {out}/0")
        for index in range(1, 30):
            cluster.change(1)
            shell(f"{cluster.take} -i {out}/{index - 1} -o {out}/{index}")
    warm(out)
    result = measure(f"ulimit -n 256; pbackup combine {out}/29 -o {out}/restored")
    print(f"a chain of 30 in 256 descriptors: {result.seconds:.1f} s, {result.peak_mib:.0f} MiB")
    shell(f"{cluster.bindir}/pg_verifybackup {out}/restored; rm -rf {out}")

"""A synchronous receiver of WAL, and a full backup that is made of a chain."""

import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .bench import Bench, shell, warm
from .cluster import Cluster, find_bindir, running
from .disk import mounted
from .take import COLUMNS

SECONDS = 20
TABLES, CHANGED_TABLES, NIGHTS = 40, 2, 6


@contextmanager
def as_synchronous_standby(cluster: Cluster, command: str) -> Iterator[None]:
    receiver = subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while cluster.sql("SELECT sync_state FROM pg_stat_replication").strip() != "sync":
            if receiver.poll() is not None:
                raise RuntimeError(f"failed: {command}")
            time.sleep(0.1)
        yield
    finally:
        receiver.terminate()
        receiver.wait()


def receiving(bench: Bench) -> None:
    """pgbench's transactions a second, while each commit waits for the receiver."""
    cluster, out = Cluster(bench.work / "receiving", bench.bindir or find_bindir(18, 17)), bench.out
    cluster.create(["max_wal_size = 8GB", "checkpoint_timeout = 1d", "synchronous_standby_names = '*'"])
    pgbench, ours = cluster.tool("pgbench"), f"pbackup wal-receive {cluster.data} -U postgres --repo {out} --synchronous -S bench"
    receivers = {
        "pg_receivewal": f"{cluster.tool('pg_receivewal')} -D {out} --synchronous -S bench",
        "pbackup": ours,
        "pbackup, columns": f"{ours} -Z {COLUMNS}",
    }
    cluster.control("start")
    try:
        shell(f"PGOPTIONS='-c synchronous_commit=local' {pgbench} -iq -s 16 postgres")
        for clients in [1, 8]:
            rates: dict[str, list[float]] = {name: [] for name in receivers}
            for _ in range(bench.runs):
                for name, command in receivers.items():
                    shell(f"rm -rf {out}; mkdir {out}")
                    if name != "pg_receivewal":
                        shell(f"pbackup init {out}; pbackup init --upgrade {out}")
                    cluster.sql("CHECKPOINT; SELECT pg_create_physical_replication_slot('bench', true)")
                    with as_synchronous_standby(cluster, command):
                        report = shell(f"{pgbench} -n -M prepared -c {clients} -T {SECONDS} postgres")
                    rates[name].append(float(re.findall(r"tps = ([\d.]+)", report)[0]))
                    while cluster.sql("SELECT active FROM pg_replication_slots").strip() != "f":
                        time.sleep(0.1)
                    cluster.sql("SELECT pg_drop_replication_slot('bench')")
            for name, each in rates.items():
                rate = statistics.median(each)
                share = rate / statistics.median(rates["pg_receivewal"])
                print(f"{clients} clients, {name:20}{rate:7.0f} a second {share:6.2f}   of {[round(it) for it in each]}", flush=True)
    finally:
        cluster.control("stop -m immediate")
        shell(f"rm -rf {cluster.home} {out}")


def into_repository(bench: Bench) -> None:
    """In a week, every block of two tables in forty changes, a sixth of them each night."""
    with running(bench, "parts", rows=10_000_000) as cluster:
        if cluster.sql("SELECT to_regclass('sales')").strip():
            for number in range(TABLES):
                cluster.sql(f"CREATE TABLE part{number} AS SELECT * FROM sales WHERE id % {TABLES} = {number}")
                cluster.sql(f"ALTER TABLE part{number} ADD PRIMARY KEY (id)")
            cluster.sql("DROP TABLE sales; VACUUM FREEZE; CHECKPOINT")
        with mounted(bench.work / "xfs", None, "xfs") as disk:
            for filesystem, repo in [("ext4", bench.work / "week"), ("xfs", disk.path / "week")]:
                for spec in ["zstd:3", COLUMNS]:
                    race_week(bench, cluster, repo, spec, f"{filesystem}, {spec}")


def race_week(bench: Bench, cluster: Cluster, repo: Path, spec: str, title: str) -> None:
    take = f"{cluster.take} --repo {repo} -Z {spec} --accept-warnings not-archiving"
    shell(f"rm -rf {repo}; pbackup init {repo}; {take}")
    for night in range(NIGHTS):
        for number in range(CHANGED_TABLES):
            block = "(ctid::text::point)[0]::int"
            rows = f"SELECT min(ctid) FROM part{number} WHERE {block} % {NIGHTS} = {night} GROUP BY {block}"
            cluster.sql(f"UPDATE part{number} SET price = price + 50 WHERE ctid = ANY (ARRAY({rows}))")
        shell(f"{take} -i latest")
    chain = set((repo / "backups").iterdir())

    def prepare() -> None:
        for newer in set((repo / "backups").iterdir()) - chain:
            shutil.rmtree(newer)
        warm(repo, cluster.data / "base")

    commands = {f"take, {title}": take, f"combine, {title}": f"pbackup combine latest --repo {repo} --into-repo"}
    bench.race(cluster.mebibytes(), commands, prepare=prepare)
    print(shell(f"pbackup verify -q latest --repo {repo}; pbackup list --repo {repo}; rm -rf {repo}"))

"""The benchmark cluster: 1.6 GB of property sales, with page checksums."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from .bench import HERE, Bench, Unavailable, mebibytes, shell, warm

#: PostgreSQL refuses to run as root.
AS_SERVER_USER = "runuser -u postgres -- " if os.geteuid() == 0 else ""


def find_bindir(*majors: int) -> Path:
    prefix = os.environ.get("PBACKUP_TEST_PG_PREFIX", "/var/tmp/pbackup-postgres")
    for major in majors:
        for found in glob(f"{prefix}*/{major}/bin") + glob(f"/usr/lib/postgresql/{major}/bin"):
            return Path(found)
    raise Unavailable(f"PostgreSQL {majors[-1]}")


class Cluster:
    def __init__(self, home: Path, bindir: Path):
        self.home, self.data, self.bindir = home, home / "data", bindir

    def tool(self, name: str) -> str:
        return f"{self.bindir / name} -h {self.home} -U postgres"

    @property
    def take(self) -> str:
        return f"pbackup take {self.data} -U postgres"

    @property
    def basebackup(self) -> str:
        return f"{self.tool('pg_basebackup')} -c fast"

    def sql(self, text: str) -> str:
        return shell(f"{self.tool('psql')} -XqAt -v ON_ERROR_STOP=1 <<'END'\n{text}\nEND")

    def script(self, name: str, **variables: float) -> None:
        settings = "".join(f"\\set {key} {value}\n" for key, value in variables.items())
        self.sql(settings + (HERE / name).read_text())

    def change(self, percent: float) -> None:
        self.script("change.sql", percent=percent)

    def mebibytes(self) -> float:
        return mebibytes(self.data)

    def control(self, words: str) -> None:
        shell(f"{AS_SERVER_USER}{self.bindir}/pg_ctl -D {self.data} -l {self.home}/log -w -t 900 {words}")

    def create(self, settings: list[str]) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir()
        if AS_SERVER_USER:
            shutil.chown(self.home, "postgres")
        shell(f"{AS_SERVER_USER}{self.bindir}/initdb -D {self.data} -U postgres -A trust --data-checksums")
        usual = ["listen_addresses = ''", f"unix_socket_directories = '{self.home}'", "shared_buffers = 512MB"]
        with (self.data / "postgresql.conf").open("a") as file:
            print(*usual, "maintenance_work_mem = 512MB", "autovacuum = off", *settings, sep="\n", file=file)


@contextmanager
def running(bench: Bench, name: str = "sales", major: int | None = None, rows: int = 9_000_000) -> Iterator[Cluster]:
    """Builds the cluster unless an earlier run has, and reads it into the page cache."""
    bindir = find_bindir(major) if major else bench.bindir or find_bindir(18, 17)
    version = shell(f"{bindir}/postgres --version").split()[2].split(".")[0]
    cluster = Cluster(bench.work / f"{name}-{version}", bindir)
    ready = cluster.home / "ready"
    if not ready.exists():
        cluster.create(["summarize_wal = on"] if int(version) >= 17 else [])
    cluster.control("start")
    try:
        if not ready.exists():
            cluster.script("sales.sql", rows=rows)
            ready.touch()
        cluster.sql("CHECKPOINT")
        warm(cluster.data / "base")
        yield cluster
    finally:
        cluster.control("stop")

"""Backups beside the peers' backups."""

import json
import shutil
from pathlib import Path

from . import chart
from .bench import CORES, MIB, Bench, mebibytes, require, shell, warm
from .cluster import AS_SERVER_USER, Cluster, running

PAGES = "zstd:level=1,pages"
COLUMNS = "zstd:level=1,columns"


def release_1(name: str, command: str) -> dict[str, str]:
    """The same command by release 1, if that is on the PATH as pbackup-1."""
    return {f"{name}, release 1": command.replace("pbackup ", "pbackup-1 ", 1)} if shutil.which("pbackup-1") else {}


def codecs(bench: Bench) -> None:
    require("zstd", "pigz")
    with running(bench) as cluster:
        out, size = bench.out, cluster.mebibytes()
        stock, ours = f"{cluster.basebackup} -D {out}", f"{cluster.take} -o {out}"
        tar = f"mkdir {out}; tar -C {cluster.data} --exclude pg_wal -c base global"
        races = [
            {"pg_basebackup, plain": stock, "pbackup, plain": f"{ours} -F plain"}
            | release_1("pbackup, plain", f"{ours} -F plain"),
            {
                "pg_basebackup, server-zstd:3 with workers": f"{stock} -Ft -Z server-zstd:level=3,workers={CORES}",
                "pg_basebackup, client-zstd:3 with workers": f"{stock} -Ft -Z client-zstd:level=3,workers={CORES}",
                "tar | zstd -3": f"{tar} | zstd -3 -T{CORES} >{out}/tar; sync {out}/tar",
                "pbackup, zstd:3": ours,
                **release_1("pbackup, zstd:3", ours),
                f"pbackup, {PAGES}": f"{ours} -Z {PAGES}",
                **release_1(f"pbackup, {PAGES}", f"{ours} -Z {PAGES}"),
                f"pbackup, {COLUMNS}": f"{ours} -Z {COLUMNS}",
            },
            {
                "pg_basebackup, server-lz4": f"{stock} -Ft -Z server-lz4",
                "pg_basebackup, client-lz4": f"{stock} -Ft -Z client-lz4",
                "pbackup, lz4": f"{ours} -Z lz4",
                "pbackup, lz4:pages": f"{ours} -Z lz4:pages",
            },
            {"tar | pigz": f"{tar} | pigz -p {CORES} >{out}/tar; sync {out}/tar", "pbackup, gzip": f"{ours} -Z gzip"},
        ]
        results = {name: result for race in races for name, result in bench.race(size, race).items()}
        if bench.chart:
            bench.chart.write_text(chart.render(results))
        backups = {spec: bench.work / f"backup-{index}" for index, spec in enumerate(["zstd:1", "zstd:3", PAGES, COLUMNS])}
        for spec, path in backups.items():
            shell(f"rm -rf {path}; {cluster.take} -Z {spec} -o {path}")
        warm(*backups.values())
        bench.race(size, {f"restore from {spec}": f"pbackup combine {path} -o {out}" for spec, path in backups.items()})
        for path in backups.values():
            shutil.rmtree(path)


def incremental(bench: Bench) -> None:
    with running(bench) as cluster:
        parent = bench.work / "parent"
        shell(f"rm -rf {parent}; {cluster.take} -o {parent}")
        cluster.change(1)
        commands = {
            "pg_basebackup, 1 % changed": f"{cluster.basebackup} -i {parent}/backup_manifest -D {bench.out}",
            "pbackup, 1 % changed": f"{cluster.take} -i {parent} -o {bench.out}",
            **release_1("pbackup, 1 % changed", f"{cluster.take} -i {parent} -o {bench.out}"),
            "pbackup, 1 % changed, uncompressed": f"{cluster.take} -i {parent} -Z none -o {bench.out}",
        }
        bench.race(cluster.mebibytes(), commands)
        shutil.rmtree(parent)


def set_up_pgbackrest(cluster: Cluster) -> str:
    """With all cores, zstd and bundles. Returns the start of its command line."""
    require("pgbackrest")
    home = cluster.home
    (home / "pgbackrest.conf").write_text(
        f"[global]\nrepo1-path={home}/repo\nrepo1-bundle=y\nrepo1-retention-full=1\nexpire-auto=n\n"
        f"process-max={CORES}\ncompress-type=zst\ncompress-level=3\nstart-fast=y\nbuffer-size=4MiB\n"
        f"log-level-file=off\nlock-path={home}/lock\nspool-path={home}/spool\n"
        f"[main]\npg1-path={cluster.data}\npg1-socket-path={home}\npg1-user=postgres\n"
    )
    command = f"pgbackrest --config={home}/pgbackrest.conf --stanza=main"
    shell(f"rm -rf {home}/repo; {AS_SERVER_USER}{command} stanza-create")
    return command


def pgbackrest(bench: Bench) -> None:
    require("pgbackrest")
    with running(bench, major=15) as cluster:
        home, size = cluster.home, cluster.mebibytes()
        command = set_up_pgbackrest(cluster)
        cluster.sql(f"ALTER SYSTEM SET archive_mode = on; ALTER SYSTEM SET archive_command = '{command} archive-push %p'")
        cluster.control("restart")
        peer, out = AS_SERVER_USER + command, home / "out"
        commands = {
            "pgBackRest, full": f"{peer} backup --type=full; ln -s {home}/repo/backup/main/latest {out}",
            "pbackup, zstd:3 with block hashes": f"{cluster.take} -o {out}",
            "pbackup, pages with block hashes": f"{cluster.take} -o {out} -Z {PAGES}",
        }
        bench.race(size, commands, [out], lambda: shell(f"{peer} expire"))

        chains = {"zstd:3": home / "zstd", PAGES: home / "pages"}
        for spec, chain in chains.items():
            shell(f"rm -rf {chain}; {cluster.take} -Z {spec} -o {chain}/full")
        cluster.change(20)
        shell(f"{peer} backup --type=incr")
        commands = {"pgBackRest, restore of full + 20 %": f"{peer} restore --pg1-path={out}"}
        for spec, chain in chains.items():
            shell(f"{cluster.take} -Z {spec} -i {chain}/full -o {chain}/next")
            commands[f"pbackup, the same from {spec}"] = f"pbackup combine {chain}/next -o {out}"
        warm(home / "repo/backup", *chains.values())
        bench.race(size, commands, [out])
        cluster.sql("ALTER SYSTEM RESET ALL")
        shell(f"rm -rf {home}/repo {' '.join(map(str, chains.values()))}")


def tables(bench: Bench) -> None:
    """Each table with its TOAST table and its indexes, as a directory of its own."""
    with running(bench, "tables", rows=600_000) as cluster:
        if not cluster.sql("SELECT to_regclass('tables.series_updated')").strip():
            shell(f"{cluster.tool('pgbench')} -iq -s 6 postgres")
            cluster.script("tables.sql")
        listing = cluster.sql(
            """SELECT t.relname, string_agg(pg_relation_filepath(c.oid), ' ') FROM pg_class t, pg_class c
               WHERE t.relnamespace = 'tables'::regnamespace AND t.relkind = 'r'
               AND (c.oid IN (t.oid, t.reltoastrelid)
                    OR c.oid IN (SELECT indexrelid FROM pg_index WHERE indrelid IN (t.oid, t.reltoastrelid)))
               GROUP BY 1 ORDER BY 1"""
        )
        pairs = [("zstd:1", "zstd:1,columns"), ("zstd:3", "zstd:3,columns"), ("lz4", "lz4:columns")]
        print(f"{'ratio without / with columns':28}{'MiB':>5}" + "".join(f"{plain:>16}" for plain, _ in pairs))
        source = bench.work / "table"
        for name, files in (line.split("|") for line in listing.splitlines()):
            shell(f"rm -rf {source}; mkdir {source}; cd {cluster.data}; cp {files} {source}")
            cells = [" / ".join(f"{ratio(source, spec, bench.out):5.2f}" for spec in pair) for pair in pairs]
            print(f"{name:28}{mebibytes(source):5.0f}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
        shell(f"rm -rf {source} {bench.out}")


def ratio(source: Path, spec: str, out: Path) -> float:
    """The block hashes, 0.2 % of the source, are part of the size."""
    report = json.loads(shell(f"rm -rf {out}; pbackup take {source} -N -Z {spec} -o {out} --json"))
    return mebibytes(source) * MIB / int(report["stored_bytes"])

"""Archiving, replay, delta restores, and a large repository."""

import hashlib
import json
import os
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from .bench import MIB, Bench, evict, measure, mebibytes, require, shell, warm
from .cluster import AS_SERVER_USER, Cluster, running
from .take import COLUMNS, set_up_pgbackrest

SEGMENTS = 48


def wal(bench: Bench) -> None:
    """One command for each segment, as a server with a backlog runs them. All but the filter use zstd:3."""
    require("pgbackrest")
    with running(bench, major=15) as cluster:
        home, peer = cluster.home, set_up_pgbackrest(cluster)
        wal_directory = cluster.data / "pg_wal"
        cluster.sql("ALTER SYSTEM SET archive_mode = on; ALTER SYSTEM SET max_wal_size = '8GB'")
        # A checkpoint would recycle the segments that are marked as archived.
        cluster.sql("ALTER SYSTEM SET checkpoint_timeout = '1d'")
        cluster.control("restart")
        while len(ready := sorted(wal_directory.glob("archive_status/*.ready"))) < SEGMENTS:
            cluster.sql("CREATE TABLE more AS TABLE sales LIMIT 500000; DELETE FROM more WHERE id % 3 = 0; DROP TABLE more")
        names = " ".join(path.stem for path in ready[:SEGMENTS])
        push = f"for name in {names}; do %s pg_wal/$name; mv pg_wal/archive_status/$name.{{ready,done}}; done"
        get = f"for name in {names}; do %s $name pg_wal/RECOVERYXLOG; rm pg_wal/RECOVERYXLOG; done"
        tools = {
            "pgBackRest": (f"{peer} archive-push", f"{peer} archive-get"),
            "pgBackRest, asynchronous": (f"{peer} --archive-async archive-push", f"{peer} --archive-async archive-get"),
            "pbackup": (f"pbackup wal-push --repo {home}/ours", f"pbackup wal-get --repo {home}/ours"),
            "pbackup, columns": (f"pbackup wal-push -Z {COLUMNS} --repo {home}/ours", f"pbackup wal-get --repo {home}/ours"),
        }
        if older := shutil.which("pbackup-1"):
            tools["pbackup, release 1"] = (f"{older} wal-push --repo {home}/ours", f"{older} wal-get --repo {home}/ours")
        seconds: dict[str, list[float]] = {}
        for _ in range(bench.runs):
            for tool, commands in tools.items():
                shell(f"rm -rf {home}/ours {home}/spool {home}/repo/archive/main/15-1 {wal_directory}/pbackup-spool")
                shell(f"{AS_SERVER_USER}pbackup init {home}/ours")
                shell(f"{AS_SERVER_USER}pbackup init --upgrade {home}/ours; sync" if COLUMNS in commands[0] else "sync")
                warm(wal_directory)
                for verb, loop, command in zip(["push", "get"], [push, get], commands):
                    (home / "loop").write_text(f"set -e; cd {cluster.data}; {loop % command}")
                    seconds.setdefault(f"{verb}: {tool}", []).append(measure(f"{AS_SERVER_USER}bash {home}/loop").seconds)
                    time.sleep(1)
                shell(f"for name in {names}; do mv {wal_directory}/archive_status/$name.{{done,ready}}; done")
        for name, times in sorted(seconds.items()):
            print(f"{name:32}{SEGMENTS / statistics.median(times):6.1f} segments a second")
        cluster.sql("ALTER SYSTEM RESET ALL")
        shell(f"rm -rf {home}/ours {home}/repo {home}/spool")


def wal_sizes(bench: Bench) -> None:
    """All the segments that each load writes."""
    with running(bench, "tables", rows=600_000) as cluster:
        pgbench, psql, rows = cluster.tool("pgbench"), f"{cluster.tool('psql')} -q postgres -c", cluster.home / "rows"
        transactions = f"{pgbench} -n -M prepared -c 4 postgres -t"
        loads = {
            "pgbench -i": f"{pgbench} -iq -s 6 postgres",
            "pgbench, after a checkpoint": f"{psql} CHECKPOINT; {transactions} 4000",
            "pgbench, steady": f"{transactions} 15000",
            "CREATE TABLE AS": f"{psql} 'CREATE TABLE loaded AS TABLE sales'",
            "UPDATE": f"{psql} 'UPDATE loaded SET price = price + 1 WHERE id % 2 = 0'",
            "COPY": f"{psql} \"TRUNCATE loaded; COPY sales TO '{rows}'; COPY loaded FROM '{rows}'\"",
            "CREATE INDEX": f"{psql} 'CREATE INDEX ON loaded (street); CREATE INDEX ON loaded (transaction_id)'",
        }
        cluster.sql("ALTER SYSTEM SET max_wal_size = '8GB'")
        cluster.sql("ALTER SYSTEM SET checkpoint_timeout = '1d'")
        cluster.control("reload")
        switch = "SELECT pg_walfile_name(pg_switch_wal() - 1)"
        print(f"{'':32}{'segments':>9}{'zstd:3, MiB':>13}{'columns, as a share':>21}")
        for name, load in loads.items():
            before = cluster.sql(f"DROP TABLE IF EXISTS mark; CREATE TABLE mark (); {switch}").split()[-1]
            shell(load)
            last = cluster.sql(switch).strip()
            segments = sorted(path for path in (cluster.data / "pg_wal").iterdir() if before < path.name <= last)
            usual, filtered = (archived_bytes(segments, spec, bench.out) for spec in ("zstd:3", COLUMNS))
            print(f"{name:32}{len(segments):9}{usual / MIB:13.1f}{filtered / usual:21.3f}", flush=True)
        cluster.sql("DROP TABLE loaded, mark")
        cluster.sql("ALTER SYSTEM RESET ALL")
        shell(f"rm -rf {rows} {bench.out}")


def archived_bytes(segments: list[Path], spec: str, repo: Path) -> int:
    shell(f"rm -rf {repo}; pbackup init {repo}; pbackup init --upgrade {repo}")
    reports = (shell(f"pbackup wal-push --repo {repo} -Z {spec} --ahead 0 --json {path}") for path in segments)
    return sum(int(json.loads(report)["stored_bytes"]) for report in reports)


def replay_seconds(copy: Cluster, with_helper: bool) -> float:
    """From the server's own account of its redo."""
    log = copy.home / "log"
    log.unlink(missing_ok=True)
    evict(copy.data)
    helper = subprocess.Popen(["pbackup", "prefetch", "-q", copy.data]) if with_helper else None
    copy.control("start")
    while not (done := re.search(r"redo done.*elapsed: ([\d.]+)", log.read_text())):
        time.sleep(0.1)
    copy.control("stop -m immediate")
    if helper and helper.wait() != 0:
        raise RuntimeError("pbackup prefetch failed")
    (copy.data / "postmaster.pid").unlink(missing_ok=True)
    return float(done[1])


def replay(bench: Bench) -> None:
    """Scattered single-row updates without full-page images, so that replay has to read each block."""
    with running(bench) as cluster:
        home = cluster.home
        repo, copy = home / "repo", Cluster(home / "copy", cluster.bindir)
        shell(f"rm -rf {repo} {copy.home}; {AS_SERVER_USER}mkdir {copy.home}; {AS_SERVER_USER}pbackup init {repo}")
        push = f"{bench.work}/bin/pbackup wal-push --repo {repo} %p"
        settings = {"archive_mode": "on", "archive_command": push, "full_page_writes": "off", "max_wal_size": "8GB"}
        cluster.sql("".join(f"ALTER SYSTEM SET {name} = '{value}';" for name, value in settings.items()))
        cluster.control("restart")
        shell(f"{AS_SERVER_USER}{cluster.take} --repo {repo} -Z lz4")
        cluster.sql(
            """DO $$ BEGIN FOR n IN 1..100000 LOOP
                   EXECUTE 'UPDATE sales SET price = price + 50 WHERE id = $1' USING (random() * 9e6)::bigint;
               END LOOP; END $$"""
        )
        shell(f"pbackup check --repo {repo} -h {home} -U postgres")
        cluster.sql("ALTER SYSTEM RESET ALL")
    for own in ["off", "on"]:
        restore = f"{AS_SERVER_USER}pbackup restore latest --repo {repo} -o {copy.data} --delta --set recovery_prefetch={own}"
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(bench.runs):
            for with_helper, times in seconds.items():
                shell(f"{restore} --set unix_socket_directories={copy.home} --set summarize_wal=off")
                times.append(replay_seconds(copy, with_helper))
        alone, helped = map(statistics.median, seconds.values())
        print(f"recovery_prefetch = {own}: {alone:.2f} s alone, {helped:.2f} s with pbackup prefetch ({alone / helped:.2f})", flush=True)
    shell(f"rm -rf {repo} {copy.home}")


def written_mib(path: Path) -> float:
    """All that the device of `path` has written since the machine started."""
    device = path.stat().st_dev
    return int(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()[6]) * 512 / MIB


def delta(bench: Bench) -> None:
    chain, out = bench.work / "chain", bench.out
    with running(bench) as cluster:
        shell(f"rm -rf {chain} {out}; {cluster.take} -o {chain}/full")
        cluster.change(1)
        shell(f"{cluster.take} -i {chain}/full -o {chain}/next")
    shell(f"pbackup restore {chain}/full -o {out}; sync")
    warm(chain, out)
    before = written_mib(out)
    report = json.loads(shell(f"pbackup restore {chain}/next -o {out} --delta --json; sync"))
    written, size = written_mib(out) - before, mebibytes(out)
    print(f"1 % changed: {report['seconds']:.2f} s; the device wrote {written:.0f} MiB, which is {written / size:.1%} of the cluster")
    shell(f"rm -rf {chain} {out}")


def reseal(path: Path, record: dict[str, object]) -> None:
    record.pop("checksum", None)
    body = json.dumps(record, indent=2).removesuffix("\n}") + ",\n"
    path.write_text(f'{body}  "checksum": "{hashlib.sha256(body.encode()).hexdigest()}"}}\n')


def listing(bench: Bench) -> None:
    """Both commands read little but metadata, so that of one real backup is multiplied, on two members."""
    members = [bench.work / "repo-a", bench.work / "repo-b"]
    shell(f"rm -rf {members[0]} {members[1]}; pbackup init {members[0]} {members[1]}")
    with running(bench) as cluster:
        name = json.loads(shell(f"{cluster.take} -Z lz4 --repo {members[0]} --json"))["id"]
    record = json.loads((members[0] / "backups" / name / "pbackup.json").read_text())
    high, low = (int(half, 16) for half in record["origin"]["cluster"]["start_lsn"].split("/"))
    fingerprints = {segment["name"]: segment["fingerprint"] for segment in record["provenance"]["segments"]}
    # `check` calls an empty file damaged, and holds the newest to the CRC-32C in its name. A hole takes no room.
    zeros, crc = 32, "8a9136aa"
    for member in members:
        for index in range(999):
            state, parent = f"{index:064x}", f"{index - 1:064x}"
            origin = record["origin"] | {"parent": {"state_id": parent, "path": "", "changes": "hashes"} if index % 7 else None}
            folder = member / "backups" / f"{name[:17]}{index:012x}"
            shutil.copytree(member / "backups" / name, folder, copy_function=os.link)
            (folder / "pbackup.json").unlink()
            reseal(folder / "pbackup.json", record | {"id": folder.name, "state_id": state, "origin": origin})
        for number in range(high * 256 + (low >> 24), high * 256 + (low >> 24) + 100_000):
            folder = member / "wal" / f"00000001{number // 256:08X}"
            folder.mkdir(exist_ok=True)
            segment = f"{folder.name}{number % 256:08X}"
            file = folder / f"{segment}-{fingerprints.get(segment, f'{number:032x}')}-{crc}-{4 * 10**12}.zst"
            file.touch()
            os.truncate(file, zeros)
    for verb in ["list", "check"]:
        results = [measure(f"pbackup {verb} --repo {members[0]}") for _ in range(bench.runs)]
        seconds = statistics.median(result.seconds for result in results)
        print(f"{verb} of 1,000 backups and 100,000 segments: {seconds:.2f} s, {results[0].peak_mib:.0f} MiB")
    for member in members:
        shutil.rmtree(member)

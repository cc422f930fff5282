"""S3, Azure and SFTP, through a proxy. The database, the store and pbackup share the cores."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

from . import stores
from .bench import MIB, Bench, Result, measure, median, require, shell
from .cluster import AS_SERVER_USER, Cluster, find_bindir, running
from .stores import SIGNED_CURL, Proxy, Store
from .take import PAGES, set_up_pgbackrest

KINDS = [stores.s3, stores.azure, stores.sftp]


def latency(bench: Bench) -> None:
    """Both rows go through a proxy, so that they differ only in the delay. The round trips at the start and the end
    weigh less in the larger source, which has the cluster's tables five times."""
    require("curl", "openssl", "ssh")
    with running(bench) as cluster:
        larger = bench.work / "larger"
        shell(f"rm -rf {larger}; mkdir {larger}; for copy in 1 2 3 4 5; do cp -al {cluster.data}/base {larger}/$copy; done")
        sources = {"cluster": f"{cluster.data} -U postgres -X stream", "larger": f"{larger} --as-directory"}
        for (name, source), kind in product(sources.items(), KINDS):
            with kind(bench.work / "store") as store:
                proxies = {delay: Proxy(store.port, delay / 1000) for delay in [0, 50]}
                results: dict[tuple[str, int], list[Result]] = {}
                for run in range(bench.runs):
                    for delay, proxy in proxies.items():
                        ours, repo = store.command(proxy.port), f"{store.root}/{delay}-{run}"
                        shell(f"{ours} init {repo}; rm -rf {bench.out}; sync")
                        take = f"{ours} take {source} --repo {repo} --json >{bench.work}/taken"
                        results.setdefault(("take", delay), []).append(measure(take))
                        os.sync()
                        proxy.answered_bytes = 0
                        results.setdefault(("restore", delay), []).append(measure(f"{ours} combine latest --repo {repo} -o {bench.out}"))
                fetched = proxies[50].answered_bytes / json.loads((bench.work / "taken").read_text())["stored_bytes"]
                for verb in ["take", "restore"]:
                    near, far = (median(results[verb, delay]) for delay in proxies)
                    print(
                        f"{store.name:6}{name:8}{verb:8}{near.seconds:6.2f} s, and {far.seconds:6.2f} s with 50 ms:"
                        f" {near.seconds / far.seconds:.0%} of the speed, {far.peak_mib:.0f} MiB"
                    )
                print(f"{store.name:6}{name:8}a restore fetches {fetched:.3f} times the stored bytes", flush=True)
    shell(f"rm -rf {bench.out} {larger} {bench.work}/taken")


def outages(bench: Bench) -> None:
    """All kinds at once, since they mostly wait. Each restore is checked against its manifest."""
    require("curl", "openssl", "ssh")

    def suffer(store: Store, cluster: Cluster) -> None:
        proxy, out = Proxy(store.port), bench.work / f"out-{store.name}"
        ours, repo = store.command(proxy.port), f"{store.root}/pg"
        take, restore = f"{cluster.take.replace('pbackup', ours, 1)} --repo {repo} -X stream", f"{ours} combine latest --repo {repo} -o {out}"
        shell(f"{ours} init {repo}")
        for trouble in ["5 % of requests failing", "an outage of two minutes"]:
            for verb, command in [("take", take), ("restore", restore)]:
                if "outage" in trouble:
                    proxy.failing, proxy.outage, proxy.bytes_to_outage = 0, 120, 100 * MIB
                else:
                    proxy.failing = 0.05
                proxy.failures = 0
                seconds = measure(command).seconds
                print(f"{store.name:6}{verb:8}with {trouble}: {seconds:.0f} s, {proxy.failures} connections cut", flush=True)
            shell(f"{cluster.bindir}/pg_verifybackup {out}; rm -rf {out}")

    with running(bench) as cluster, ExitStack() as stack, ThreadPoolExecutor() as pool:
        started = [stack.enter_context(kind(bench.work / kind.__name__)) for kind in KINDS]
        list(pool.map(lambda store: suffer(store, cluster), started))


def beside_pgbackrest(bench: Bench) -> None:
    """Over TLS, which pgBackRest needs."""
    require("pgbackrest", "curl", "openssl")
    with stores.s3(bench.work / "store", "https") as store, running(bench, major=15) as cluster:
        command, out = set_up_pgbackrest(cluster), cluster.home / "out"
        cluster.sql("ALTER SYSTEM SET archive_mode = on; ALTER SYSTEM SET archive_command = 'true'")
        cluster.control("restart")
        for delay in [0, 50]:
            proxy = Proxy(store.port, delay / 1000)
            peer = (
                f"{command} --repo1-type=s3 --repo1-path=/peer-{delay} --repo1-s3-bucket=bucket --repo1-s3-endpoint=127.0.0.1 --repo1-s3-uri-style=path"
                f" --repo1-s3-region=us-east-1 --repo1-storage-port={proxy.port} --repo1-storage-verify-tls=n"
            )
            peer = f"env PGBACKREST_REPO1_S3_KEY=dummy PGBACKREST_REPO1_S3_KEY_SECRET=dummy-secret {peer}"
            cluster.sql(f"ALTER SYSTEM SET archive_command = '{peer} archive-push %p'; SELECT pg_reload_conf()")
            peer, ours = AS_SERVER_USER + peer, store.command(proxy.port)
            repos = {spec: f"{store.root}/ours-{delay}-{index}" for index, spec in enumerate(["zstd:3", PAGES])}
            shell("; ".join([f"{peer} stanza-create", *(f"{ours} init {repo}" for repo in repos.values())]))
            take = f"{cluster.take.replace('pbackup', ours, 1)} -X stream --accept-warnings all"
            print(f"With {delay} ms added:")
            takes = {f"pbackup, {spec}": f"{take} -Z {spec} --repo {repo}" for spec, repo in repos.items()}
            bench.race(cluster.mebibytes(), {"pgBackRest, full": f"{peer} backup --type=full"} | takes)
            restores = {f"pbackup, restore of {spec}": f"{ours} combine latest --repo {repo} -o {out}" for spec, repo in repos.items()}
            bench.race(cluster.mebibytes(), {"pgBackRest, restore": f"{peer} restore --pg1-path={out}"} | restores, [out])
        cluster.sql("ALTER SYSTEM RESET ALL")


def wal(bench: Bench) -> None:
    """The requests of a real archiver, and `expire` of 10,000 files. Those are copies of one segment."""
    require("curl", "openssl")
    cluster = Cluster(bench.work / "archiving", bench.bindir or find_bindir(18, 17))
    for bucket in ["bucket", "locked"]:
        with stores.s3(bench.work / "store") as store:
            proxy, repo = Proxy(store.port), f"s3://{bucket}/pg"
            ours = store.command(proxy.port)
            archiver = ours.replace("PATH=$PATH", f"TMPDIR={cluster.home}").replace("pbackup", f"{bench.work}/bin/pbackup")
            cluster.create(["archive_mode = on", f"archive_command = '{archiver} wal-push --repo {repo} %p'"])
            shell(f"{ours} init {repo}; {AS_SERVER_USER}{cluster.bindir}/pg_resetwal -l 000000010000010000000000 {cluster.data}")
            cluster.control("start")
            try:
                shell(f"{cluster.take.replace('pbackup', ours, 1)} --repo {repo}")
                for count in [2, 50]:
                    proxy.requests = 0
                    for _ in range(count):
                        cluster.sql("SELECT pg_current_xact_id(); SELECT pg_switch_wal()")
                        while cluster.sql("SELECT count(*) FROM pg_ls_archive_statusdir() WHERE name LIKE '%.ready'").strip() != "0":
                            time.sleep(0.02)
                print(f"{repo}: wal-push makes {proxy.requests / count:.2f} requests a segment")
            finally:
                cluster.control("stop")
            url = f"http://127.0.0.1:{store.port}/{bucket}"
            key = shell(f"{SIGNED_CURL} '{url}?list-type=2&prefix=pg%2Fwal%2F'").rsplit("<Key>", 1)[1].split("<")[0]
            shell(f"{SIGNED_CURL} {url}/{key} -o {bench.work}/segment")
            for delay in [0, 50]:
                names = (f"00000001{number // 256:08X}{number % 256:08X}" for number in range(10_000))
                lines = (f'upload-file = "{bench.work}/segment"\nurl = "{url}/pg/wal/{name[:16]}/{name}{key.split("/")[-1][24:]}"\n' for name in names)
                (bench.work / "uploads").write_text("".join(lines))
                shell(f"{SIGNED_CURL} --parallel --parallel-max 8 -K {bench.work}/uploads")
                proxy.delay, proxy.requests = delay / 1000, 0
                seconds = measure(f"{ours} expire --repo {repo} --keep-full 1 --json >{bench.work}/expired").seconds
                removed = json.loads((bench.work / "expired").read_text())["wal_files"]
                print(f"{repo}: expire removes {removed} files in {seconds:.1f} s and {proxy.requests} requests, with {delay} ms added", flush=True)
    shell(f"cd {bench.work}; rm -rf archiving segment uploads expired")

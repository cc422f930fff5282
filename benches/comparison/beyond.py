"""Remote servers, encryption and S3."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

from .bench import CORES, MIB, Bench, Unavailable, measure, median, require, shell, warm
from .cluster import running

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


def remote(bench: Bench) -> None:
    with running(bench) as cluster:
        stock, ours = f"{cluster.basebackup} -D {bench.out} -Ft", f"pbackup take -h {cluster.home} -U postgres -o {bench.out}"
        commands = {
            "pg_basebackup, client-zstd:3 with workers": f"{stock} -Z client-zstd:level=3,workers={CORES}",
            "pg_basebackup, server-zstd:3 with workers": f"{stock} -Z server-zstd:level=3,workers={CORES}",
            "pbackup, zstd:3": ours,
            "pbackup, zstd:level=1,pages": f"{ours} -Z zstd:level=1,pages",
            "pbackup, server-zstd:3 with workers": f"{ours} -Z server-zstd:level=3,workers={CORES}",
        }
        bench.race(cluster.mebibytes(), commands)


def encryption(bench: Bench) -> None:
    require("age-keygen")
    key, clear, sealed = (bench.work / name for name in ["key", "clear", "sealed"])
    public = shell(f"rm -rf {key} {clear} {sealed}; age-keygen -o {key}; age-keygen -y {key}").strip()
    with running(bench) as cluster:
        size, takes = cluster.mebibytes(), {"zstd:3": cluster.take, "encrypted": f"{cluster.take} --encrypt-to {public}"}
        bench.race(size, {name: f"{take} -o {bench.out}" for name, take in takes.items()})
        shell(f"{takes['zstd:3']} -o {clear}; {takes['encrypted']} -o {sealed}")
    warm(clear, sealed)
    bench.race(size, {f"restore, {path.name}": f"pbackup combine {path} -o {bench.out} --identity {key}" for path in [clear, sealed]})
    shell(f"rm -rf {key} {clear} {sealed}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def object_store(home: Path) -> Iterator[int]:
    """SeaweedFS on loopback, with the bucket `bucket`. Gives its port."""
    programs = glob(os.environ.get("PBACKUP_TEST_PG_PREFIX", "/var/tmp/pbackup-postgres") + "*/seaweedfs/bin/weed")
    if not programs:
        raise Unavailable("SeaweedFS")
    ports = {f"{part}.port{kind}": free_port() for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]}
    flags = (
        "server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0 -volume.max=64"
        " -master.volumeSizeLimitMB=1024 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
    )
    shell(f"rm -rf {home}; mkdir {home}")
    words = [programs[0], *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
    server = subprocess.Popen(words, cwd=home, env=KEYS, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        put = (
            f"curl -sf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -u {':'.join(KEYS.values())} -X PUT"
            f" -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' http://127.0.0.1:{ports['s3.port']}/bucket"
        )
        shell(f"for try in $(seq 120); do sleep 1; {put} || true; {put}/ready && exit; done; false")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        shell(f"rm -rf {home}")


def delaying_proxy(port: int, seconds: float) -> int:
    """Holds back the start of each request. Gives its own port, and serves until the program ends."""
    listener = socket.create_server(("127.0.0.1", 0))

    def relay(source: socket.socket, target: socket.socket, answered: threading.Event, is_request: bool) -> None:
        buffer = memoryview(bytearray(MIB))
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while count := source.recv_into(buffer):
                if not is_request:
                    answered.set()
                elif answered.is_set():
                    answered.clear()
                    time.sleep(seconds)
                target.sendall(buffer[:count])
            target.shutdown(socket.SHUT_WR)

    def serve() -> None:
        while True:
            client, server, answered = listener.accept()[0], socket.create_connection(("127.0.0.1", port)), threading.Event()
            answered.set()
            for arguments in [(client, server, answered, True), (server, client, answered, False)]:
                threading.Thread(target=relay, args=arguments, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def s3(bench: Bench) -> None:
    """Both rows go through the proxy, so that they differ only in the delay."""
    require("curl")
    with object_store(bench.work / "s3") as port, running(bench) as cluster:
        for delay in [0, 30]:
            settings = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{delaying_proxy(port, delay / 1000)}"}
            prefix = "env -i PATH=$PATH " + " ".join(f"{name}={value}" for name, value in settings.items())
            takes, restores = [], []
            for run in range(bench.runs):
                backup = f"s3://bucket/{delay}-{run}"
                shell(f"rm -rf {bench.out}; sync")
                takes.append(measure(f"{prefix} {cluster.take} -o {backup}"))
                os.sync()
                restores.append(measure(f"{prefix} pbackup combine {backup} -o {bench.out}"))
            for verb, result in [("take", median(takes)), ("restore", median(restores))]:
                print(f"{verb:8} with {delay:2} ms added: {result.seconds:5.2f} s, {result.peak_mib:.0f} MiB", flush=True)
    shell(f"rm -rf {bench.out}")

"""Stores on loopback, and a proxy that makes the way to one long or bad."""

import os
import queue
import random
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from .bench import MIB, Unavailable, shell
from .cluster import AS_SERVER_USER

PREFIX = os.environ.get("PBACKUP_TEST_PG_PREFIX", "/var/tmp/pbackup-postgres")
#: "dummy-secret".
AZURE_KEY = "ZHVtbXktc2VjcmV0"
SIGNED_CURL = "curl -skf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -u dummy:dummy-secret -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def installed(path: str) -> str:
    for found in glob(f"{PREFIX}*/{path}") + glob(f"/{path.split('/', 1)[1]}"):
        return found
    raise Unavailable(path.split("/")[0])


@dataclass
class Store:
    name: str
    #: The address below which a suite may write.
    root: str
    port: int
    #: With {port} for that of the store or of a proxy.
    variables: dict[str, str]

    def command(self, port: int) -> str:
        """The start of a pbackup command that reaches it on `port`."""
        settings = [shlex.quote(f"{name}={value.format(port=port)}") for name, value in self.variables.items()]
        return f"env -i PATH=$PATH {' '.join(settings)} pbackup"


@contextmanager
def serving(home: Path, command: str, is_up: str) -> Iterator[None]:
    server = subprocess.Popen(["bash", "-c", f"exec {command}"], cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        shell(f"for try in $(seq 600); do sleep 0.2; {is_up} && exit; done; false")
        yield
    finally:
        server.kill()
        server.wait()
        shell(f"rm -rf {home}")


@contextmanager
def s3(home: Path, scheme: str = "http") -> Iterator[Store]:
    """MinIO, with the bucket `bucket`, and `locked` with Object Lock."""
    program, port = installed("minio/bin/minio"), free_port()
    shell(f"rm -rf {home}; mkdir -p {home}/certs")
    variables = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret", "AWS_ENDPOINT_URL": scheme + "://127.0.0.1:{port}"}
    if scheme == "https":
        shell(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
            f" -addext subjectAltName=IP:127.0.0.1 -keyout {home}/certs/private.key -out {home}/certs/public.crt"
        )
        variables["AWS_CA_BUNDLE"] = f"{home}/certs/public.crt"
    settings = f"HOME={home} MINIO_ROOT_USER=dummy MINIO_ROOT_PASSWORD=dummy-secret MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CI_CD=on"
    put, url = f"{SIGNED_CURL} -X PUT", f"{scheme}://127.0.0.1:{port}"
    with serving(home, f"env -i {settings} {program} server data --certs-dir certs --address 127.0.0.1:{port}", f"{put} {url}/bucket"):
        shell(f"{put} -H 'x-amz-bucket-object-lock-enabled: true' {url}/locked")
        yield Store("S3", "s3://bucket", port, variables)


@contextmanager
def azure(home: Path) -> Iterator[Store]:
    program, port = installed("azurite/node_modules/.bin/azurite-blob"), free_port()
    signed = "account\\nrwdlc\\nb\\nco\\n\\n2100-01-01\\n\\n\\n2021-12-02\\n\\n"
    signature = shell(f"rm -rf {home}; mkdir {home}; printf '{signed}' | openssl dgst -sha256 -hmac dummy-secret -binary | base64").strip()
    token = f"sv=2021-12-02&ss=b&srt=co&sp=rwdlc&se=2100-01-01&sig={signature.replace('+', '%2B')}"
    command = f"env -i PATH=$PATH AZURITE_ACCOUNTS=account:{AZURE_KEY} {program} --silent --disableTelemetry --blobHost 127.0.0.1 --blobPort {port}"
    with serving(home, command, f"curl -sf --noproxy '*' -X PUT 'http://127.0.0.1:{port}/account/container?restype=container&{token}'"):
        text = f"AccountName=account;AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:{{port}}/account"
        yield Store("Azure", "az://container", port, {"AZURE_STORAGE_CONNECTION_STRING": text})


@contextmanager
def sftp(home: Path) -> Iterator[Store]:
    """OpenSSH's server, with its usual ciphers. ssh reads its port from a file for each."""
    program, port, user = installed("openssh-server/usr/sbin/sshd"), free_port(), shell(f"{AS_SERVER_USER}id -un").strip()
    shell(f"rm -rf {home}; mkdir -p {home}/files; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f {home}/$key; done")
    (home / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\nPidFile none\nStrictModes no\nSubsystem sftp internal-sftp\n"
    )
    (home / "known").write_text(f"server {(home / 'host.pub').read_text()}")
    (home / "client").write_text(f"HostName 127.0.0.1\nUser {user}\nHostKeyAlias server\nUserKnownHostsFile {home}/known\nIdentityFile {home}/user\n")
    shell(f"chown -R {user} {home}")
    as_user = f"setpriv --reuid={user} --regid={user} --clear-groups " if AS_SERVER_USER else ""
    with serving(home, f"{as_user}{program} -D -f {home}/server", f"(: </dev/tcp/127.0.0.1/{port})"):
        yield SshStore("SFTP", f"sftp://server{home}/files", port, {"PBACKUP_STORAGE": f"sftp://server,ssh-config={home}/client-{{port}}"}, home)


@dataclass
class SshStore(Store):
    home: Path

    def command(self, port: int) -> str:
        (self.home / f"client-{port}").write_text(f"Port {port}\n{(self.home / 'client').read_text()}")
        return super().command(port)


class Proxy:
    """Adds `delay` seconds to each round trip, and serves until the program ends."""

    def __init__(self, port: int, delay: float = 0):
        self.target, self.delay, self.listener = port, delay, socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = int(self.listener.getsockname()[1])
        #: The share of requests that it fails. Under SSH, a request is each 4 MiB.
        self.failing = 0.0
        #: After this many bytes more, it is away for `outage` seconds.
        self.bytes_to_outage, self.outage, self.back = float("inf"), 0.0, 0.0
        self.requests = self.failures = self.answered_bytes = 0
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self) -> None:
        while True:
            client = self.listener.accept()[0]
            if time.monotonic() < self.back:
                client.close()
                continue
            server = socket.create_connection(("127.0.0.1", self.target))
            for source, target in [(client, server), (server, client)]:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line: queue.Queue[tuple[float, bytes]] = queue.Queue(256)
                threading.Thread(target=self.receive, args=(source, line, source is client), daemon=True).start()
                threading.Thread(target=self.send, args=(target, line), daemon=True).start()

    def receive(self, source: socket.socket, line: "queue.Queue[tuple[float, bytes]]", is_client: bool) -> None:
        # A new connection takes a round trip too.
        earliest, is_ssh, moved = time.monotonic() + self.delay * is_client, False, 0
        with suppress(OSError):
            while data := source.recv(MIB):
                is_ssh |= moved == 0 and data.startswith(b"SSH-")
                moved += len(data)
                is_request = moved % (4 * MIB) < len(data) < moved if is_ssh else is_client and b" HTTP/1.1\r\n" in data[:1024]
                self.requests += is_request
                self.answered_bytes += 0 if is_client else len(data)
                self.bytes_to_outage -= len(data)
                if self.bytes_to_outage < 0:
                    self.bytes_to_outage, self.back = float("inf"), time.monotonic() + self.outage
                if time.monotonic() < self.back or is_request and random.random() < self.failing:
                    self.failures += 1
                    break
                line.put((max(earliest, time.monotonic()) + self.delay / 2, data))
        line.put((0, b""))

    @staticmethod
    def send(target: socket.socket, line: "queue.Queue[tuple[float, bytes]]") -> None:
        while (item := line.get())[1]:
            if (wait := item[0] - time.monotonic()) > 0:
                time.sleep(wait)
            with suppress(OSError):
                target.sendall(item[1])
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

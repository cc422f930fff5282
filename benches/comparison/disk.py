"""Real filesystems on loop devices, of a chosen speed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .bench import HERE, Unavailable, require, shell


class Disk:
    def __init__(self, path: Path):
        self.path, self.state = path, path.with_suffix(".disk")

    def set_speed(self, megabytes_per_second: float) -> None:
        (self.state / "speed").write_text(f"{megabytes_per_second}\n")


@contextmanager
def mounted(path: Path, megabytes_per_second: float | None, filesystem: str = "xfs") -> Iterator[Disk]:
    """Without a speed, it is as fast as what `path` lies on."""
    if os.geteuid() != 0:
        raise Unavailable("root, to mount disks")
    require(f"mkfs.{filesystem}", "losetup")
    disk = Disk(path)
    image, fuse = disk.state / "image", disk.state / "fuse"
    with ExitStack() as undo:
        path.mkdir()
        undo.callback(path.rmdir)
        fuse.mkdir(parents=True)
        undo.callback(shell, f"rm -r --one-file-system {disk.state}")
        shell(f"truncate -s 12G {image} && mkfs.{filesystem} -q {image}")
        backing = f"--direct-io=on {image}"
        if megabytes_per_second:
            flags = shell("pkg-config --cflags --libs fuse3 || true").strip()
            if not flags:
                raise Unavailable("pkg-config, fuse3 and libfuse3-dev")
            disk.set_speed(1000)
            shell(f"cc -O2 -o {disk.state}/fs {HERE}/slow_disk.c {flags}")
            shell(f"{disk.state}/fs {image} {disk.state}/speed {fuse} >/dev/null 2>&1")
            undo.callback(shell, f"umount --lazy {fuse}")
            backing = str(fuse / "disk")
        device = shell(f"losetup --find --show {backing}").strip()
        undo.callback(shell, f"losetup --detach {device}")
        shell(f"mount {device} {path}")
        undo.callback(shell, f"umount {path}")
        shell(f"sync -f {path}")
        if megabytes_per_second:
            disk.set_speed(megabytes_per_second)
        yield disk

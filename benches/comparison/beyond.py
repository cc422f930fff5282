"""Remote servers and encryption."""

from .bench import CORES, Bench, require, shell, warm
from .cluster import running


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

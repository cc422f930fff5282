//! Throughput of each codec, checksum and copy method, and of whole commands. It needs no server.
//!
//! Files go to `TMPDIR`. Point that at XFS or Btrfs to measure shared blocks.

use std::fs;
use std::hint::black_box;
use std::io::Write;

use std::time::Duration;

use blockio::copy::{self, Attempt, Span};
use blockio::{Buffer, Crc, DirectFile, Disk, Durability, File, Mode, SyncQueue};
use compress::{Decoder, Encoder, Spec};
use criterion::measurement::WallTime;
use criterion::{BatchSize, BenchmarkGroup, Criterion, SamplingMode, Throughput};
use engine::{CombineOptions, Context, CopyMethod, TakeOptions, VerifyOptions};
use postgres::checksum::{Algorithm, Hasher};
use postgres::{BLOCK_BYTES, BlockNumber, page};
use store::{BlockHash, PIECE_BYTES};
use tempfile::TempDir;

const FILE_BYTES: usize = 128 << 20;
const ROW_BYTES: usize = 88;

/// Rows of counters, codes and repeated words, which compress about as a table does.
fn rows(bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<String> =
        (0..4000).map(|_| (0..9).map(|_| random.uppercase()).collect()).collect();
    let mut rows = Vec::with_capacity(bytes + 200);
    for id in 0u64.. {
        if rows.len() >= bytes {
            break;
        }
        rows.extend(
            [0; 16].into_iter().chain(id.to_le_bytes()).chain(random.u128(..).to_le_bytes()),
        );
        let street = random.usize(..words.len());
        let (town, county) = (&words[street / 40], &words[street / 400]);
        write!(rows, "{} ROAD {town} DISTRICT OF {county}", words[street]).expect("it is memory");
        rows.resize(rows.len().next_multiple_of(ROW_BYTES), 0);
    }
    rows.truncate(bytes);
    rows
}

/// The same rows as the items of pages.
fn paged(rows: &[u8]) -> Vec<u8> {
    let (mut rows, mut pages) = (rows.chunks_exact(ROW_BYTES), vec![0; rows.len()]);
    let count = (BLOCK_BYTES - page::HEADER_BYTES) / (ROW_BYTES + 4);
    for page in pages.chunks_exact_mut(BLOCK_BYTES) {
        let offset = |index: usize| BLOCK_BYTES - (index + 1) * ROW_BYTES;
        let bounds =
            [page::HEADER_BYTES + 4 * count, offset(count - 1), BLOCK_BYTES, BLOCK_BYTES + 4];
        page[12..20].copy_from_slice(bounds.map(|at| (at as u16).to_le_bytes()).as_flattened());
        for (index, row) in (0..count).zip(&mut rows) {
            let pointer = (offset(index) | 1 << 15 | ROW_BYTES << 17) as u32;
            page[page::HEADER_BYTES + 4 * index..][..4].copy_from_slice(&pointer.to_le_bytes());
            page[offset(index)..][..ROW_BYTES].copy_from_slice(row);
        }
    }
    pages
}

fn group<'a>(
    criterion: &'a mut Criterion,
    name: &str,
    bytes: usize,
) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Bytes(bytes as u64)).sampling_mode(SamplingMode::Flat);
    group
}

fn codecs(criterion: &mut Criterion) {
    let (piece, mut group) = (rows(PIECE_BYTES), group(criterion, "codec", PIECE_BYTES));
    let piece = paged(&piece);
    for name in ["lz4", "lz4:pages", "zstd:1", "zstd:1,pages", "zstd:1,columns", "zstd:3", "gzip:6"]
    {
        let spec: Spec = name.parse().expect("it is constant");
        let (mut encoder, mut frame) =
            (Encoder::new(spec).unwrap(), vec![0; Encoder::bound(PIECE_BYTES)]);
        let bytes = encoder.encode(&piece, &mut frame).unwrap().bytes;
        group.bench_function(format!("{name}/compress"), |bencher| {
            bencher.iter(|| encoder.encode(black_box(&piece), &mut frame).unwrap().bytes);
        });
        let (mut decoder, mut decoded) = (Decoder::default(), vec![0; PIECE_BYTES]);
        group.bench_function(format!("{name}/decompress"), |bencher| {
            bencher.iter(|| {
                decoder.decode(spec.encoding(), black_box(&frame[..bytes]), &mut decoded).unwrap()
            });
        });
    }
}

fn checksums(criterion: &mut Criterion) {
    let (piece, mut group) = (rows(PIECE_BYTES), group(criterion, "checksum", PIECE_BYTES));
    group.bench_function("CRC32C", |bencher| bencher.iter(|| Crc::of(black_box(&piece))));
    for algorithm in [Algorithm::Sha224, Algorithm::Sha256, Algorithm::Sha384, Algorithm::Sha512] {
        group.bench_function(algorithm.to_string(), |bencher| {
            bencher.iter(|| {
                let mut hasher = Hasher::new(algorithm);
                hasher.update(black_box(&piece));
                hasher.finish()
            });
        });
    }
    group.bench_function("block hashes", |bencher| {
        bencher.iter(|| BlockHash::of_blocks(black_box(&piece)))
    });
    group.bench_function("pages", |bencher| {
        bencher.iter(|| page::invalid_pages(black_box(&piece), BlockNumber(0)))
    });
}

/// Times `fill` and the sync, on a new file each time.
fn copy_with(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    fill: impl Fn(File) -> Option<File>,
) {
    let create = || {
        let directory = TempDir::new().unwrap();
        (Disk::default().create(&directory.path().join("copy"), Mode(0o600)).unwrap(), directory)
    };
    let (probe, _directory) = create();
    if fill(probe).is_none() {
        return eprintln!("skipped: copy/{name}, which the filesystem of TMPDIR lacks");
    }
    group.bench_function(name, |bencher| {
        let copy = |(target, directory)| (fill(target).unwrap().sync().unwrap(), directory);
        bencher.iter_batched(create, copy, BatchSize::PerIteration);
    });
}

fn copy_methods(criterion: &mut Criterion) {
    let (directory, disk) = (TempDir::new().unwrap(), Disk::default());
    let (path, mut group) = (directory.path().join("source"), group(criterion, "copy", FILE_BYTES));
    fs::write(&path, rows(FILE_BYTES)).unwrap();
    let source = disk.open(&path).unwrap();
    let span =
        Span { source: &source, source_offset: 0, target_offset: 0, bytes: FILE_BYTES as u64 };
    copy_with(&mut group, "reflink", |target| {
        (copy::try_clone(span, &target).unwrap() == Attempt::Done).then_some(target)
    });
    copy_with(&mut group, "copy_file_range", |target| {
        (copy::try_copy_range(span, &target).unwrap() == Attempt::Done).then_some(target)
    });
    copy_with(&mut group, "read and write", |target| {
        let (target, mut buffer) =
            (DirectFile::new(target).unwrap(), Buffer::with_capacity(PIECE_BYTES));
        for offset in (0..span.bytes).step_by(PIECE_BYTES) {
            source.read_exact(buffer.reset_to(PIECE_BYTES), offset).unwrap();
            target.write_aligned(&buffer, offset).unwrap();
        }
        Some(target.into_file())
    });
    copy_with(&mut group, "hard link", |target| {
        disk.hard_link(&path, &target.path().with_file_name("link")).unwrap();
        Some(target)
    });
}

/// The queue, against the simple way: each file synced before the next is written.
fn syncing(criterion: &mut Criterion) {
    const FILES: usize = 500;
    let (disk, content) = (Disk::default(), rows(4 * BLOCK_BYTES));
    let mut group = group(criterion, "sync", FILES * content.len());
    for (name, is_queued) in [("one fsync after each file", false), ("queue", true)] {
        let write = |directory: TempDir| {
            let queue = SyncQueue::new(&disk, Durability::Fsync);
            queue.directory(directory.path()).unwrap();
            for number in 0..FILES {
                let file =
                    disk.create(&directory.path().join(number.to_string()), Mode(0o600)).unwrap();
                file.write_all(&content, 0).unwrap();
                if is_queued { queue.file(file) } else { file.sync() }.unwrap();
            }
            (queue.finish().unwrap(), directory)
        };
        group.bench_function(name, |bencher| {
            bencher.iter_batched(|| TempDir::new().unwrap(), write, BatchSize::PerIteration)
        });
    }
}

fn commands(criterion: &mut Criterion) {
    let directory = TempDir::new().unwrap();
    let (root, mut table) = (directory.path(), rows(FILE_BYTES));
    let context = &Context::new(|_| ());
    let take = |output: &str, compression: &str, parent: Option<&str>| {
        let mut options = TakeOptions::default();
        options.directory = Some(root.join("source"));
        options.parent = parent.map(|name| root.join(name));
        options.writing.outputs = vec![root.join(output)];
        options.writing.compression = Some(compression.parse().unwrap());
        engine::take(&options, context).unwrap();
    };
    let combine = |backups: &[&str], method| {
        let mut options = CombineOptions::default();
        options.backups = backups.iter().map(|name| root.join(name)).collect();
        (options.writing.outputs, options.method) = (vec![root.join("out")], method);
        engine::combine(&options, context).unwrap();
    };
    let verify = || {
        let mut options = VerifyOptions::default();
        options.backups = vec![root.join("zstd")];
        assert!(engine::verify(&options, context).unwrap().problems.is_empty());
    };
    fs::create_dir(root.join("source")).unwrap();
    fs::write(root.join("source/table"), &table).unwrap();
    take("zstd", "zstd:3", None);
    take("none", "none", None);
    table.iter_mut().step_by(100 * BLOCK_BYTES).for_each(|byte| *byte ^= 1);
    fs::write(root.join("source/table"), &table).unwrap();
    take("changes", "none", Some("none"));

    let mut group = group(criterion, "command", FILE_BYTES);
    let operations: [(&str, &dyn Fn()); 8] = [
        ("take/none", &|| take("out", "none", None)),
        ("take/lz4", &|| take("out", "lz4", None)),
        ("take/zstd:3", &|| take("out", "zstd:3", None)),
        ("take/1 % by hashes", &|| take("out", "zstd:3", Some("zstd"))),
        ("verify/zstd:3", &verify),
        ("combine/zstd:3", &|| combine(&["zstd"], CopyMethod::Copy)),
        ("combine/1 % --copy", &|| combine(&["none", "changes"], CopyMethod::Copy)),
        ("combine/1 % --copy-file-range", &|| {
            combine(&["none", "changes"], CopyMethod::CopyFileRange)
        }),
    ];
    for (name, operation) in operations {
        group.bench_function(name, |bencher| {
            let clear = || drop(fs::remove_dir_all(root.join("out")));
            bencher.iter_batched(clear, |()| operation(), BatchSize::PerIteration);
        });
    }
}

fn main() {
    let criterion = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(500));
    let mut criterion = criterion.measurement_time(Duration::from_secs(2)).configure_from_args();
    for benchmark in [codecs, checksums, copy_methods, syncing, commands] {
        benchmark(&mut criterion);
    }
    criterion.final_summary();
}

//! Appending, copying and syncing on a real filesystem, watched through the seam.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use nix::errno::Errno;
use pbackup_blockio::copy::{self, Attempt, Span};
use pbackup_blockio::{
    Appender, Buffer, Call, Disk, Durability, Mode, Operation, StagedFile, SyncQueue,
};

const PRIVATE: Mode = Mode(0o600);
type Log = Arc<Mutex<Vec<(Operation, PathBuf)>>>;

fn hooked(hook: impl Fn(Call<'_>) -> io::Result<()> + Send + Sync + 'static) -> Disk {
    Disk::with_hook(Arc::new(hook))
}

fn logging() -> (Disk, Log) {
    let log = Log::default();
    let writer = Arc::clone(&log);
    let disk = hooked(move |call| {
        writer.lock().unwrap().push((call.operation, call.path.to_owned()));
        Ok(())
    });
    (disk, log)
}

fn failing(operation: Operation, errno: Errno) -> Disk {
    hooked(move |call| if call.operation == operation { Err(errno.into()) } else { Ok(()) })
}

fn queue_files(
    disk: &Disk,
    queue: &SyncQueue,
    directory: &Path,
    count: usize,
) -> pbackup_blockio::Result<()> {
    (0..count).try_for_each(|number| {
        queue.directory(directory)?;
        let file = disk.create(&directory.join(number.to_string()), PRIVATE)?;
        file.write_all(b"data", 0)?;
        queue.file(file)
    })
}

#[test]
fn appended_bytes_arrive_with_and_without_direct_io() {
    for disk in [Disk::default(), failing(Operation::SetDirect, Errno::EINVAL)] {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("file");
        let mut appender = Appender::new(disk.create(&path, PRIVATE).unwrap()).unwrap();
        let mut expected = Vec::new();
        for (fill, length) in
            [(1, 8192), (2, 1), (3, 4095), (4, 4096), (5, 100_000), (6, 0), (7, 9)]
        {
            let mut buffer = Buffer::default();
            buffer.grow(length).fill(fill);
            appender.append(&buffer).unwrap();
            expected.extend_from_slice(&buffer);
        }
        appender.finish().unwrap();
        assert!(fs::read(&path).unwrap() == expected);
    }
}

#[test]
fn a_failed_append_leaves_the_stream_where_it_was() {
    let full = Arc::new(AtomicBool::new(false));
    let is_full = Arc::clone(&full);
    let disk =
        hooked(
            move |_| {
                if is_full.load(Ordering::SeqCst) { Err(Errno::ENOSPC.into()) } else { Ok(()) }
            },
        );
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("file");
    let mut appender = Appender::new(disk.create(&path, PRIVATE).unwrap()).unwrap();
    appender.append(b"before ").unwrap();
    full.store(true, Ordering::SeqCst);
    assert!(appender.append(&[9; 10_000]).unwrap_err().is_out_of_space());
    full.store(false, Ordering::SeqCst);
    appender.append(b"after").unwrap();
    appender.finish().unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"before after");
}

#[test]
fn each_file_and_directory_is_synced_exactly_once() {
    let scratch = tempfile::tempdir().unwrap();
    let (disk, log) = logging();
    let queue = SyncQueue::new(&disk, Durability::Fsync);
    queue_files(&disk, &queue, scratch.path(), 200).unwrap();
    queue.file(disk.open(&scratch.path().join("7")).unwrap()).unwrap();
    queue.finish().unwrap();

    let mut syncs = BTreeMap::<PathBuf, usize>::new();
    for (_, path) in log.lock().unwrap().iter().filter(|call| call.0 == Operation::Sync) {
        *syncs.entry(path.clone()).or_default() += 1;
    }
    assert_eq!(syncs.len(), 201);
    assert!(syncs.values().all(|&count| count == 1));
}

#[test]
fn more_files_than_the_queue_holds_are_each_synced_before_they_are_closed() {
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let (gate, log) = (Arc::new(Mutex::new(())), Log::default());
    let closed = gate.lock().unwrap();
    let (waiting, writer) = (Arc::clone(&gate), Arc::clone(&log));
    let disk = hooked(move |call| {
        if call.operation == Operation::Sync {
            drop(waiting.lock());
        }
        writer.lock().unwrap().push((call.operation, call.path.to_owned()));
        Ok(())
    });
    let queue = SyncQueue::new(&disk, Durability::Fsync);
    // Syncs that stall hold up no writer at first.
    queue_files(&disk, &queue, scratch.path(), 100).unwrap();
    drop(closed);
    let more = scratch.path().join("more");
    fs::create_dir(&more).unwrap();
    queue_files(&disk, &queue, &more, 5000).unwrap();
    queue.finish().unwrap();

    let mut calls = BTreeMap::<PathBuf, Vec<Operation>>::new();
    for (operation, path) in log.lock().unwrap().iter().filter(|call| call.1.is_file()) {
        calls.entry(path.clone()).or_default().push(*operation);
    }
    use Operation::{Close, Create, Sync, Write, Writeback};
    assert_eq!(calls.len(), 5100);
    assert!(calls.values().all(|calls| calls == &[Create, Write, Writeback, Sync, Close]));
}

#[test]
fn syncfs_takes_one_call_for_a_filesystem() {
    let scratch = tempfile::tempdir().unwrap();
    let (disk, log) = logging();
    let queue = SyncQueue::new(&disk, Durability::Syncfs);
    queue_files(&disk, &queue, scratch.path(), 10).unwrap();
    queue.finish().unwrap();
    let count = |operation| log.lock().unwrap().iter().filter(|call| call.0 == operation).count();
    assert_eq!((count(Operation::SyncFilesystem), count(Operation::Sync)), (1, 0));
}

#[test]
fn a_failed_sync_fails_the_queue() {
    for (durability, operation) in
        [(Durability::Fsync, Operation::Sync), (Durability::Syncfs, Operation::SyncFilesystem)]
    {
        let scratch = tempfile::tempdir().unwrap();
        let disk = failing(operation, Errno::EIO);
        let queue = SyncQueue::new(&disk, durability);
        let _ = queue_files(&disk, &queue, scratch.path(), 50);
        assert!(queue.finish().unwrap_err().to_string().contains("Input/output error"));
    }
}

#[test]
fn publishing_syncs_then_renames_then_syncs_the_directory() {
    let scratch = tempfile::tempdir().unwrap();
    let (disk, log) = logging();
    let path = scratch.path().join("record");
    let staged = StagedFile::create(&disk, &path, PRIVATE).unwrap();
    staged.file().write_all(b"whole", 0).unwrap();
    let staging_path = staged.file().path().to_owned();
    log.lock().unwrap().clear();
    staged.publish(Durability::Fsync).unwrap();
    let expected = [
        (Operation::Sync, staging_path.clone()),
        (Operation::Close, staging_path),
        (Operation::Rename, path.clone()),
        (Operation::Open, scratch.path().into()),
        (Operation::Sync, scratch.path().into()),
    ];
    assert_eq!(*log.lock().unwrap(), expected);
    assert_eq!(fs::read(path).unwrap(), b"whole");
}

#[test]
fn a_copy_falls_back_only_for_named_reasons() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("source"), b"0123456789").unwrap();
    let source = Disk::default().open(&scratch.path().join("source")).unwrap();
    let span = Span { source: &source, source_offset: 2, target_offset: 1, bytes: 4 };
    let target = |disk: Disk, name: &str| disk.create(&scratch.path().join(name), PRIVATE).unwrap();

    let plain = target(Disk::default(), "plain");
    assert_eq!(copy::try_copy_range(span, &plain).unwrap(), Attempt::Done);
    assert_eq!(fs::read(plain.path()).unwrap(), b"\x002345");
    let past_the_end = copy::try_copy_range(Span { bytes: 20, ..span }, &plain).unwrap_err();
    assert!(past_the_end.to_string().contains("got 8 of 20 bytes"), "{past_the_end}");

    let elsewhere = target(failing(Operation::Clone, Errno::EXDEV), "elsewhere");
    assert!(matches!(copy::try_clone(span, &elsewhere), Ok(Attempt::Unsupported(_))));
    for errno in [Errno::EAGAIN, Errno::EPERM] {
        let refusing = target(failing(Operation::CopyRange, errno), &format!("{errno:?}"));
        assert!(matches!(copy::try_copy_range(span, &refusing), Ok(Attempt::Unsupported(_))));
    }
    for errno in [Errno::EIO, Errno::ENOSPC, Errno::EDQUOT] {
        assert!(
            copy::try_clone(span, &target(failing(Operation::Clone, errno), &format!("{errno:?}")))
                .is_err()
        );
    }
}

//! One suite for every kind of storage, through the calls that the layers above make.

use std::path::{Path, PathBuf};
use std::process::Command;

use blockio::internal::{LocationSettings, RemoteOptions, lock_across_hosts, remove_files, sizes};
use blockio::{Appender, Disk, Durability, Mode, Sharing, StagedFile, Stop};

use crate::support::{Kind, Lab, ObjectStore, Store, noise};

const ROOT: &str = "PBACKUP_TEST_CONFORMANCE_ROOT";
const FILE: Mode = Mode(0o600);

/// Credentials come from the environment, so the suite has a process of its own.
fn conforms(root: &str, environment: Vec<(&'static str, String)>) {
    let _deadline = testkit::Deadline::start();
    let mut suite = Command::new(std::env::current_exe().unwrap());
    suite.args(["--exact", "storage::conformance::the_suite", "--ignored"]).env_clear();
    let said = testkit::run(suite.envs(environment).env(ROOT, root));
    assert!(said.contains("1 passed"), "{said}");
}

fn conforms_on(kind: Kind) {
    let Some(store) = Store::start(kind) else { return };
    conforms(&store.root(), store.environment(store.port()));
}

#[test]
fn a_directory_conforms() {
    let lab = Lab::new();
    conforms(lab.path("").to_str().unwrap(), Vec::new());
}

#[test]
fn s3_conforms() {
    let Some(store) = ObjectStore::start() else { return };
    for root in ["s3://bucket", "s3://locked"] {
        conforms(root, ObjectStore::environment(store.port));
    }
}

#[test]
fn so_does_a_second_implementation_of_s3() {
    let Some(store) = testkit::is_slow_run().then(ObjectStore::seaweedfs).flatten() else { return };
    conforms("s3://bucket", ObjectStore::environment(store.port));
}

#[test]
fn azure_conforms() {
    conforms_on(Kind::Azure);
}

#[test]
fn sftp_conforms() {
    conforms_on(Kind::Sftp);
}

/// Each is another command's.
fn disk() -> Disk {
    disk_with(RemoteOptions::default())
}

fn disk_with(mut options: RemoteOptions) -> Disk {
    if let Ok(text) = std::env::var("PBACKUP_STORAGE") {
        let (location, file) = text.split_once(",ssh-config=").unwrap();
        options.locations.push_mut(LocationSettings::new(location)).ssh_config = Some(file.into());
    }
    Disk::default().with_remotes(&Stop::default(), options)
}

fn publish(disk: &Disk, path: &Path, content: &[u8]) {
    StagedFile::with_content(disk, path, FILE, content)
        .unwrap()
        .publish(Durability::Fsync)
        .unwrap();
}

#[test]
#[ignore = "the other tests here run it for each storage"]
fn the_suite() {
    let root = PathBuf::from(std::env::var(ROOT).unwrap());
    let steps: [fn(&Disk, &Path); 7] =
        [missing, publishing, appending, listing, removing, locking, sharing];
    for (index, step) in steps.into_iter().enumerate() {
        let (disk, directory) = (
            disk_with(RemoteOptions { reuses_answers: true, ..Default::default() }),
            root.join(format!("step {index}")),
        );
        disk.make_directory(&directory, Mode(0o700)).unwrap();
        assert!(disk.metadata(&directory).unwrap().is_dir());
        assert!(!disk.ensure_directory(&directory, Mode(0o700)).unwrap());
        step(&disk, &directory);
    }
}

fn missing(disk: &Disk, directory: &Path) {
    publish(disk, &directory.join("file-with-a-longer-name"), b"x");
    let path = directory.join("file");
    assert!(disk.metadata(&path).unwrap_err().is_not_found());
    assert!(disk.read(&path, 10).unwrap_err().is_not_found());
    assert!(disk.open(&path).and_then(|it| it.read_exact(&mut [0], 0)).unwrap_err().is_not_found());
    assert!(blockio::if_exists(disk.list(&path)).unwrap().unwrap_or_default().is_empty());
    blockio::if_exists(disk.remove_file(&path)).unwrap();
}

fn publishing(disk: &Disk, directory: &Path) {
    let path = directory.join("a & b+c%41 <é>=?#");
    for content in [&b"first"[..], b"the second", b"<Error><Code>SlowDown</Code></Error>", b""] {
        publish(disk, &path, content);
        assert_eq!(disk.read(&path, 100).unwrap(), content);
        assert_eq!(
            disk.metadata(&path).map(|it| (it.is_file(), it.len())).unwrap(),
            (true, content.len() as u64)
        );
    }
    publish(disk, &path, b"stays");
    assert_eq!(disk.list(directory).unwrap(), [path.file_name().unwrap()]);
    assert!(disk.read(&path, 4).unwrap_err().to_string().contains("it has 5 bytes"));
    let abandoned = StagedFile::create(disk, &path, FILE).unwrap();
    noise(1, 20 << 20)
        .chunks(1 << 20)
        .zip(0..)
        .for_each(|(it, at)| abandoned.file().write_all(it, at << 20).unwrap());
    drop(abandoned);
    assert_eq!(disk.read(&path, 100).unwrap(), b"stays");
}

fn appending(disk: &Disk, directory: &Path) {
    // Around the ends of the parts of each storage.
    for bytes in [1, 4 << 20, (8 << 20) + 1, (16 << 20) + 4096, 21_000_001] {
        let (path, content) = (directory.join(bytes.to_string()), noise(bytes as u64, bytes));
        let mut appender = Appender::new(disk.create(&path, FILE).unwrap()).unwrap();
        for piece in content.chunks(1_000_003) {
            appender.try_make_room(piece.len()).unwrap();
            appender.append(piece).unwrap();
        }
        let file = appender.finish().unwrap();
        file.sync().and_then(|()| file.close()).unwrap();

        let (file, mut all) = (disk.open(&path).unwrap(), Vec::new());
        std::io::copy(&mut file.cursor(), &mut all).unwrap();
        assert!(all == content && file.metadata().unwrap().len() == bytes as u64);
        for start in [bytes / 2, bytes - 1, bytes, bytes + 7] {
            let (file, mut buffer) = (disk.open(&path).unwrap(), vec![0; 300_000]);
            file.read_ahead(start as u64..start as u64 + 500_000);
            let read = file.read_up_to(&mut buffer, start as u64).unwrap();
            assert!(buffer[..read] == content[start.min(bytes)..bytes.min(start + 300_000)]);
        }
    }
}

fn listing(disk: &Disk, directory: &Path) {
    let names = Vec::from_iter((0..1010).map(|number| format!("{number:04}")));
    blockio::in_parallel(&names, 16, |name| {
        let file = disk.create(&directory.join(name), FILE)?;
        file.write_all(&b"ab"[..usize::from(name == "0007")], 0).and_then(|()| file.close())
    })
    .unwrap();
    disk.make_directory(&directory.join("inner"), Mode(0o700)).unwrap();
    publish(disk, &directory.join("inner/file"), b"x");
    let (other, all) = (self::disk(), names.iter().map(String::as_str).chain(["inner"]));
    assert_eq!(other.list(directory).unwrap(), Vec::from_iter(all));
    assert!(other.metadata(&directory.join("inner")).unwrap().is_dir());
    assert_eq!(
        sizes(disk, directory, |it| it == "0007" || it == "1009").unwrap(),
        [("0007".into(), 1), ("1009".into(), 0)]
    );

    let (paths, stop) =
        (Vec::from_iter(names[1..].iter().map(|it| directory.join(it))), Stop::default());
    remove_files(disk, directory, &Vec::from_iter(paths.iter().map(|it| &**it)), &stop).unwrap();
    stop.raise("it has to stop");
    remove_files(disk, directory, &[&directory.join("0000")], &stop).unwrap_err();
    assert_eq!(other.list(directory).unwrap(), ["0000", "inner"]);
}

fn removing(disk: &Disk, directory: &Path) {
    for name in ["tree", "tree/inner", "tree2"] {
        disk.make_directory(&directory.join(name), Mode(0o700)).unwrap();
        publish(disk, &directory.join(name).join("file"), b"x");
    }
    publish(disk, &directory.join("file"), b"x");
    ["tree", "file"].iter().for_each(|name| disk.remove_tree(&directory.join(name)).unwrap());
    for (name, is_left) in
        [("tree/file", false), ("tree/inner/file", false), ("file", false), ("tree2/file", true)]
    {
        assert_eq!(
            blockio::if_exists(disk.read(&directory.join(name), 1)).unwrap().is_some(),
            is_left,
            "{name}"
        );
    }
}

fn locking(disk: &Disk, directory: &Path) {
    let (path, other) = (directory.join("use.lock"), self::disk());
    publish(disk, &path, b"\n");
    let lock = |disk, sharing| lock_across_hosts(disk, &path, sharing).unwrap().ok();
    let shared = [lock(disk, Sharing::Shared).unwrap(), lock(&other, Sharing::Shared).unwrap()];
    assert!(lock(&other, Sharing::Exclusive).is_none());
    drop(shared);
    let exclusive = lock(&other, Sharing::Exclusive).unwrap();
    assert!(
        lock(disk, Sharing::Shared).is_none()
            && disk.try_lock_directory(directory).unwrap().is_some()
    );
    drop(exclusive);
    assert!(lock(disk, Sharing::Exclusive).is_some());
    assert_eq!(disk.list(directory).unwrap(), ["use.lock"]);
}

/// A command sees what another has changed once it has the lock. A plain `Disk` sees it at once.
fn sharing(command: &Disk, directory: &Path) {
    let ([path, lock], plain) = (["mark.json", "use.lock"].map(|it| directory.join(it)), disk());
    publish(&disk(), &lock, b"\n");
    for content in [b"one", b"two"] {
        publish(&disk(), &path, content);
        let _locked = lock_across_hosts(command, &lock, Sharing::Shared).unwrap().unwrap();
        assert_eq!([command, &plain].map(|disk| disk.read(&path, 10).unwrap()), [content; 2]);
    }
}

//! Making, comparing and damaging files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use postgres::manifest::Digest;

/// A description of each entry below a directory, for comparing.
#[derive(Debug, PartialEq, Eq)]
pub struct Tree(pub BTreeMap<PathBuf, String>);

impl Tree {
    /// Kinds, contents and modes.
    pub fn of(root: impl AsRef<Path>) -> Self {
        Self::read(root.as_ref(), false)
    }

    /// Also owners and times.
    pub fn exactly(root: impl AsRef<Path>) -> Self {
        Self::read(root.as_ref(), true)
    }

    fn read(root: &Path, is_exact: bool) -> Self {
        let (mut found, mut waiting) = (BTreeMap::new(), vec![root.to_owned()]);
        while let Some(path) = waiting.pop() {
            let metadata = path.symlink_metadata().unwrap();
            let mut text = if metadata.is_dir() {
                waiting.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
                "directory".to_owned()
            } else if metadata.is_symlink() {
                format!("link to {:?}", path.read_link().unwrap())
            } else {
                format!("{} bytes, {}", metadata.len(), Digest::of(&fs::read(&path).unwrap()))
            };
            text += &format!(", mode {:o}", metadata.mode() & 0o7777);
            if is_exact {
                let (user, group) = (metadata.uid(), metadata.gid());
                text +=
                    &format!(", {user}:{group}, {}.{}", metadata.mtime(), metadata.mtime_nsec());
            }
            found.insert(path.strip_prefix(root).unwrap().to_owned(), text);
        }
        Self(found)
    }

    pub fn without(mut self, paths: &[&str]) -> Self {
        self.0.retain(|path, _| !paths.iter().any(|left_out| path.starts_with(left_out)));
        self
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter(|(_, text)| text.contains(" bytes, ")).map(|(path, _)| path.as_path())
    }

    /// Shows only what differs.
    #[track_caller]
    pub fn assert_equals(&self, expected: &Self, what: &str) {
        let paths = self.0.keys().chain(expected.0.keys());
        let differing = paths.filter(|path| self.0.get(*path) != expected.0.get(*path));
        let differences: Vec<_> =
            differing.take(10).map(|path| (path, self.0.get(path), expected.0.get(path))).collect();
        assert!(differences.is_empty(), "{what}: path, found, expected: {differences:#?}");
    }
}

/// Bytes that compress about 2:1.
pub fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise.iter_mut().for_each(|byte| *byte &= 0x0f);
    noise
}

/// Every kind of entry, awkward names, and sizes around each boundary.
pub fn sample_tree(root: &Path) {
    let deep = root.join("a".repeat(120)).join("b".repeat(200));
    for directory in [&deep, &root.join("empty"), &root.join("global"), &root.join("closed")] {
        fs::create_dir_all(directory).unwrap();
    }
    for size in [0, 1, 511, 8192, 8193, 256 << 10, (1 << 20) + 1, 4 << 20, (9 << 20) + 77] {
        fs::write(root.join(format!("size-{size}")), noise(size as u64, size)).unwrap();
    }
    let names: [&[u8]; 7] = [
        b"new\nline",
        b"\xff\xfe",
        b"\x1b[2J",
        b"backup_manifest",
        b"pbackup.json",
        b"global/INCREMENTAL.1",
        b"closed/x",
    ];
    for name in names {
        fs::write(root.join(OsStr::from_bytes(name)), name).unwrap();
    }
    fs::write(deep.join("deep"), noise(1, 5 << 20)).unwrap();
    let sparse = File::create(root.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 6 << 20).and_then(|()| sparse.set_len(13 << 20)).unwrap();
    symlink("/etc/passwd", root.join("outward")).unwrap();
    symlink("../nowhere", root.join("dangling")).unwrap();
    fs::set_permissions(root.join("size-1"), Permissions::from_mode(0o4755)).unwrap();
    fs::set_permissions(root.join("size-511"), Permissions::from_mode(0o400)).unwrap();
    fs::set_permissions(root.join("closed"), Permissions::from_mode(0o1701)).unwrap();
}

/// Changes one bit.
pub fn flip(path: impl AsRef<Path>, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

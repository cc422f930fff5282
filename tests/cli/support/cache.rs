//! A model of the page cache, fed with the calls that a command makes.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use blockio::{Call, Operation};

/// What a power cut may take: content and names that have not been synced since they changed.
#[derive(Default)]
pub struct Cache {
    pub unsynced_files: HashSet<PathBuf>,
    /// A renamed file keeps its old name, if that one was synced.
    pub unsynced_names: HashMap<PathBuf, Option<PathBuf>>,
}

impl Cache {
    pub fn apply(&mut self, call: &Call<'_>) {
        let path = call.path.to_owned();
        match call.operation {
            Operation::Create | Operation::MakeDirectory | Operation::MakeLink => {
                self.unsynced_names.insert(path, None);
            }
            Operation::Write
            | Operation::Resize
            | Operation::Allocate
            | Operation::Clone
            | Operation::CopyRange => {
                self.unsynced_files.insert(path);
            }
            Operation::Rename => {
                let from = call.from.unwrap();
                if self.unsynced_files.remove(from) {
                    self.unsynced_files.insert(path.clone());
                }
                let old = self.unsynced_names.remove(from).is_none().then(|| from.to_owned());
                self.unsynced_names.insert(path, old);
            }
            Operation::Sync => {
                self.unsynced_files.remove(&path);
                self.unsynced_names.retain(|name, _| name.parent() != Some(&path));
            }
            Operation::SyncFilesystem => *self = Self::default(),
            _ => {}
        }
    }

    /// Copies `from` to `to` as it could be after a power cut. The names in `survivors` got to the disk early.
    pub fn cut(&self, from: &Path, to: &Path, survivors: impl Fn(&Path) -> bool) {
        let mut waiting = vec![from.to_owned()];
        while let Some(path) = waiting.pop() {
            let name = match self.unsynced_names.get(&path).filter(|_| !survivors(&path)) {
                Some(None) => continue,
                Some(Some(old)) => old,
                None => &path,
            };
            let copy = to.join(name.strip_prefix(from).unwrap());
            // Other threads may be in the middle of a call.
            let Ok(metadata) = path.symlink_metadata() else { continue };
            if metadata.is_dir() {
                fs::create_dir_all(&copy).unwrap();
                waiting.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            } else if let Ok(target) = path.read_link() {
                std::os::unix::fs::symlink(to.join(target.strip_prefix(from).unwrap()), &copy)
                    .unwrap();
            } else if self.unsynced_files.contains(&path) {
                fs::File::create(&copy).unwrap().set_len(metadata.len()).unwrap();
            } else {
                let _ = fs::copy(&path, &copy);
            }
            if !metadata.is_symlink() {
                let _ = fs::set_permissions(&copy, metadata.permissions());
            }
        }
    }
}

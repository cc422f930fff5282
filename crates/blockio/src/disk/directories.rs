//! The storage that this host has mounted.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, OFlag};

use super::storage::{LastLink, Storage, StorageFile};
use crate::metadata::Space;
use crate::{Disk, Error, Metadata, Mode, Operation, Result, Stop, if_exists};

pub struct LocalStorage<'a>(pub &'a Disk);

impl Storage for LocalStorage<'_> {
    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageFile>> {
        Ok(Box::new(
            OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?,
        ))
    }

    fn create(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn StorageFile>> {
        Ok(Box::new(
            OpenOptions::new().read(true).write(true).create_new(true).mode(mode.0).open(path)?,
        ))
    }

    fn metadata(&self, path: &Path, link: LastLink) -> io::Result<Metadata> {
        if link == LastLink::Followed { fs::metadata(path) } else { fs::symlink_metadata(path) }
            .map(Into::into)
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        fs::canonicalize(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name())).collect()
    }

    fn make_directory(&self, path: &Path, mode: Mode) -> io::Result<()> {
        fs::DirBuilder::new().mode(mode.0).create(path)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn set_mode(&self, path: &Path, mode: Mode) -> io::Result<()> {
        fs::set_permissions(path, fs::Permissions::from_mode(mode.0))
    }

    fn space(&self, path: &Path) -> io::Result<Option<Space>> {
        let found = nix::sys::statvfs::statvfs(path)?;
        Ok(Space::of_blocks(found.fragment_size(), found.blocks(), found.blocks_available()))
    }

    fn publishes_on_close(&self) -> bool {
        false
    }

    fn read(&self, path: &Path, bytes_max: u64) -> Result<std::result::Result<Vec<u8>, u64>> {
        let file = self.0.open(path)?;
        let size = file.metadata()?.len();
        if size > bytes_max {
            return Ok(Err(size));
        }
        let mut bytes = crate::roomy_vec(size as usize);
        bytes.resize(size as usize, 0);
        let read = file.read_up_to(&mut bytes, 0)?;
        bytes.truncate(read);
        Ok(Ok(bytes))
    }

    fn sizes(
        &self,
        directory: &Path,
        is_wanted: &dyn Fn(&OsString) -> bool,
    ) -> Result<Vec<(OsString, u64)>> {
        let mut sizes = Vec::new();
        for name in self.0.list(directory)?.into_iter().filter(is_wanted) {
            sizes.extend(
                if_exists(self.0.metadata(&directory.join(&name)))?.map(|it| (name, it.len())),
            );
        }
        Ok(sizes)
    }

    fn remove_files(&self, _: &Path, paths: &[&Path], stop: &Stop) -> Result<()> {
        paths.iter().try_for_each(|path| {
            stop.check().map_err(|stopped| {
                Error::new(Operation::Remove, path, io::Error::other(stopped))
            })?;
            self.0.remove_file(path)
        })
    }

    fn remove_tree(&self, path: &Path) -> Result<()> {
        let (disk, metadata) = (self.0, self.0.symlink_metadata(path)?);
        if !metadata.is_dir() {
            return disk.remove_file(path);
        }
        if metadata.mode() & 0o700 != 0o700 {
            disk.set_mode(path, Mode(0o700))?;
        }
        disk.list(path)?.into_iter().try_for_each(|name| self.remove_tree(&path.join(name)))?;
        disk.remove_directory(path)
    }
}

impl StorageFile for fs::File {
    fn metadata(&self) -> io::Result<Metadata> {
        fs::File::metadata(self).map(Into::into)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        FileExt::read_at(self, buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn set_len(&self, bytes: u64) -> io::Result<()> {
        fs::File::set_len(self, bytes)
    }

    fn allocate(&self, range: &Range<u64>) -> io::Result<()> {
        let (start, bytes) = (range.start as i64, (range.end - range.start) as i64);
        Ok(nix::fcntl::fallocate(self, FallocateFlags::empty(), start, bytes)?)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_all()
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        Ok(nix::unistd::close(*self)?)
    }

    fn raw(&self) -> Option<&fs::File> {
        Some(self)
    }
}

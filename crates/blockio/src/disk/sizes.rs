//! A listing with sizes, which costs an object store no more than one without.

use std::ffi::OsString;
use std::path::Path;

use crate::{Disk, Operation, Result, if_exists, is_object};

/// The files in `directory` that have no bytes, among those whose name `is_wanted`.
pub fn empty_files(
    disk: &Disk,
    directory: &Path,
    is_wanted: impl Fn(&OsString) -> bool,
) -> Result<Vec<OsString>> {
    if is_object(directory) {
        let list = || disk.objects.locate(directory)?.empty_names();
        let names = disk.on_path(Operation::List, directory, list)?;
        return Ok(names.into_iter().filter(is_wanted).collect());
    }
    let mut empty = Vec::new();
    for name in disk.list(directory)?.into_iter().filter(is_wanted) {
        if if_exists(disk.metadata(&directory.join(&name)))?.is_some_and(|it| it.len() == 0) {
            empty.push(name);
        }
    }
    Ok(empty)
}

//! The files that say what a data directory is.

use std::path::Path;
use std::time::Duration;

use blockio::if_exists;
use jiff::Timestamp;
use postgres::control::{self, ControlFile};
use postgres::internal::{Version, is_big_endian};
use postgres::wal::History;
use postgres::{BLOCK_BYTES, Major, Timeline, tablespace};

use crate::error::During;
use crate::{Result, Task};

const FILE_BYTES_MAX: usize = 1 << 20;
const CONTROL_READS_MAX: usize = 20;

pub struct SourceCluster {
    pub major: Major,
    /// As it was when the directory was first looked at.
    pub control: ControlFile,
}

impl SourceCluster {
    pub fn read(root: &Path, task: &Task) -> Result<Self> {
        let way_out = "--as-directory copies it as plain files.";
        let version = task.disk.read(&root.join("PG_VERSION"), FILE_BYTES_MAX)?;
        let major = Major::parse(&version)
            .during(|| message!("{root:?} is no data directory\nhint: {way_out}"))?;
        if !major.is_supported() {
            fail!(
                Refused,
                "{root:?} is a cluster of PostgreSQL {major}, and pbackup reads {}\nhint: {way_out}",
                Version::known()
            );
        }
        let (control, _) = read_control(root, task)
            .during(|| message!("{root:?} cannot be backed up as a cluster\nhint: {way_out}"))?;
        if !control.matches(major) {
            fail!(
                Refused,
                "in {root:?}, {} is not of the version that PG_VERSION names\nhint: {way_out}",
                control::PATH
            );
        }
        if control.block_bytes as usize != BLOCK_BYTES {
            fail!(
                Refused,
                "{root:?} has blocks of {} bytes, and pbackup reads {BLOCK_BYTES}\nhint: {way_out}",
                control.block_bytes
            );
        }
        Ok(Self { major, control })
    }

    /// The cluster's folder in each tablespace.
    pub fn version_directory(&self) -> String {
        tablespace::version_directory(self.major, self.control.catalog_version)
    }
}

/// The control file and its bytes. A server rewrites it in place, so a read can be torn.
pub fn read_control(root: &Path, task: &Task) -> Result<(ControlFile, Vec<u8>)> {
    let (path, mut reads) = (root.join(control::PATH), 0);
    loop {
        let bytes = task.disk.read(&path, FILE_BYTES_MAX)?;
        reads += 1;
        match ControlFile::parse(&bytes) {
            Ok(control) => return Ok((control, bytes)),
            Err(_) if is_big_endian(&bytes) => {
                fail!(
                    Refused,
                    "the cluster is from a big-endian machine, and pbackup reads only little-endian ones"
                )
            }
            Err(_) if reads < CONTROL_READS_MAX => task.stop.sleep(Duration::from_millis(10))?,
            Err(error) => fail!(Refused, "{path:?} is damaged: {error}"),
        }
    }
}

pub fn read_history(root: &Path, timeline: Timeline, task: &Task) -> Result<History> {
    if timeline == Timeline(1) {
        return Ok(History::initial());
    }
    let path = root.join("pg_wal").join(History::file_name(timeline));
    let text = task.disk.read(&path, FILE_BYTES_MAX)?;
    History::parse(timeline, &text).during(|| message!("{path:?} is damaged"))
}

/// Its text, and when that was written. Timeline 1 has an empty one.
pub fn history_file(
    root: &Path,
    timeline: Timeline,
    task: &Task,
) -> Result<Option<(String, Option<Timestamp>)>> {
    if timeline == Timeline(1) {
        return Ok(Some(Default::default()));
    }
    let path = root.join("pg_wal").join(History::file_name(timeline));
    let text = if_exists(task.disk.read(&path, FILE_BYTES_MAX))?;
    text.map(|text| Ok((String::from_utf8_lossy(&text).into(), modified(&path, task)?))).transpose()
}

/// By the clock of the host that wrote it.
pub fn modified(path: &Path, task: &Task) -> Result<Option<Timestamp>> {
    let found = task.disk.metadata(path)?;
    Ok(Timestamp::new(found.mtime(), found.mtime_nsec() as i32).ok())
}

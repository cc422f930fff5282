//! Removing WAL by its position alone.

use postgres::wal::{SegmentNumber, SegmentSize};

use crate::Result;
use crate::repository::Archive;
use crate::repository::archive::{remove_wal, tidy_wal};

impl Archive<'_> {
    /// Removes all that lies before `first`, on any timeline and oldest first, but no history file.
    /// Returns the number of files and of their bytes. A dry run only counts.
    #[deprecated(note = "it asks for no proof; pbackup itself no longer uses it")]
    pub fn remove_before(
        &self,
        first: SegmentNumber,
        size: SegmentSize,
        is_dry: bool,
    ) -> Result<(u64, u64)> {
        let mut files = self.list()?;
        files.retain(|name, _| name.segment(size).is_some_and(|segment| segment.number < first));
        let bytes = remove_wal(
            *self,
            &Vec::from_iter(files.values().flatten()),
            is_dry,
            &Default::default(),
        )?;
        if !is_dry {
            tidy_wal(*self, first, size)?;
        }
        Ok((files.len() as u64, bytes))
    }
}

//! Backing up an ordinary directory.

use super::incremental::{ParentBackup, Selection};
use super::{Outcome, SourceReader, walk};
use crate::Result;
use crate::pipeline::Pipeline;

pub fn read<'a>(
    reader: &'a SourceReader<'a>,
    parent: Option<&ParentBackup>,
    pipeline: &Pipeline<'_, 'a>,
) -> Result<Outcome> {
    let selection = Selection::without_server(reader, parent, "an ordinary directory has no WAL")?;
    selection.feed(reader, reader.keep(walk::directory(reader)?), pipeline)?;
    reader.outcome(None, selection.choice())
}

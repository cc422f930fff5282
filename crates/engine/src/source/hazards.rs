//! What to do about a backup whose replay would depend on more than it holds.

use std::path::Path;

use postgres::internal::BrokenCopy;
use postgres::tablespace::Tablespace;
use store::Format;

use super::catalog::Use;
use crate::{Result, Task, WarningCode};

/// Replay links a new tablespace to its first place, so a plain backup could not be started safely.
pub fn report_created(location: &Path, format: Format, task: &Task) -> Result<()> {
    let problem = format!(
        "the tablespace at {location:?} was created after the checkpoint that the backup starts at, so recovery would write into that very directory"
    );
    let way_out = "run CHECKPOINT on the primary and take the backup again";
    if format == Format::Plain {
        fail!(Refused, "{problem}; {way_out}");
    }
    task.alarm(
        WarningCode::TablespaceCreated,
        message!("{problem}; restore it only where that is free, or {way_out}"),
    );
    Ok(())
}

pub fn refuse_copy(broken: Option<BrokenCopy>) -> Result<()> {
    let what = match broken {
        None => return Ok(()),
        Some(BrokenCopy::Moved(database)) => {
            format!(
                "the database with OID {database} moved to another tablespace during the backup"
            )
        }
        Some(BrokenCopy::TemplateChanged { database, template }) => format!(
            "during the backup, the database with OID {database} was created with STRATEGY file_copy, and then its template (OID {template}) changed"
        ),
    };
    fail!(Refused, "{what}, so a restore could lose its data; take the backup again")
}

/// For a tablespace that lacks its `folder`. A reboot empties one in memory, which is no loss.
/// A disk that is not mounted looks the same.
pub fn excuse_empty(space: &Tablespace, folder: &str, found: &Use, task: &Task) -> Result<()> {
    let problem = format!("the tablespace {} has no {folder} in {:?}", space.oid, space.location);
    let mkdir =
        format!("run `mkdir -p -m 700 {:?}` as the server's user", space.location.join(folder));
    match found {
        Use::OnlyTemporary => {
            task.notice(message!(
                "{problem}. It holds no table, so nothing is lost. To use it again, {mkdir}"
            ));
            Ok(())
        }
        Use::Needed => Err(error!(Refused, "{problem}, although it holds tables; mount its disk")),
        Use::Unknown => Err(error!(
            Refused,
            "{problem}; mount its disk. If it is only for temporary files, {mkdir}"
        )),
    }
}

//! What to do about a backup whose replay would depend on more than it holds.

use std::path::Path;

use postgres::internal::BrokenCopy;
use postgres::tablespace::Tablespace;
use store::Format;

use super::catalog::TablespaceUse;
use crate::{Result, Task, WarningCode};

/// Replay links a new tablespace to its first place, so a plain backup could not be started safely.
pub fn report_created(location: &Path, format: Format, task: &Task) -> Result<()> {
    let problem = format!(
        "the tablespace at {location:?} was created after the checkpoint that the backup starts at, so recovery would write into that very directory"
    );

    if format == Format::Plain {
        fail!(
            Refused,
            "{problem}\nhint: To avoid that, run CHECKPOINT on the primary and take the backup again."
        );
    }
    task.alarm(
        WarningCode::TablespaceCreated,
        message!("{problem}\nhint: Restore it only where that directory is free. Or run CHECKPOINT on the primary and take the backup again."),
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
    fail!(Refused, "{what}\ndetail: A restore could lose its data.\nhint: Take the backup again.")
}

/// For a tablespace that lacks its `folder`. A reboot empties one in memory, which is no loss.
/// A disk that is not mounted looks the same.
pub fn excuse_empty(
    space: &Tablespace,
    folder: &str,
    found: &TablespaceUse,
    task: &Task,
) -> Result<()> {
    let problem = format!("the tablespace {} has no {folder} in {:?}", space.oid, space.location);
    let mkdir =
        format!("run `mkdir -p -m 700 {:?}` as the server's user", space.location.join(folder));
    match found {
        TablespaceUse::OnlyTemporary => {
            task.notice(message!(
                "{problem}\ndetail: It holds no table, so nothing is lost.\nhint: To use it again, {mkdir}."
            ));
            Ok(())
        }
        TablespaceUse::Needed => {
            Err(error!(Refused, "{problem}, although it holds tables\nhint: Mount its disk."))
        }
        TablespaceUse::Unknown => Err(error!(
            Refused,
            "{problem}\nhint: If it is on a disk of its own, mount its disk. If it is only for temporary files, {mkdir}."
        )),
    }
}

//! `pbackup init`: a new repository, or more members for one.

use anyhow::Result;
use serde_json::json;
use store::repository::Repository;

use crate::args::Init;
use crate::context::Context;
use crate::ui::{Report, units};

pub fn run(init: &Init, context: &Context) -> Result<Report> {
    let repository = match &init.add_to[..] {
        [] => Repository::create(&context.disk, &init.directories)?,
        given => {
            Repository::open(&context.disk, given, &init.without)?.add_members(&init.directories)?
        }
    };
    if !init.add_to.is_empty() {
        context.console.step("copying the WAL to the new members");
        repository.archive().spread(&context.stop)?;
    }
    let mut report = Report { text: "The repository is ready.\n".into(), ..Report::default() };
    report.members(&repository);
    if init.add_to.is_empty() {
        let flags: String =
            repository.present().map(|member| format!("--repo {} ", units::path(member))).collect();
        report.text += &format!(
            "To archive WAL there, set archive_mode = on and\n  archive_command = 'pbackup wal-push {flags}%p'\n"
        );
    }
    report.extend(json!({"id": repository.id()}));
    Ok(report)
}

//! `pbackup init`: a new repository, or more members for one.

use anyhow::Result;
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
    let mut report = Report::saying("The repository is ready.");
    report.members(&repository);
    if init.add_to.is_empty() {
        let flags: String =
            repository.present().map(|member| format!("--repo {} ", units::path(member))).collect();
        // The server's PATH seldom has the place where cargo installs.
        let program = std::env::current_exe().map_or("pbackup".into(), |path| units::path(&path));
        report.say("To archive WAL there, set archive_mode = on and");
        report.cells([format!("  archive_command = '{program} wal-push {flags}%p'")]);
    }
    Ok(report)
}

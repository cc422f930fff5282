//! `pbackup init`: a new repository, or more members for one.

use anyhow::Result;
use engine::internal::Ownership;
use store::internal::GivenUp;
use store::repository::Repository;

use crate::args::Init;
use crate::context::Context;
use crate::ui::{Report, units};

pub fn run(init: &Init, context: &Context) -> Result<Report> {
    for directory in &init.directories {
        let model = init.add_to.first().unwrap_or(directory);
        let ownership =
            Ownership::like(model, None, std::slice::from_ref(directory), &context.disk)?;
        if ownership.is_roots() {
            context.console.notice(format!(
                "root owns {directory:?}; for a server to archive there, give it to the server's user with chown -R"
            ));
        }
        ownership.apply(&context.disk)?;
    }
    let repository = match &init.add_to[..] {
        [] => Repository::create(&context.disk, &init.directories)?,
        given => {
            Repository::open(&context.disk, given, &init.without)?.add_members(&init.directories)?
        }
    };
    if !init.add_to.is_empty() {
        context.console.step("copying the WAL to the new members");
        repository.archive().spread(&context.stop)?;
        GivenUp::spread(&repository)?;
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

//! `pbackup init`: a new repository, or more members for one.

use anyhow::Result;
use engine::internal::Ownership;
use store::internal::GivenUp;
use store::repository::{Purpose, Repository};

use crate::args::{Init, Repo};
use crate::context::Context;
use crate::repo::{self, Locked};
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
        _ => add(init, context)?,
    };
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

fn add(init: &Init, context: &Context) -> Result<Repository> {
    let flags = Repo { repo: init.add_to.clone(), without: init.without.clone() };
    let grown = repo::open_to_write(&flags, context)?.add_members(&init.directories)?;
    // `expire` must not remove what is being copied.
    let flags = Repo { repo: grown.present().map(Into::into).collect(), without: Vec::new() };
    let locked = Locked::open(&flags, Purpose::Read, context)?;
    context.console.step("copying the WAL to the new members");
    locked.repository.archive().spread(&context.stop)?;
    GivenUp::spread(&locked.repository)?;
    Ok(locked.repository)
}

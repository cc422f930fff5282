//! `pbackup init`

use engine::{Context, InitOptions, Presence, Result};

use crate::args::InitArgs;
use crate::ui::{Report, units};

pub fn run(args: &InitArgs, context: &Context) -> Result<Report> {
    let mut options = InitOptions::new(&args.directories);
    (options.add_to.members, options.add_to.without) = (args.add_to.clone(), args.without.clone());
    options.upgrade = args.upgrade;
    let repository = engine::init(&options, context)?;

    let mut report = Report::saying("The repository is ready.");
    report.members(&repository);
    if args.upgrade {
        report.say(
            "It has format version 2. Release 1 can no longer archive into it or fetch from it.",
        );
        report
            .say("To filter the WAL, add -Z zstd:level=1,columns to wal-push in archive_command.");
    } else if args.add_to.is_empty() {
        let present = repository.members.iter().filter(|it| it.presence == Presence::Present);
        let mut flags: String =
            present.map(|it| format!("--repo {} ", units::path(&it.path))).collect();
        for settings in &context.storage {
            if repository.members.iter().any(|member| settings.apply_at(&member.path)) {
                flags += &format!("--storage {} ", units::path(settings.to_string().as_ref()));
            }
        }
        let program = units::path(&context.program);
        report.say("To archive WAL there, set archive_mode = on and");
        report.cells([format!("  archive_command = '{program} wal-push {flags}%p'")]);
    }
    Ok(report)
}

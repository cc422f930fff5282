//! `pbackup check`

use engine::{CheckOptions, Context, Result};
use serde_json::json;

use crate::args::CheckArgs;
use crate::ui::{Report, more_losses, units};

pub fn run(args: &CheckArgs, context: &Context) -> Result<Report> {
    let mut options = CheckOptions::new(args.repo.options());
    (options.max_age, options.mend) = (args.max_age, args.mend);
    (options.connection, options.archive_wait) = (args.connect.options(), args.archive_wait);
    let checked = engine::check(&options, context)?;

    let mut report = Report::default();
    if checked.problems.is_empty() {
        report.say("The repository is in order.");
    }
    if let Some(name) = checked.archived {
        report.row("archiving", format!("works: the server has just archived {name}"));
    }
    if let Some(files) = checked.mended_files {
        report.row("mended", units::count(files, "WAL file"));
        report.extend(json!({"wal_files": files}));
    }
    let newest = checked.newest.map(|(id, age)| (id, age.as_secs_f64()));
    if let Some((id, age)) = &newest {
        report.row("newest", format!("{id}, which is {} old", units::duration(*age)));
    }
    let margins = checked.margins;
    let has_spares = margins.iter().any(|margin| margin.spare_destinations > 0);
    for alike in
        margins.chunk_by(|a, b| a.survivable_losses == b.survivable_losses).filter(|_| has_spares)
    {
        let which = match alike {
            _ if alike.len() == margins.len() => "each backup".into(),
            [first, .., last] => format!("{} to {}", first.id, last.id),
            _ => alike[0].id.to_string(),
        };
        report.row("survives", format!("{}: {which}", more_losses(alike[0].survivable_losses)));
    }
    let margins = margins
        .iter()
        .map(|it| json!({"id": it.id, "destinations_that_may_be_lost": it.survivable_losses}));
    report.extend(json!({"backups": Vec::from_iter(margins)}));
    let (id, age) = newest.unzip();
    report.extend(json!({"newest": id, "age_seconds": age}));
    report.list_problems(checked.problems, "");
    Ok(report)
}

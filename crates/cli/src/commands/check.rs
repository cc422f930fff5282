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
    let margins = checked.survivable_losses;
    // A repository without copies or parity has nothing to say here.
    for alike in margins.chunk_by(|a, b| a.1 == b.1).filter(|_| margins.iter().any(|it| it.1 > 0)) {
        let which = match alike {
            _ if alike.len() == margins.len() => "each backup".into(),
            [(first, _), .., (last, _)] => format!("{first} to {last}"),
            _ => alike[0].0.to_string(),
        };
        report.row("survives", format!("{}: {which}", more_losses(alike[0].1)));
    }
    let margins =
        margins.iter().map(|(id, it)| json!({"id": id, "destinations_that_may_be_lost": it}));
    report.extend(json!({"backups": Vec::from_iter(margins)}));
    let (id, age) = newest.unzip();
    report.extend(json!({"newest": id, "age_seconds": age}));
    report.list_problems(checked.problems, "");
    Ok(report)
}

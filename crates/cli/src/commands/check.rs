//! `pbackup check`

mod prometheus;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::CommandFactory;
use engine::{
    CheckOptions, Checked, Context, ErrorKind, Event, Result, Timestamp, error, fail, message,
};
use serde_json::json;

use crate::args::config::Configuration;
use crate::args::{Arguments, CheckArgs, Command};
use crate::ui::{Report, more_losses, units};

/// The check of one repository.
struct ClusterCheck {
    /// Its cluster's name, or else its path.
    name: String,
    checked: Result<Checked>,
    /// Those that need a person.
    warnings: usize,
}

pub fn run(args: &CheckArgs, arguments: &Arguments, context: &Context) -> Result<Report> {
    let outcomes = if args.all {
        of_all(arguments, context)?
    } else {
        vec![of_one(args, arguments, "", context)?]
    };
    let metrics = args.prometheus.then(|| prometheus::text(&outcomes));
    let mut report = match args.all {
        true => describe_all(outcomes),
        false => {
            let checked = outcomes.into_iter().next().expect("there is one").checked;
            checked.map(describe).or_else(|error| match metrics {
                Some(_) => Ok(Report::failed(error.message().clone())),
                None => Err(error),
            })?
        }
    };
    if let Some(metrics) = metrics {
        let Report { problems, failure, .. } =
            std::mem::replace(&mut report, Report::verbatim(&metrics));
        (report.problems, report.failure) = (problems, failure);
    }
    Ok(report)
}

/// `prefix` goes before each of its messages. It fails only if no other check should follow.
fn of_one(
    args: &CheckArgs,
    arguments: &Arguments,
    prefix: &str,
    context: &Context,
) -> Result<ClusterCheck> {
    let mut options = CheckOptions::new(args.repo.options());
    (options.max_age, options.max_wal_age, options.mend) =
        (args.max_age, args.max_wal_age, args.mend);
    (options.connection, options.archive_wait) = (args.connect.options(), args.archive_wait);
    (options.directory, options.wants_figures) = (args.directory.clone(), args.prometheus);
    let (warnings, prefix, reporting) =
        (Arc::new(AtomicUsize::new(0)), prefix.to_owned(), arguments.reporting.clone());
    let counted = Arc::clone(&warnings);
    let context = context.clone().changing_events(move |mut event| {
        if let Event::Warning(warning) = &mut event {
            warning.needs_a_person &= !reporting.accepts(warning.code);
            counted.fetch_add(warning.needs_a_person.into(), Ordering::Relaxed);
            warning.message.text.insert_str(0, &prefix);
        } else if let Event::Notice(message) | Event::Stalled(message) = &mut event {
            message.text.insert_str(0, &prefix);
        }
        event
    });
    let checked = match engine::check(&options, &context) {
        Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
        Err(error) if error.kind() == ErrorKind::Usage && !args.all => return Err(error),
        checked => checked,
    };
    let path =
        || args.repo.repo.first().map(|it| it.to_string_lossy().into_owned()).unwrap_or_default();
    let name = arguments.cluster.clone().unwrap_or_else(path);
    Ok(ClusterCheck { name, checked, warnings: warnings.load(Ordering::Relaxed) })
}

/// Each as if the line had named it.
fn of_all(arguments: &Arguments, context: &Context) -> Result<Vec<ClusterCheck>> {
    let names_one = |word: &OsString| {
        [&b"--repo"[..], b"--cluster"].iter().any(|it| word.as_encoded_bytes().starts_with(it))
    };
    if arguments.words.iter().any(names_one) {
        fail!(Usage, "give either --all, or --cluster or --repo");
    }
    let file = Configuration::read(arguments.config.as_deref(), false, &Arguments::command())?;
    if file.clusters.is_empty() {
        fail!(Usage, "{:?} has no cluster\nhint: `pbackup setup` adds one.", file.path);
    }
    let one = |name: &String| {
        let words = arguments.words.iter().filter(|word| *word != "--all").cloned();
        let own = Arguments::parse_words(
            &Vec::from_iter(words.chain([format!("--cluster={name}").into()])),
            Some(&file),
        );
        let own = own.map_err(|rejection| {
            error!(Usage, "{}", rejection.0.to_string().trim_start_matches("error: "))
        })?;
        let (Command::Check(args), mut context) = (&own.command, context.clone()) else {
            unreachable!("it is the same line")
        };
        own.apply(&mut context)?;
        of_one(args, &own, &format!("{name}: "), &context)
    };
    let outcome = |(name, _): &(String, _)| match one(name) {
        Err(error) if error.kind() == ErrorKind::Usage => {
            Ok(ClusterCheck { name: name.clone(), checked: Err(error), warnings: 0 })
        }
        outcome => outcome,
    };
    file.clusters.iter().map(outcome).collect()
}

fn describe_all(outcomes: Vec<ClusterCheck>) -> Report {
    let (mut report, mut problems, mut objects) = (Report::default(), Vec::new(), Vec::new());
    for ClusterCheck { name, checked, warnings } in outcomes {
        let age = checked.as_ref().ok().and_then(|it| Some(it.newest.as_ref()?.1.as_secs_f64()));
        let own = checked.map_or_else(
            |error| {
                let mut failed = Report::default();
                failed.list_problems(vec![error.message().clone()], "");
                failed
            },
            describe,
        );
        let (status, state) = match (own.problems.len() as u64, warnings as u64) {
            (0, 0) => ("ok", "in order".into()),
            (0, warnings) => ("warning", units::count(warnings, "warning")),
            (problems, _) => ("failed", units::count(problems, "problem")),
        };
        let age = age.map(|age| format!(", and its newest backup is {} old", units::duration(age)));
        report.say(format!("{name}: {state}{}", age.unwrap_or_default()));
        problems.extend(own.problems.iter().map(|problem| message!("{name}: {problem}")));
        let mut object = own.json;
        object.extend([("name".into(), name.into()), ("status".into(), status.into())]);
        objects.push(object);
    }
    report.extend(json!({"clusters": objects}));
    report.list_problems(problems, "");
    report
}

fn describe(checked: Checked) -> Report {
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
    let wal_age = checked.last_wal.map(age_seconds);
    wal_age
        .iter()
        .for_each(|age| report.row("WAL", format!("the newest is {} old", units::duration(*age))));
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
    report.extend(json!({"newest": id, "age_seconds": age, "wal_age_seconds": wal_age}));
    report.list_problems(checked.problems, "");
    report
}

fn age_seconds(time: Timestamp) -> f64 {
    Timestamp::now().duration_since(time).as_secs_f64().max(0.0)
}

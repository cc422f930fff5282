//! `pbackup drill`

use engine::internal::drill::{DrillOptions, Drilled, Examination, StartedCopy, drill};
use engine::internal::is_path;
use engine::{Context, RestoreOptions, Result, Target};
use serde_json::json;

use crate::args::DrillArgs;
use crate::ui::{Report, units};

pub fn run(args: &DrillArgs, context: &Context) -> Result<Report> {
    let mut restore = RestoreOptions::new(&args.backup, "");
    restore.repository = args.repo.unless(is_path(&args.backup));
    restore.search = args.search.directories.clone();
    args.point.apply(&mut restore);
    if !args.target_end {
        restore.target.get_or_insert(Target::Immediate);
    }
    let options = DrillOptions {
        restore,
        sql: args.sql.clone(),
        bindir: args.bindir.clone(),
        mounts: args.mount,
    };
    let Drilled { id, path, bytes, restore_time, wal_files, started } = drill(&options, context)?;

    let (mut report, seconds) = (Report::default(), restore_time.as_secs_f64());
    report.row(
        if args.mount { "mount" } else { "restore" },
        format!("{} in {}", units::bytes(bytes), units::duration(seconds)),
    );
    report.extend(json!({"id": id, "bytes": bytes, "restore_seconds": seconds, "mounted": args.mount, "problems": []}));
    if let Some(StartedCopy { program, recovery_time, examination, sql }) = started {
        let seconds = recovery_time.as_secs_f64();
        report.row(
            "recovery",
            format!("{}, with {}", units::duration(seconds), units::path(&program)),
        );
        if wal_files > 0 {
            report.row("", format!("through {}", units::count(wal_files as u64, "WAL file")));
        }
        report.extend(json!({"recovery_seconds": seconds, "wal_files": wal_files}));
        describe(examination, &mut report);
        for outcome in &sql {
            let verdict = if outcome.problem.is_some() { "failed" } else { "passed" };
            report.row("SQL", format!("{} {verdict}", units::path(&outcome.file)));
            outcome.rows.iter().for_each(|row| report.row("", row));
        }
        let sql = sql.iter().map(|it| json!({"path": units::absolute(&it.file), "passed": it.problem.is_none(), "lines": it.rows}));
        report.extend(json!({"sql": Vec::from_iter(sql)}));
    }
    let what = id.map_or(units::path(&path), |id| id.to_string());
    let verdict = if report.failure.is_some() { "failed" } else { "passed" };
    report.headline(format!("The drill of {what} {verdict}."));
    Ok(report)
}

fn describe(examination: Examination, report: &mut Report) {
    let Examination { databases, tables, rows, indexes, has_amcheck, problems } = examination;
    let [of_rows, of_tables, of_databases] =
        [(rows, "row"), (tables, "table"), (databases, "database")]
            .map(|(count, noun)| units::count(count, noun));
    report.row("data", format!("{of_rows} in {of_tables} of {of_databases}, catalogs included"));
    match has_amcheck {
        true => report.row("amcheck", format!("every table, and {indexes} B-trees")),
        false => report.row("amcheck", "not installed, so no index was checked"),
    }
    report.list_problems(problems, " in the restored data");
    report.extend(json!({
        "databases": databases, "tables": tables, "rows": rows, "indexes": indexes, "amcheck": has_amcheck,
    }));
}

//! Reading all of a server's data, with amcheck where it is installed.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result};
use blockio::in_parallel;
use postgres::connection::quote_literal;
use serde_json::json;

use super::server::Server;
use crate::context::Context;
use crate::session::Session;
use crate::ui::{Report, units};

const CONNECTIONS_MAX: usize = 32;
const SCHEMA: &str = "pbackup_drill";

#[derive(Default)]
pub struct Findings {
    databases: u64,
    tables: u64,
    rows: u64,
    indexes: u64,
    has_amcheck: bool,
    problems: Vec<String>,
}

struct Relation {
    oid: u32,
    name: String,
    is_index: bool,
    is_heap: bool,
}

pub fn run(server: &Server<'_>, jobs: usize, context: &Context) -> Result<Findings> {
    let users = server.superusers()?;
    let ways =
        users.iter().flat_map(|user| ["postgres", "template1"].map(|database| (user, database)));
    let mut attempts =
        ways.map(|(user, database)| server.connect(user, database).map(|session| (user, session)));
    let first = attempts.next().context("the restored cluster has no superuser that may log in")?;
    let (user, session) = first
        .or_else(|error| attempts.find_map(Result::ok).ok_or(error))
        .context("could not connect to the restored server")?;

    // Their locks would block the checks for ever.
    for row in session.rows("SELECT database, gid FROM pg_prepared_xacts")? {
        server
            .connect(user, row.text(0)?)?
            .rows(&format!("ROLLBACK PREPARED {}", quote_literal(row.text(1)?)))?;
    }
    let mut findings = Findings::default();
    for row in session.rows(
        "SELECT datname FROM pg_database WHERE datallowconn AND datconnlimit <> -2 ORDER BY 1",
    )? {
        let database = row.text(0)?;
        context.console.step(format!("checking the database {database:?}"));
        findings.databases += 1;
        if let Err(error) =
            examine(&|| server.connect(user, database), database, jobs, &mut findings)
        {
            findings.problems.push(format!("the database {database:?}: {error:#}"));
        }
        context.stop.check()?;
    }
    Ok(findings)
}

fn examine<'a>(
    connect: &(dyn Fn() -> Result<Session<'a>> + Sync),
    database: &str,
    jobs: usize,
    findings: &mut Findings,
) -> Result<()> {
    let session = connect()?;
    let install = format!(
        "DROP EXTENSION IF EXISTS amcheck CASCADE; CREATE SCHEMA {SCHEMA}; CREATE EXTENSION amcheck SCHEMA {SCHEMA}"
    );
    let has_amcheck =
        !session.rows("SELECT FROM pg_available_extensions WHERE name = 'amcheck'")?.is_empty();
    if has_amcheck {
        session.rows(&install)?;
    }
    let rows = session.rows(&format!(
        "SELECT c.oid, c.oid::regclass, (c.relkind = 'i')::text, (a.amname = 'heap')::text
         FROM pg_class c JOIN pg_am a ON a.oid = c.relam LEFT JOIN pg_index i ON i.indexrelid = c.oid
         WHERE c.relpersistence <> 't' AND (c.relkind IN ('r', 't') OR c.relkind = 'm' AND c.relispopulated
               OR {has_amcheck} AND c.relkind = 'i' AND a.amname = 'btree' AND i.indisvalid AND i.indisready)
         ORDER BY c.relpages DESC"
    ))?;
    let parse = |row: &postgres::connection::Row| {
        anyhow::Ok(Relation {
            oid: row.parse(0)?,
            name: row.text(1)?.into(),
            is_index: row.parse(2)?,
            is_heap: row.parse(3)?,
        })
    };
    let (relations, next) =
        (rows.iter().map(parse).collect::<Result<Vec<_>>>()?, AtomicUsize::new(0));
    let results = in_parallel(&vec![(); jobs.min(CONNECTIONS_MAX)], jobs, |()| {
        let session = connect()?;
        let turns = std::iter::from_fn(|| relations.get(next.fetch_add(1, Ordering::Relaxed)));
        anyhow::Ok(
            turns
                .map(|relation| (relation, check(&session, relation, has_amcheck)))
                .collect::<Vec<_>>(),
        )
    })?;
    findings.has_amcheck |= has_amcheck;
    for (relation, result) in results.into_iter().flatten() {
        *if relation.is_index { &mut findings.indexes } else { &mut findings.tables } += 1;
        match result {
            Ok(rows) => findings.rows += rows,
            Err(error) => {
                findings.problems.push(format!("{} in {database:?}: {error:#}", relation.name))
            }
        }
    }
    Ok(())
}

/// Returns the number of its rows.
fn check(
    session: &Session<'_>,
    Relation { oid, name, is_index, is_heap }: &Relation,
    has_amcheck: bool,
) -> Result<u64> {
    if *is_index {
        return session.rows(&format!("SELECT {SCHEMA}.bt_index_check({oid})")).map(|_| 0);
    }
    if has_amcheck && *is_heap {
        let verify =
            format!("SELECT blkno, msg FROM {SCHEMA}.verify_heapam({oid}, on_error_stop => true)");
        if let Some(row) = session.rows(&verify)?.pop() {
            anyhow::bail!("block {}: {}", row.text(0)?, row.text(1)?);
        }
    }
    // An index would answer without the table being read.
    let count = format!(
        "SET enable_indexonlyscan = off; SET enable_bitmapscan = off; SELECT count(*) FROM ONLY {name}"
    );
    Ok(session.row(&count)?.parse(0)?)
}

impl Findings {
    pub fn describe(self, report: &mut Report, context: &Context) {
        let Self { databases, tables, rows, indexes, has_amcheck, problems } = self;
        let counts = [(rows, "row"), (tables, "table"), (databases, "database")]
            .map(|(count, noun)| units::count(count, noun));
        report.row(
            "data",
            format!("{} in {} of {}, catalogs included", counts[0], counts[1], counts[2]),
        );
        report.row(
            "amcheck",
            if has_amcheck {
                format!("every table, and {indexes} B-trees")
            } else {
                "not installed, so no index was checked".into()
            },
        );
        context.console.list_problems(problems, " in the restored data", report);
        report.extend(json!({
            "databases": databases, "tables": tables, "rows": rows, "indexes": indexes, "amcheck": has_amcheck,
        }));
    }
}

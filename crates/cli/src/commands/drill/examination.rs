//! Reading all of a server's data, with amcheck where it is installed.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result};
use blockio::in_parallel;
use postgres::connection::Row;
use serde_json::json;

use super::server::{Server, USUAL_DATABASES};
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
    /// To show.
    name: String,
    is_index: bool,
    is_heap: bool,
}

struct Database {
    /// To connect with.
    name: String,
    shown: String,
}

pub fn run(server: &mut Server<'_>, jobs: usize, context: &Context) -> Result<Findings> {
    let (user, session) = enter(server)?;
    let databases = open_databases(&session)?;
    // Their locks would block the checks for ever.
    for row in session.rows("SELECT database, gid FROM pg_prepared_xacts")? {
        let bytes = row.bytes(1).unwrap_or_default().iter();
        let gid: String = bytes.map(|byte| format!("\\x{byte:02x}")).collect();
        server.connect(&user, row.text(0)?)?.rows(&format!("ROLLBACK PREPARED E'{gid}'"))?;
    }
    let mut findings = Findings::default();
    for Database { name, shown } in &databases {
        context.console.step(format!("checking the database \"{shown}\""));
        findings.databases += 1;
        if let Err(error) = examine(&|| server.connect(&user, name), shown, jobs, &mut findings) {
            findings.problems.push(format!("the database \"{shown}\": {error:#}"));
        }
        context.stop.check()?;
    }
    Ok(findings)
}

/// A superuser, and a session of theirs.
fn enter<'a>(server: &mut Server<'a>) -> Result<(String, Session<'a>)> {
    for user in server.superusers()? {
        let mut sessions = USUAL_DATABASES.iter().map(|database| server.connect(&user, database));
        if let Some(session) = sessions.find_map(Result::ok) {
            return Ok((user, session));
        }
    }
    let (user, database) = server.make_way_in()?;
    let session =
        server.connect(&user, database).context("could not connect to the restored server")?;
    Ok((user, session))
}

/// Lets us into each database that has data. One that is invalid was being dropped.
fn open_databases(session: &Session<'_>) -> Result<Vec<Database>> {
    let rows = session.rows(
        "SELECT oid, datname, datallowconn::text FROM pg_database
         WHERE datconnlimit <> -2 AND (datallowconn OR datname <> 'template0') ORDER BY datname",
    )?;
    let open = |row: &Row| {
        let oid: u32 = row.parse(0)?;
        let name = row.text(1).map_or_else(|_| format!("{SCHEMA}_{oid}"), String::from);
        if row.text(1).is_err() {
            session
                .rows(&format!("UPDATE pg_database SET datname = '{name}' WHERE oid = {oid}"))?;
        }
        if !row.parse(2)? {
            session
                .rows(&format!("UPDATE pg_database SET datallowconn = true WHERE oid = {oid}"))?;
        }
        anyhow::Ok(Database { name, shown: shown(row, 1) })
    };
    rows.iter().map(open).collect()
}

/// A name comes in its database's encoding, so what is not UTF-8 is escaped.
fn shown(row: &Row, column: usize) -> String {
    let chunks = row.bytes(column).unwrap_or_default().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

fn examine<'a>(
    connect: &(dyn Fn() -> Result<Session<'a>> + Sync),
    database: &str,
    jobs: usize,
    findings: &mut Findings,
) -> Result<()> {
    let session = connect()?;
    let install = format!(
        "DROP EXTENSION IF EXISTS amcheck CASCADE; CREATE SCHEMA IF NOT EXISTS {SCHEMA}; CREATE EXTENSION amcheck SCHEMA {SCHEMA}"
    );
    let has_amcheck =
        !session.rows("SELECT FROM pg_available_extensions WHERE name = 'amcheck'")?.is_empty();
    if has_amcheck {
        // Before PostgreSQL 17, no setting holds back one that is enabled always.
        session.rows("UPDATE pg_event_trigger SET evtenabled = 'D'")?;
        session.rows(&install)?;
    }
    let rows = session.rows(&format!(
        "SELECT c.oid, c.oid::regclass, (c.relkind = 'i')::text, (a.amname = 'heap')::text, c.relnamespace
         FROM pg_class c JOIN pg_am a ON a.oid = c.relam LEFT JOIN pg_index i ON i.indexrelid = c.oid
         WHERE c.relpersistence <> 't' AND (c.relkind IN ('r', 't') OR c.relkind = 'm' AND c.relispopulated
               OR {has_amcheck} AND c.relkind = 'i' AND a.amname = 'btree' AND i.indisvalid AND i.indisready)
         ORDER BY c.relpages DESC"
    ))?;
    // A statement of ours is UTF-8, and so cannot name these as they are.
    for row in rows.iter().filter(|row| row.text(1).is_err()) {
        let (oid, schema): (u32, u32) = (row.parse(0)?, row.parse(4)?);
        session.rows(&format!(
            "UPDATE pg_class SET relname = '{SCHEMA}_{oid}' WHERE oid = {oid};
             UPDATE pg_namespace SET nspname = '{SCHEMA}_{schema}' WHERE oid = {schema} AND nspname !~ '^[ -~]*$'"
        ))?;
    }
    let parse = |row: &Row| {
        anyhow::Ok(Relation {
            oid: row.parse(0)?,
            name: shown(row, 1),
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
                findings.problems.push(format!("{} in \"{database}\": {error:#}", relation.name))
            }
        }
    }
    Ok(())
}

/// Returns the number of its rows.
fn check(
    session: &Session<'_>,
    Relation { oid, is_index, is_heap, .. }: &Relation,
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
    let name = session.row(&format!("SELECT '{oid}'::regclass"))?;
    Ok(session.row(&format!("SELECT count(*) FROM ONLY {}", name.text(0)?))?.parse(0)?)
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

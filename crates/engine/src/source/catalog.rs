//! What only the server's catalogs know: the names behind the numbers, and what a tablespace holds.
//!
//! A backup can do without. So these are short sessions of their own, whose errors cost no slot,
//! and which keep no database from being dropped, moved or copied.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use blockio::internal::threads;
use postgres::connection::{self, Row};
use postgres::{Oid, SystemIdentifier};
use store::internal::NAMES;
use store::{Area, Entry, Kind, Permissions};

use crate::pipeline::{Feeder, Job, Pipeline, made_up};
use crate::session::{NOT_ALLOWED, Session, outlast_conflicts, sqlstate};
use crate::{Error, Result};

/// The database is not there, or not for this role.
const CLOSED: [&str; 3] = ["3D000", NOT_ALLOWED, "55000"];
/// The class of refusals by pg_hba.conf and of wrong passwords.
const NOT_AUTHORIZED: &str = "28";
/// A catalog may be locked for long, as by `VACUUM FULL`.
const IMPATIENT: &str = "SET LOCAL lock_timeout = '2s'; SET LOCAL jit = off;";
/// A login to these would wait, where no time-out ends it.
const LOCKED: &str =
    "SELECT database FROM pg_locks WHERE relation < 16384 AND mode = 'AccessExclusiveLock'";
const DATABASES: &str =
    "SELECT oid, dattablespace, pg_encoding_to_char(encoding), datname FROM pg_database";
const TABLESPACES: &str = "SELECT oid, spcname FROM pg_tablespace";
/// `pg_relation_filenode` would load each relation into the session's cache.
const RELATIONS: &str = "SELECT c.oid, relkind, reltablespace,
      CASE relfilenode WHEN 0 THEN coalesce(pg_relation_filenode(c.oid), 0) ELSE relfilenode END,
      reltoastrelid, nspname, relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'm', 'p', 't', 'i', 'S') AND relpersistence <> 't'";

/// The catalogs of the server that a backup's session is on.
pub struct ServerCatalog<'s, 'a> {
    backup: &'s Session<'a>,
    system_identifier: SystemIdentifier,
    /// A database to ask in, or why there is none. Each refusal is a line in the server's log.
    entrance: OnceLock<Result<String, NoEntrance>>,
}

struct NoEntrance {
    why: String,
    /// The role is turned away, as opposed to a server that is busy or out of reach.
    is_lasting: bool,
}

/// Whether a tablespace holds anything that a restore needs.
pub enum TablespaceUse {
    OnlyTemporary,
    Needed,
    Unknown,
}

struct CatalogDatabase {
    oid: Oid,
    tablespace: Oid,
    /// Absent if this role cannot enter it now.
    name: Option<String>,
}

impl<'s, 'a> ServerCatalog<'s, 'a> {
    pub fn new(backup: &'s Session<'a>, system_identifier: SystemIdentifier) -> Self {
        Self { backup, system_identifier, entrance: OnceLock::new() }
    }

    fn entrance(&self) -> Result<&str, &NoEntrance> {
        let refusal = |why| NoEntrance { is_lasting: is_turned_away(&why), why: format!("{why}") };
        self.entrance.get_or_init(|| self.find_entrance().map_err(refusal)).as_deref()
    }

    /// Whether the role may not open an SQL session there at all.
    pub fn is_barred(&self) -> bool {
        self.entrance().is_err_and(|it| it.is_lasting)
    }

    fn find_entrance(&self) -> Result<String> {
        // Several servers may answer at one address.
        let is_same = format!(
            "SELECT system_identifier FROM pg_control_system(), pg_stat_get_activity({})",
            self.backup.process_id().unwrap_or(0)
        );
        let try_in = |name: &str| match self.visit(name, |it| it.rows(&is_same))?.pop() {
            Some(row) if row.parse::<SystemIdentifier>(0)? == self.system_identifier => {
                Ok(name.to_owned())
            }
            _ => Err(error!(Server, "a second connection reached another server")),
        };
        let first = Some(self.backup.database()).filter(|name| *name != "replication");
        match try_in(first.unwrap_or("postgres")) {
            Err(error) if sqlstate(&error).is_some_and(|code| CLOSED.contains(&code)) => {
                try_in("template1")
            }
            result => result,
        }
    }

    fn visit<T>(
        &self,
        database: &str,
        mut work: impl FnMut(&Session<'a>) -> Result<T>,
    ) -> Result<T> {
        outlast_conflicts(|_| work(&self.backup.in_database(database)?))
    }

    /// Runs `work` in some database, and again if a standby cancels it.
    pub fn ask<T>(&self, work: impl FnMut(&Session<'a>) -> Result<T>) -> Result<T> {
        self.visit(self.entrance().map_err(|it| error!(Server, "{}", it.why))?, work)
    }

    fn databases(session: &Session<'_>) -> Result<Vec<CatalogDatabase>> {
        // A role that may not see the locks takes the chance.
        let locks = session.rows(LOCKED).or_else(|error| match sqlstate(&error) {
            Some(NOT_ALLOWED) => Ok(Vec::new()),
            _ => Err(error),
        })?;
        let locked: BTreeSet<u32> = locks.iter().filter_map(|row| row.parse(0).ok()).collect();
        let rows = session.rows(&format!(
            "{IMPATIENT} SELECT oid, dattablespace, CASE WHEN datallowconn AND datconnlimit <> -2
               AND has_database_privilege(oid, 'CONNECT') THEN datname END FROM pg_database"
        ))?;
        let database = |row: &Row| {
            let oid = Oid(row.parse(0)?);
            let name = row.text(2).ok().filter(|_| !locked.contains(&oid.0)).map(str::to_owned);
            Ok(CatalogDatabase { oid, tablespace: Oid(row.parse(1)?), name })
        };
        rows.iter().map(database).collect()
    }

    /// Each database with its tablespace.
    pub fn places(&self) -> Result<Vec<(Oid, Oid)>> {
        Ok(self.ask(Self::databases)?.iter().map(|it| (it.oid, it.tablespace)).collect())
    }

    pub fn use_of(&self, tablespace: Oid) -> TablespaceUse {
        const TEMPLATE0: Oid = Oid(4);
        let holds_any = format!(
            "{IMPATIENT} SELECT FROM pg_class
             WHERE reltablespace = {tablespace} AND relfilenode <> 0 AND relpersistence <> 't' LIMIT 1"
        );
        let Ok(databases) = self.ask(Self::databases) else { return TablespaceUse::Unknown };
        let mut found = TablespaceUse::OnlyTemporary;
        for database in databases {
            match database.name.map(|name| self.visit(&name, |it| it.rows(&holds_any))) {
                _ if database.tablespace == tablespace => return TablespaceUse::Needed,
                Some(Ok(rows)) if !rows.is_empty() => return TablespaceUse::Needed,
                Some(Ok(_)) => {}
                None if database.oid == TEMPLATE0 => {}
                _ => found = TablespaceUse::Unknown,
            }
        }
        found
    }

    /// Stores the names while `work` runs.
    pub fn store_names_beside<T>(
        &self,
        permissions: Permissions,
        pipeline: &Pipeline<'_, '_>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let stop = &self.backup.task.stop;
        let store = || stop.guard(|| self.store_names(permissions, &mut pipeline.feeder()));
        let result = std::thread::scope(|scope| {
            let beside = threads::spawn_spare_scoped(scope, 1, |_| store);
            let result = stop.guard(work)?;
            if beside.is_empty() {
                store()?;
            }
            Ok::<_, Error>(result)
        })?;
        stop.check()?;
        Ok(result)
    }

    /// Passes over what cannot be read.
    fn store_names(&self, permissions: Permissions, feeder: &mut Feeder<'_, '_, '_>) -> Result<()> {
        let copy = |session: &Session<'_>, query| {
            session.copy_out(&format!("{IMPATIENT} COPY ({query}) TO STDOUT"))
        };
        let mut store = |name: PathBuf, text| {
            let entry = made_up(Path::new(NAMES).join(name), Kind::file(0), permissions);
            feeder.feed(Job::bytes(Entry { area: Area::Meta, ..entry }, text))
        };
        let pass_over = |what: &str, why: Error| {
            self.backup.task.step(format!("the backup will not have the names of {what}: {why}"));
            Ok::<_, Error>(self.backup.task.stop.check()?)
        };
        let shared =
            self.ask(|it| Ok((copy(it, DATABASES)?, copy(it, TABLESPACES)?, Self::databases(it)?)));
        let (database_names, tablespace_names, databases) = match shared {
            Ok(shared) => shared,
            Err(why) => return pass_over("its databases", why),
        };
        store("databases".into(), database_names)?;
        store("tablespaces".into(), tablespace_names)?;
        for (oid, name) in databases.into_iter().filter_map(|it| Some((it.oid, it.name?))) {
            match self.visit(&name, |it| copy(it, RELATIONS)) {
                Ok(text) => store(format!("relations-{oid}").into(), text)?,
                Err(why) => pass_over(&format!("the relations in {name:?}"), why)?,
            }
        }
        feeder.settle()
    }
}

fn is_turned_away(error: &Error) -> bool {
    error.cause().is_some_and(connection::Error::needs_password)
        || sqlstate(error)
            .is_some_and(|code| code.starts_with(NOT_AUTHORIZED) || CLOSED.contains(&code))
}

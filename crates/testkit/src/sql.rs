//! Talking to a cluster through `psql`.

use std::io::{Seek, Write};

use crate::Cluster;
use crate::process::{comes_true, try_run};

/// Builds one query per table and runs it. A sum of hashes does not depend on the order of rows.
const FINGERPRINT: &str = r"
SELECT CASE relpersistence
    WHEN 'u' THEN format('SELECT %L, ''unlogged''', oid::regclass)
    ELSE format('SELECT %L, count(*), sum(hashtextextended(ROW(r.*)::text, 0)) FROM ONLY %s r',
                oid::regclass, oid::regclass)
    END
FROM pg_class
WHERE relkind IN ('r', 'm') AND relispopulated AND relpersistence <> 't' AND oid >= 16384
ORDER BY oid::regclass::text
\gexec";

impl Cluster {
    /// Runs statements in the database `postgres`, each in its own transaction, and returns
    /// their rows: one per line, columns joined by `|`, trimmed.
    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        self.sql_in("postgres", statements)
    }

    /// Like [`Self::sql`], in another database.
    #[track_caller]
    pub fn sql_in(&self, database: &str, statements: &str) -> String {
        match self.psql(database, statements) {
            Ok(rows) => rows,
            Err(failure) => panic!("{statements}\npsql: {failure}\nserver log:\n{}", self.log()),
        }
    }

    /// Like [`Self::sql`], but a failure yields what `psql` said.
    pub fn try_sql(&self, statements: &str) -> Result<String, String> {
        self.psql("postgres", statements)
    }

    /// Repeats a query until it returns true.
    #[track_caller]
    pub fn wait_for(&self, query: &str) {
        let came_true = comes_true(|| self.sql(query) == "t");
        assert!(came_true, "never came true: {query}\n{}", self.log());
    }

    /// The row count and a hash of the rows of every user table in every database, for comparing
    /// a restore with its source. Unlogged tables appear by name alone: no backup has their rows.
    #[track_caller]
    pub fn contents(&self) -> String {
        let databases = self.sql(
            "SELECT datname FROM pg_database WHERE datallowconn AND datconnlimit <> -2 ORDER BY 1",
        );
        let mut contents = String::new();
        for database in databases.lines() {
            contents += &format!("[{database}]\n{}\n", self.sql_in(database, FINGERPRINT));
        }
        contents
    }

    fn psql(&self, database: &str, statements: &str) -> Result<String, String> {
        // Unlike a pipe, a file cannot fill up while psql waits for us to read its output.
        let mut script = tempfile::tempfile().expect("could not create a script for psql");
        script
            .write_all(statements.as_bytes())
            .and_then(|()| script.rewind())
            .expect("could not write a script for psql");
        let mut psql = self.client("psql");
        psql.args(["-AtXqw", "--set=ON_ERROR_STOP=1"]).env("PGDATABASE", database).stdin(script);
        try_run(&mut psql).map(|rows| rows.trim().to_owned())
    }
}

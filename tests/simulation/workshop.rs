//! What all seeds share: the program, and one small cluster for each version of PostgreSQL.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use testkit::{Postgres, Scratch, as_server_user, give_to_server_user, run, skip};

use crate::client::faketime;
use crate::failure::Result;
use crate::server::{Server, configure};

/// A seed starts dozens of servers, so each has as little memory and as few processes as it can.
const SETTINGS: &str = "\
listen_addresses = ''
fsync = off
autovacuum = off
jit = off
huge_pages = off
shared_buffers = 1MB
max_connections = 8
max_wal_senders = 4
max_replication_slots = 4
max_worker_processes = 0
max_logical_replication_workers = 0
max_files_per_process = 64
min_wal_size = 2MB
max_wal_size = 64MB
wal_retrieve_retry_interval = 50ms
log_checkpoints = off
# The ledger needs the very time that a commit record has.
track_commit_timestamp = on";

/// Every backup and every restore copies all that is left after these.
const PRUNING: [&str; 8] = [
    "UPDATE pg_database SET datistemplate = false",
    "DROP DATABASE template0",
    "DROP DATABASE template1",
    "DROP SCHEMA information_schema CASCADE",
    "DELETE FROM pg_description",
    "DELETE FROM pg_statistic",
    "DELETE FROM pg_collation WHERE oid > 10000",
    "VACUUM FULL",
];

/// The padding spreads the rows over many blocks, so an incremental backup has some to leave out.
const TABLE: &str = "CREATE TABLE t (value int, successor int, padding char(1500) DEFAULT '')";

pub struct Workshop {
    /// A copy that the servers' user can run.
    pub program: PathBuf,
    /// Release 1 has only `--archive-mode preserve`.
    pub knows_replace: bool,
    pub installations: Vec<Installation>,
    scratch: Scratch,
}

pub struct Installation {
    pub postgres: Postgres,
    template: OnceLock<PathBuf>,
}

impl Workshop {
    /// Gives nothing if there is no PostgreSQL.
    pub fn new() -> Option<Self> {
        let installation = |postgres| Installation { postgres, template: OnceLock::new() };
        let installations: Vec<_> = Postgres::all().into_iter().map(installation).collect();
        installations.first()?;
        if faketime().is_none() {
            skip("with clock jumps needs faketime; tests/run installs it");
        }
        let original = env::var_os("PBACKUP_TEST_PROGRAM");
        let original = original.unwrap_or(env!("CARGO_BIN_EXE_pbackup").into());
        let scratch = Scratch::new();
        let program = scratch.join("pbackup");
        fs::copy(&original, &program).unwrap_or_else(|error| panic!("{original:?}: {error}"));
        give_to_server_user(&program);
        let help = run(as_server_user(&program).args(["restore", "--help"]));
        Some(Self { program, knows_replace: help.contains("--replace"), installations, scratch })
    }

    /// Makes a stopped cluster with the empty table `t` in `directory`.
    pub fn copy_template(&self, installation: &Installation, directory: &Path) {
        let make = || self.make_template(&installation.postgres).expect("could not make a cluster");
        let template = installation.template.get_or_init(make);
        run(as_server_user("cp").arg("-a").arg(template).arg(directory));
    }

    fn make_template(&self, postgres: &Postgres) -> Result<PathBuf> {
        let mut server = Server::new(postgres, self.scratch.path(), postgres.major() as u16);
        let mut initdb = postgres.command("initdb");
        initdb.args(["--username=postgres", "--auth=trust", "--no-sync", "--data-checksums"]);
        run(initdb
            .args(["--wal-segsize=1", "--locale=C", "--encoding=UTF8"])
            .arg(&server.directory));
        // Each process of a server parses this file, and nearly all of it is comments.
        fs::write(server.directory.join("postgresql.conf"), "").expect("initdb made it");
        configure(&server.directory, SETTINGS);
        if postgres.major() >= 18 {
            configure(&server.directory, "io_method = sync\nautovacuum_worker_slots = 1");
        }
        server.start(&["wal_recycle=off"])?;
        for statement in PRUNING.into_iter().chain([TABLE, "VACUUM FREEZE", "CHECKPOINT"]) {
            server.query(statement)?;
        }
        server.stop()?;
        Ok(server.directory.clone())
    }
}

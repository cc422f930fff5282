//! The arguments of `take`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use globset::Glob;
use postgres::connection::Options;

use super::{Jobs, Repo, Search, Writing, values};

const EXAMPLES: &str = "\
Examples:
  pbackup take $PGDATA -o /mnt/a/mon -o /mnt/b/mon
  pbackup take $PGDATA -i /mnt/a/mon -o /mnt/a/tue -o /mnt/b/tue
  pbackup take $PGDATA --repo /mnt/a/pg -i latest --full-every 7d
  pbackup take -h db -U replicator -o s3://backups/mon --encrypt-to age1…
  pbackup take $PGDATA -F plain -o replica";

#[derive(Args, Clone)]
#[command(after_help = EXAMPLES)]
pub struct Take {
    /// The data directory, or any other directory; without it, the server that -h or -d names
    #[arg(value_name = "DIR", required_unless_present_any = ["dbname", "host", "port", "username"])]
    pub directory: Option<PathBuf>,
    /// Whether the parent was our choice, so that a full backup will do if it is of no use.
    #[arg(skip)]
    pub may_be_full: bool,
    /// Whether it was our choice to store the WAL, so that the backup may do without.
    #[arg(skip)]
    pub may_lack_wal: bool,
    #[command(flatten)]
    pub writing: Writing,
    #[command(flatten)]
    pub repo: Repo,
    #[command(flatten)]
    pub jobs: Jobs,
    /// Store only the blocks that changed since this backup, or its backup_manifest; in a
    /// repository an id, latest or latest-full
    #[arg(short, long, value_name = "PARENT")]
    pub incremental: Option<PathBuf>,
    /// Take a full backup in spite of -i when the chain's is this old, such as 7d
    #[arg(long, value_name = "DURATION", requires = "incremental", value_parser = values::duration)]
    pub full_every: Option<Duration>,
    /// How to find the changed blocks
    #[arg(long, value_name = "METHOD", default_value = "auto", ignore_case = true)]
    pub changes: Changes,
    #[command(flatten)]
    pub search: Search,
    /// Where a compressed tar by pg_basebackup is unpacked, to compare with it [default: TMPDIR]
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
    /// Read at most this much a second: a number of kB, or with the suffix k, M or G
    #[arg(short = 'r', long, value_name = "RATE", value_parser = values::rate)]
    pub max_rate: Option<NonZeroU64>,
    /// The checkpoint that the backup starts with
    #[arg(short, long, value_name = "KIND", default_value = "fast", ignore_case = true)]
    pub checkpoint: Checkpoint,
    /// A text to store with the backup
    #[arg(short, long, value_name = "TEXT", default_value = "pbackup", value_parser = values::label)]
    pub label: String,
    /// How the backup gets its WAL
    #[arg(short = 'X', long, value_name = "METHOD", default_value = "stream", ignore_case = true)]
    pub wal_method: WalMethod,
    /// Do not check the checksums of the source's pages
    #[arg(long)]
    pub no_verify_checksums: bool,
    /// Copy DIR as plain files, whatever it holds
    #[arg(long)]
    pub as_directory: bool,
    /// Leave out what matches: a name at any depth, or a path from the top (repeats)
    #[arg(long, value_name = "GLOB", value_parser = values::glob)]
    pub exclude: Vec<Glob>,
    #[command(flatten)]
    pub connect: Connect,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Connection")]
pub struct Connect {
    /// A database, a connection string or a URI [default: postgres]
    #[arg(short, long, value_name = "CONNSTR")]
    pub dbname: Option<String>,
    /// The server's host or socket directory [default: from postmaster.pid, if there is a DIR]
    #[arg(short, long)]
    pub host: Option<String>,
    /// The server's port [default: likewise]
    #[arg(short, long)]
    pub port: Option<String>,
    /// The role to connect as
    #[arg(short = 'U', long, value_name = "NAME")]
    pub username: Option<String>,
    /// Never ask for a password
    #[arg(short = 'w', long, overrides_with = "password")]
    pub no_password: bool,
    /// Ask for a password before connecting
    #[arg(short = 'W', long)]
    pub password: bool,
}

impl Connect {
    /// Whether the command line names a server.
    pub fn is_given(&self) -> bool {
        [&self.dbname, &self.host, &self.port, &self.username].iter().any(|flag| flag.is_some())
    }

    pub fn options(&self) -> Options {
        let Self { dbname, host, port, username: user, .. } = self.clone();
        Options { dbname, host, port, user }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Changes {
    Auto,
    Summaries,
    Hashes,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Checkpoint {
    Fast,
    Spread,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum WalMethod {
    #[value(alias = "s")]
    Stream,
    #[value(alias = "f")]
    Fetch,
    #[value(alias = "n")]
    None,
}

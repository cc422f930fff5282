//! What a private server gets, so that no setting of the source reaches outside, or ends or refuses
//! a session.

use crate::Setting;

/// What the server is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServerUse {
    /// Our own sessions.
    Drill {
        /// Otherwise it has all its WAL.
        fetches_wal: bool,
        /// Whether the user's checks follow, which should find their tables.
        runs_sql: bool,
    },
    /// The user's sessions, which should find their settings, after WAL from the archive.
    Open,
}

/// On the command line, where they outrank the copy's own. Nothing may reach beyond the copy, or
/// take more of this host than it needs.
const OF_SERVER: [&str; 22] = [
    "listen_addresses=",
    "unix_socket_group=",
    "unix_socket_permissions=0700",
    "logging_collector=off",
    "log_destination=stderr",
    "log_min_messages=warning",
    "lc_messages=C",
    // An extension's workers may call other hosts. Only a hot standby needs as many as its primary.
    "max_worker_processes=0",
    "hot_standby=off",
    "autovacuum=off",
    "fsync=off",
    "full_page_writes=off",
    "shared_buffers=256MB",
    "huge_pages=off",
    "min_dynamic_shared_memory=0",
    "max_wal_size=16GB",
    "superuser_reserved_connections=0",
    "reserved_connections=0",
    "authentication_timeout=600",
    "db_user_namespace=off",
    "old_snapshot_threshold=-1",
    "restart_after_crash=on",
];

/// In our own sessions, these and the next also outrank what ALTER ROLE and ALTER DATABASE have set.
const AGAINST_LIMITS: [&str; 10] = [
    "statement_timeout=0",
    "lock_timeout=0",
    "transaction_timeout=0",
    "idle_session_timeout=0",
    "idle_in_transaction_session_timeout=0",
    "temp_file_limit=-1",
    "exit_on_error=off",
    "default_transaction_read_only=off",
    "default_transaction_deferrable=off",
    "synchronous_commit=off",
];

const OF_OWN_SESSION: [&str; 16] = [
    "standard_conforming_strings=on",
    "search_path=pg_catalog",
    "client_min_messages=error",
    "log_statement=none",
    "log_min_duration_statement=-1",
    // No code of the source's may run.
    "session_replication_role=replica",
    "event_triggers=off",
    "session_preload_libraries=",
    "local_preload_libraries=",
    "jit=off",
    // An index would answer without the table being read.
    "enable_seqscan=on",
    "enable_indexonlyscan=off",
    "enable_bitmapscan=off",
    "constraint_exclusion=off",
    "max_parallel_workers_per_gather=0",
    "row_security=off",
];

/// Every version has these, and does not describe them.
const UNDESCRIBED: [&str; 3] =
    ["role=none", "zero_damaged_pages=off", "ignore_checksum_failure=off"];

/// Those that one `postgres` knows, each as `name=value`.
pub struct Overrides {
    pub of_server: Vec<&'static str>,
    pub of_session: Vec<&'static str>,
}

impl Overrides {
    /// `described` is the output of its `--describe-config`.
    pub fn known_by(described: &str, purpose: ServerUse, given: &[Setting]) -> Self {
        let is_known = |setting: &&str| {
            described.lines().any(|line| line.split('\t').next() == setting.split('=').next())
        };
        let is_free =
            |setting: &&str| given.iter().all(|it| setting.split('=').next() != Some(&it.name));
        // A session's own take effect only after its first transaction has begun.
        let of_drill = OF_OWN_SESSION.into_iter().chain(["restore_command=false"]);
        let of_drill = of_drill.filter(|setting| match purpose {
            ServerUse::Drill { fetches_wal, .. } if setting.starts_with("restore_command") => {
                !fetches_wal
            }
            ServerUse::Drill { runs_sql, .. } => !(runs_sql && setting.starts_with("search_path")),
            ServerUse::Open => false,
        });
        let of_server = OF_SERVER.into_iter().chain(AGAINST_LIMITS).chain(of_drill);
        let of_session = AGAINST_LIMITS.into_iter().chain(OF_OWN_SESSION);
        Self {
            of_server: of_server.filter(is_known).filter(is_free).collect(),
            of_session: of_session.filter(is_known).chain(UNDESCRIBED).collect(),
        }
    }
}

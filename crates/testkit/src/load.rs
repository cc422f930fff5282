//! Data and write traffic from `pgbench`.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::process::{comes_true, try_run};
use crate::{Cluster, run};

/// Ends a load whose test was killed before it could do so.
const LOAD_SECONDS_MAX: u32 = 900;

/// Numbers the loads, so that each can find its own sessions.
static NEXT_LOAD: AtomicU32 = AtomicU32::new(0);

/// `pgbench` running in the background, ended on drop.
#[derive(Debug)]
#[must_use = "the load ends when this is dropped"]
pub struct Load {
    pgbench: Child,
    /// A `psql` that counts the load's sessions.
    count_sessions: Command,
}

impl Cluster {
    /// Creates pgbench's tables in the database `postgres`: about 15 MB per unit of `scale`.
    #[track_caller]
    pub fn pgbench_init(&self, scale: u32) {
        let scale = format!("--scale={scale}");
        run(self.client("pgbench").args(["-i", "--quiet", &scale]));
    }

    /// Starts updating the tables of [`Self::pgbench_init`], and returns after the first commit.
    #[track_caller]
    pub fn pgbench_load(&self) -> Load {
        let history = "SELECT count(*) FROM pgbench_history";
        let before = self.sql(history);
        let name = format!("pgbench-{}", NEXT_LOAD.fetch_add(1, Ordering::Relaxed));
        let count =
            format!("SELECT count(*) FROM pg_stat_activity WHERE application_name = '{name}'");
        let mut count_sessions = self.client("psql");
        count_sessions.args(["-AtXwc", &count]);
        let pgbench = self
            .client("pgbench")
            .env("PGAPPNAME", name)
            .args(["--no-vacuum", "--client=2"])
            .arg(format!("--time={LOAD_SECONDS_MAX}"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("could not start pgbench");
        let mut load = Load { pgbench, count_sessions };
        let began = comes_true(|| !load.is_running() || self.sql(history) != before);
        assert!(began && load.is_running(), "no load:\n{}", self.log());
        load
    }
}

impl Load {
    /// Ends the load. After this the tables no longer change.
    pub fn stop(self) {}

    fn is_running(&mut self) -> bool {
        matches!(self.pgbench.try_wait(), Ok(None))
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self.pgbench.kill();
        let _ = self.pgbench.wait();
        // A commit that was already sent still happens.
        comes_true(|| !try_run(&mut self.count_sessions).is_ok_and(|count| count.trim() != "0"));
    }
}

//! Creating a cluster with `initdb`.

use std::ffi::OsString;

use crate::{Cluster, Postgres, Scratch, run};

/// Choices for a new [`Cluster`].
#[derive(Debug)]
#[must_use]
pub struct ClusterBuilder {
    postgres: Postgres,
    checksums: bool,
    tcp: bool,
    initdb_args: Vec<OsString>,
    settings: Vec<(String, String)>,
}

impl ClusterBuilder {
    pub(crate) fn new(postgres: &Postgres) -> Self {
        let builder = Self {
            postgres: postgres.clone(),
            checksums: true,
            tcp: false,
            initdb_args: Vec::new(),
            settings: Vec::new(),
        }
        .setting("fsync", "off")
        .setting("shared_buffers", "16MB");
        match postgres.major() {
            17.. => builder.setting("summarize_wal", "on"),
            _ => builder,
        }
    }

    /// Whether pages have checksums. They do by default.
    pub fn checksums(mut self, enabled: bool) -> Self {
        self.checksums = enabled;
        self
    }

    /// Also listens on 127.0.0.1, on a free port.
    pub fn tcp(mut self) -> Self {
        self.tcp = true;
        self
    }

    /// Adds an argument for `initdb`, after the defaults.
    pub fn initdb_arg(mut self, argument: impl Into<OsString>) -> Self {
        self.initdb_args.push(argument.into());
        self
    }

    /// Adds a line to `postgresql.conf`, after the defaults.
    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// Runs `initdb` and starts the server.
    pub fn start(self) -> Cluster {
        let scratch = Scratch::new();
        let data_dir = scratch.join("data");
        let mut initdb = self.postgres.command("initdb");
        initdb.arg("--pgdata").arg(&data_dir);
        initdb.args(["--username=postgres", "--auth=trust", "--no-sync"]);
        initdb.args(["--wal-segsize=1", "--locale=C", "--encoding=UTF8"]);
        if self.checksums {
            initdb.arg("--data-checksums");
        } else if self.postgres.major() >= 18 {
            initdb.arg("--no-data-checksums");
        }
        run(initdb.args(&self.initdb_args));

        let cluster = Cluster::stopped(&self.postgres, scratch, data_dir, self.tcp);
        for (name, value) in &self.settings {
            cluster.set(name, value);
        }
        cluster.start();
        cluster
    }
}

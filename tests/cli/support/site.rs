//! A server that archives into a repository of two members, and pbackup as that server's user.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;
use testkit::{Cluster, Postgres, as_server_user, give_to_server_user, is_root, run};

use super::{Lab, Run, Runner, has_fuse, with_fuse_for_all};

/// The members are `a/pg` and `b/pg` in the lab, and PBACKUP_REPO names the first.
pub struct Site {
    // Dropped first, while its archive still exists.
    pub source: Cluster,
    pub lab: Lab,
    /// The build may lie where the servers' user cannot reach, and the lab where nothing may run.
    bin: TempDir,
}

impl Site {
    pub fn new(postgres: &Postgres) -> Self {
        let site = Self::without_repository(postgres);
        site.ok("init a/pg b/pg");
        site.archive(&site.source);
        site
    }

    pub fn without_repository(postgres: &Postgres) -> Self {
        let (lab, bin) = (Lab::new(), tempfile::tempdir_in("/var/tmp").unwrap());
        [bin.path(), &lab.path("")].iter().for_each(give_to_server_user);
        link_program(bin.path());
        let source = Cluster::builder(postgres).setting("archive_mode", "on").start();
        source.sql("CREATE TABLE log (n serial, note text)");
        Self { source, lab, bin }
    }

    /// Runs pbackup as the tests' own user, since FUSE may be for root alone.
    pub fn as_ourselves(&self) -> impl Runner {
        struct Ourselves<'a>(&'a Site);
        impl Runner for Ourselves<'_> {
            fn command(&self, line: &str) -> Command {
                self.0.complete(Command::new(self.0.program()), line)
            }
        }
        Ourselves(self)
    }

    fn complete(&self, mut command: Command, line: &str) -> Command {
        command.args(self.lab.words(line)).current_dir(self.lab.path("")).stdin(Stdio::null());
        command
            .env_clear()
            .env("TMPDIR", self.lab.path(""))
            .env("PBACKUP_REPO", self.lab.path("a/pg"));
        command.envs(self.lab.environment.clone());
        command
    }

    pub fn program(&self) -> PathBuf {
        self.bin.path().join("pbackup")
    }

    pub fn archive(&self, server: &Cluster) {
        let [program, a, b] = [self.program(), self.lab.path("a/pg"), self.lab.path("b/pg")];
        let (program, a, b) = (program.display(), a.display(), b.display());
        server.set("archive_command", format!("{program} wal-push --repo {a} --repo {b} %p"));
        server.reload();
    }

    /// Runs `script` as the server's user would, with /mnt and /srv in the lab. Returns its output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let (root, source, program) =
            (self.lab.path("").display().to_string(), &self.source, self.program());
        let script = script
            .replace("/mnt/", &root)
            .replace("/srv/", &root)
            .replace("/usr/local/bin/pbackup", program.to_str().unwrap());
        fs::write(self.lab.path("script"), script).unwrap();
        let path = format!(
            "{}:{}:/usr/bin:/bin",
            self.bin.path().display(),
            source.postgres().bindir().display()
        );
        let mut shell = as_server_user("bash");
        shell.args(["-euxo", "pipefail", "script"]).current_dir(&root).env_clear();
        shell.envs([("PATH", &*path), ("MNT", &root), ("TMPDIR", &root)]);
        shell.envs([("PGDATA", source.data_dir()), ("PGHOST", source.socket_dir())]);
        shell.envs([
            ("PGPORT", &*source.port().to_string()),
            ("PGUSER", "postgres"),
            ("PGDATABASE", "postgres"),
        ]);
        if is_root() && has_fuse() {
            shell = with_fuse_for_all(&shell);
        }
        run(&mut shell)
    }

    /// Returns the backup's id.
    #[track_caller]
    pub fn take(&self, server: &Cluster, flags: &str) -> String {
        self.json(&Lab::take_line(server, flags))["id"].as_str().unwrap().into()
    }

    /// Commits a row.
    pub fn commit(server: &Cluster, note: &str) {
        server.sql(&format!("INSERT INTO log (note) VALUES ('{note}')"));
    }

    /// Commits a row, and has the segment archived. Returns the segment's name.
    pub fn note(&self, server: &Cluster, note: &str) -> String {
        Self::commit(server, note);
        self.switch(server)
    }

    /// Has the current segment archived, and returns its name.
    pub fn switch(&self, server: &Cluster) -> String {
        let name = server.sql("SELECT pg_walfile_name(pg_switch_wal() - 1)");
        let done =
            format!("SELECT pg_stat_file('pg_wal/archive_status/{name}.ready', true) IS NULL");
        server.wait_for(&done);
        name
    }

    pub fn notes(server: &Cluster) -> String {
        server.sql("SELECT string_agg(note, ' ' ORDER BY n) FROM log")
    }

    /// The server's clock, as a target.
    pub fn now(server: &Cluster) -> String {
        server.sql("SELECT to_char(clock_timestamp() AT TIME ZONE 'Asia/Kolkata', 'YYYY-MM-DD\"T\"HH24:MI:SS.US+05:30')")
    }

    pub fn timeline(server: &Cluster) -> String {
        server.sql("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)::int")
    }

    /// Waits until the archiver has nothing left to do.
    pub fn wait_for_archiver(server: &Cluster) {
        server.wait_for(
            "SELECT count(*) = 0 FROM pg_ls_archive_statusdir() WHERE name LIKE '%.ready'",
        );
    }

    /// What `env` needs to set a program's clock off by `offset`.
    pub fn clock(offset: &str) -> [String; 4] {
        let folders = fs::read_dir("/usr/lib").unwrap().flatten();
        let mut libraries = folders.map(|folder| folder.path().join("faketime/libfaketimeMT.so.1"));
        let library = libraries.find(|path| path.exists()).expect("tests/run installs faketime");
        let (preload, offset) =
            (format!("LD_PRELOAD={}", library.display()), format!("FAKETIME={offset}"));
        [preload, offset, "DONT_FAKE_MONOTONIC=1".into(), "NO_FAKE_STAT=1".into()]
    }

    /// Runs with a clock that is off by `offset`, such as `-5m`.
    pub fn with_clock(&self, offset: &str, line: &str) -> Run {
        // The library makes a semaphore, which it could not open again after a change of user.
        let mut command = as_server_user("/usr/bin/env");
        command.env_clear().env("PBACKUP_REPO", self.lab.path("a/pg"));
        command.args(Self::clock(offset)).arg(self.program());
        command.args(self.lab.words(line)).current_dir(self.lab.path(""));
        Run::of(line, command.output().unwrap())
    }

    /// The command line that restores over the directory of `server`.
    pub fn over(server: &Cluster, arguments: &str) -> String {
        format!("restore {arguments} -N --delta -o {}", server.data_dir().display())
    }

    /// Restores into a new directory, and starts that.
    #[track_caller]
    pub fn restore(&self, arguments: &str) -> Cluster {
        let name = format!("restored-{:08x}", fastrand::u32(..));
        self.ok(&format!("restore {arguments} -N -o {name}"));
        self.start(&name)
    }

    #[track_caller]
    pub fn start(&self, name: &str) -> Cluster {
        Cluster::start_on(self.source.postgres(), self.lab.path(name))
    }

    /// The copies of an archived segment.
    pub fn stored(&self, name: &str) -> Vec<PathBuf> {
        let folders =
            ["a", "b"].map(|member| self.lab.path(format!("{member}/pg/wal/{}", &name[..16])));
        let files = folders
            .iter()
            .flat_map(|folder| fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
        files.filter(|path| path.to_str().unwrap().contains(&format!("{name}-"))).collect()
    }

    pub fn ids(&self) -> Vec<String> {
        let listed = self.run("list --json").json();
        listed["backups"]
            .as_array()
            .unwrap()
            .iter()
            .map(|backup| backup["id"].as_str().unwrap().into())
            .collect()
    }
}

impl Runner for Site {
    fn command(&self, line: &str) -> Command {
        self.complete(as_server_user(self.program()), line)
    }
}

/// Puts pbackup into `directory`, for any user to run. Hundreds of copies would keep the disk busy.
pub fn link_program(directory: &Path) {
    let (built, program) = (Path::new(env!("CARGO_BIN_EXE_pbackup")), directory.join("pbackup"));
    let is_open = built.metadata().unwrap().mode() & 0o005 == 0o005;
    if !is_open || fs::hard_link(built, &program).is_err() {
        run(Command::new("install").arg(built).arg(program));
    }
}

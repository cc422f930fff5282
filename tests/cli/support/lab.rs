//! A directory in which a test runs pbackup, and judges what it wrote.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use blockio::{Call, Disk, Hook};
use serde_json::Value;
use testkit::{Cluster, Deadline, Postgres, Scratch, give_to_server_user, run};

/// Command lines are split at spaces, and `@name` is the path of `name` in the lab.
pub struct Lab {
    root: PathBuf,
    /// For every run of pbackup.
    pub environment: Vec<(&'static str, String)>,
    restores: AtomicUsize,
    _scratch: Scratch,
    _memory: Option<tempfile::TempDir>,
    _deadline: Deadline,
}

#[derive(Debug)]
pub struct Run {
    pub line: String,
    pub status: i32,
    pub out: String,
    pub log: String,
}

/// A place from which pbackup is run.
pub trait Runner {
    fn command(&self, line: &str) -> Command;

    fn run(&self, line: &str) -> Run {
        Run::of(line, self.command(line).output().unwrap())
    }

    #[track_caller]
    fn ok(&self, line: &str) -> Run {
        self.run(line).exits(0)
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        self.ok(&format!("{line} --json")).json()
    }
}

impl Lab {
    pub fn new() -> Self {
        let scratch = Scratch::new();
        Self {
            root: scratch.path().to_owned(),
            environment: Vec::new(),
            restores: AtomicUsize::new(0),
            _scratch: scratch,
            _memory: None,
            _deadline: Deadline::start(),
        }
    }

    /// A lab where syncing costs nothing, if the machine has such a place.
    pub fn in_memory() -> Self {
        let Ok(directory) = tempfile::tempdir_in("/dev/shm") else { return Self::new() };
        if !Disk::default().free_bytes(directory.path()).is_ok_and(|bytes| bytes > 1 << 30) {
            return Self::new();
        }
        Self { root: directory.path().to_owned(), _memory: Some(directory), ..Self::new() }
    }

    /// Runs in this process. Paths must be absolute.
    pub fn run_here(&self, line: &str) -> Run {
        self.run_with(line, |_: Call<'_>| Ok(()))
    }

    /// A lab on another filesystem.
    pub fn inside(directory: &Path) -> Self {
        Self { root: directory.to_owned(), ..Self::new() }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    pub fn has(&self, name: impl AsRef<Path>) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// The largest volume in these destinations. Timing decides how many volumes there are and
    /// which gets each frame, so any other may be all but empty.
    pub fn fullest_volume(&self, destinations: &str) -> PathBuf {
        let files = destinations.split(' ').flat_map(|name| fs::read_dir(self.path(name)).unwrap());
        files
            .map(Result::unwrap)
            .filter(|file| file.file_name().to_string_lossy().starts_with("volume-"))
            .max_by_key(|file| file.metadata().unwrap().len())
            .unwrap()
            .path()
    }

    pub fn remove(&self, names: &str) {
        for path in names.split(' ').map(|name| self.path(name)).filter(|path| path.exists()) {
            fs::remove_dir_all(path).unwrap();
        }
    }

    pub fn copy(&self, from: impl AsRef<Path>, to: &str) {
        run(Command::new("cp").arg("-a").arg(self.path(from)).arg(self.path(to)));
    }

    pub fn words(&self, line: &str) -> Vec<String> {
        let root = format!("{}/", self.root.display());
        line.split_whitespace().map(|word| word.replace('@', &root)).collect()
    }

    /// Runs in this process, with `hook` before each call on a file. Paths must be absolute.
    pub fn run_with(&self, line: &str, hook: impl Hook + 'static) -> Run {
        let (mut out, log) = (Vec::new(), Log::default());
        let disk = Disk::with_hook(Arc::new(hook));
        let status = pbackup::run(self.words(line), disk, &mut out, Box::new(log.clone()));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let log = text(&log.0.lock().unwrap());
        Run { line: line.into(), status: status.into(), out: text(&out), log }
    }

    /// The start of a command line that backs up `cluster`, whatever the `PG*` variables say.
    pub fn take_line(cluster: &Cluster, flags: &str) -> String {
        let (data, socket) = (cluster.data_dir().display(), cluster.socket_dir().display());
        format!("take {data} -h {socket} -p {} -U postgres -d postgres -w {flags}", cluster.port())
    }

    #[track_caller]
    pub fn take(&self, cluster: &Cluster, flags: &str) -> Value {
        self.json(&format!("take {} -U postgres -w {flags}", cluster.data_dir().display()))
    }

    /// Runs one of PostgreSQL's programs against `cluster`.
    #[track_caller]
    pub fn stock(&self, cluster: &Cluster, line: &str) -> String {
        let words = self.words(line);
        give_to_server_user(&self.root);
        run(cluster.client(&words[0]).args(&words[1..]).current_dir(&self.root))
    }

    /// Where the version has pg_verifybackup.
    #[track_caller]
    pub fn verify_with_stock(&self, postgres: &Postgres, name: &str) {
        if !postgres.has_stock_tools() {
            return;
        }
        // Not as the servers' user, who cannot read what root wrote.
        run(Command::new(postgres.bindir().join("pg_verifybackup")).arg(self.path(name)));
    }

    /// Combines into a new directory, has PostgreSQL check that, and starts it.
    #[track_caller]
    pub fn restore(&self, postgres: &Postgres, arguments: &str) -> Cluster {
        let name = format!("restored-{}", self.restores.fetch_add(1, Ordering::Relaxed));
        self.ok(&format!("combine {arguments} -N -o {name}"));
        self.verify_with_stock(postgres, &name);
        Cluster::start_on(postgres, self.path(name))
    }

    /// The restore must hold what `source` holds now.
    #[track_caller]
    pub fn assert_restores(&self, source: &Cluster, arguments: &str) -> Cluster {
        let restored = self.restore(source.postgres(), arguments);
        assert_eq!(restored.contents(), source.contents(), "combine {arguments}");
        restored
    }

    /// Makes a tablespace of this name in the lab.
    pub fn tablespace(&self, cluster: &Cluster, name: &str) {
        fs::create_dir(self.path(name)).unwrap();
        give_to_server_user(self.path(name));
        cluster.sql(&format!("CREATE TABLESPACE {name} LOCATION '{}'", self.path(name).display()));
    }

    /// Makes an age key of this name in the lab, and returns its public half.
    pub fn key(&self, name: &str) -> String {
        run(Command::new("age-keygen").arg("-o").arg(self.path(name)));
        give_to_server_user(self.path(name));
        run(Command::new("age-keygen").arg("-y").arg(self.path(name))).trim().into()
    }

    pub fn mode(&self, name: impl AsRef<Path>) -> u32 {
        self.path(name).metadata().unwrap().permissions().mode() & 0o7777
    }
}

impl Runner for Lab {
    /// Cut off from the developer's own settings.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pbackup"));
        command.args(self.words(line)).current_dir(&self.root).stdin(Stdio::null());
        command.env_clear().env("HOME", &self.root).env("TMPDIR", &self.root);
        command.envs(self.environment.clone());
        command
    }
}

impl Run {
    pub fn of(line: &str, output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).expect("pbackup prints text");
        let status = output.status.code().unwrap_or(-1);
        Self { line: line.into(), status, out: text(output.stdout), log: text(output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "pbackup {}\n{}{}", self.line, self.out, self.log);
        self
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = format!("{}{}", self.out, self.log);
        assert!(said.contains(text), "pbackup {} does not say {text:?}:\n{said}", self.line);
        self
    }

    /// With exactly one error.
    #[track_caller]
    pub fn fails(self, text: &str) -> Self {
        assert_eq!(self.log.matches("pbackup: error:").count(), 1, "{self:?}");
        self.exits(1).says(text)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A hook that runs `action` before the first call for which `is_due` holds.
pub fn once(
    is_due: impl Fn(&Call<'_>) -> bool + Send + Sync,
    action: impl Fn() + Send + Sync,
) -> impl Hook {
    let has_run = AtomicBool::new(false);
    move |call: Call<'_>| {
        if is_due(&call) && !has_run.swap(true, Ordering::SeqCst) {
            action();
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! pbackup fits the limits of its container and its user, or says which one is in the way.

use std::fs;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use testkit::{is_root, run, skip};

use crate::support::{Lab, Run, Runner, Tree, noise};

const MEBIBYTE: u64 = 1 << 20;
const COMMANDS: [&str; 2] =
    ["take source -P -j 64 -o out/a -o out/b", "restore whole -j 64 -o out/a"];

/// A lab that any user can work in.
struct Confined {
    lab: Lab,
    bin: TempDir,
}

impl Confined {
    fn new(large_mebibytes: usize) -> Self {
        let (lab, bin) = (Lab::new(), tempfile::tempdir_in("/var/tmp").unwrap());
        run(Command::new("cp").arg(env!("CARGO_BIN_EXE_pbackup")).arg(bin.path()));
        fs::create_dir(lab.path("source")).unwrap();
        fs::write(lab.path("source/large"), noise(1, large_mebibytes << 20)).unwrap();
        for number in 0..300 {
            fs::write(lab.path(format!("source/{number}")), noise(2, number)).unwrap();
        }
        lab.ok("take source -N -o whole");
        run(Command::new("chmod").args(["-R", "a+rwX"]).arg(lab.path("")).arg(bin.path()));
        Self { lab, bin }
    }

    fn command(&self, wrapper: &[&str], line: &str) -> Command {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(self.bin.path().join("pbackup")).args(self.lab.words(line));
        command.current_dir(self.lab.path("")).stdin(Stdio::null()).env_remove("PBACKUP_REPO");
        command
    }

    /// It has to give the right result, or else to name the limit and leave nothing. Says which.
    #[track_caller]
    fn succeeds(&self, wrapper: &str, line: &str, limit: &str) -> bool {
        let words: Vec<_> = wrapper.split(' ').collect();
        let output = self.command(&words, line).output().unwrap();
        self.judge(Run::of(&format!("{line} under {wrapper}"), output), line, limit)
    }

    #[track_caller]
    fn judge(&self, result: Run, line: &str, limit: &str) -> bool {
        let (lab, has_succeeded) = (&self.lab, result.status == 0);
        assert!(!result.log.contains("panicked"), "{result:?}");
        if has_succeeded {
            let mut restored = "out/a";
            if line.starts_with("take") {
                lab.ok("restore out/a -N -o out/restored");
                restored = "out/restored";
            }
            let content = |root: &str, name| fs::read(lab.path(root).join(name)).ok();
            for name in Tree::of(lab.path("source")).files() {
                assert!(content(restored, name) == content("source", name), "{name:?}: {result:?}");
            }
        } else {
            assert!(!lab.has("out"), "{result:?}");
            result.fails(limit);
        }
        lab.remove("out");
        has_succeeded
    }

    /// Runs in a mount namespace whose cgroup has these files. Returns the most memory and threads seen.
    fn in_cgroup(&self, files: &str, line: &str) -> (Run, u64, u64) {
        let script = format!(
            "mount -t tmpfs none /sys/fs/cgroup && (cd /sys/fs/cgroup && mkdir memory pids &&
             for place in . memory pids; do (cd $place && {files}); done) && exec \"$@\""
        );
        let mut command = self.command(&["unshare", "--mount", "sh", "-c", &script, "sh"], line);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut bytes, mut threads) = (0, 0);
        while child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", child.id()));
            // Until its first exec is through, the child shows the memory of all the tests.
            let status = status.ok().filter(|it| it.starts_with("Name:\tpbackup"));
            let status = status.unwrap_or_default();
            let field = |key| {
                let rest = status.lines().find_map(|line| line.strip_prefix(key));
                rest.map_or(0, |rest| rest.trim().trim_end_matches(" kB").parse::<u64>().unwrap())
            };
            (bytes, threads) = (bytes.max(field("RssAnon:") << 10), threads.max(field("Threads:")));
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        (Run::of(line, child.wait_with_output().unwrap()), bytes, threads)
    }
}

#[test]
fn with_few_threads_a_command_makes_do_or_names_the_limit() {
    if !is_root() {
        return skip("needs root to become a user without processes");
    }
    let (confined, user) = (Confined::new(9), 3_000_000 + std::process::id());
    for line in COMMANDS {
        let succeeds = |threads| {
            let user = format!("setpriv --reuid {user} --regid {user} --clear-groups");
            confined.succeeds(&format!("{user} prlimit --nproc={threads}"), line, "`ulimit -u`")
        };
        let results = [1, 2, 3, 4, 6, 12, 20].map(succeeds);
        assert!(!results[0] && results[4..] == [true; 3], "{line}: {results:?}");
    }
}

#[test]
fn with_little_address_space_a_command_makes_do_or_names_the_limit() {
    let confined = Confined::new(40);
    // The program itself takes this much, and cannot start with less.
    let starts = |mebibytes: &u64| {
        let limit = format!("--as={}", mebibytes * MEBIBYTE);
        confined.command(&["prlimit", &limit], "--version").output().unwrap().status.success()
    };
    let program = (16..1024).step_by(4).find(starts).unwrap();
    for (flag, name, base) in [("as", "`ulimit -v`", program), ("data", "`ulimit -d`", 4)] {
        for line in COMMANDS {
            let succeeds = |mebibytes: u64| {
                let wrapper = format!("prlimit --{flag}={}", (base + mebibytes) * MEBIBYTE);
                confined.succeeds(&wrapper, line, name)
            };
            let results = [8, 40, 128, 512].map(succeeds);
            assert!(!results[0] && results[2..] == [true; 2], "{flag} {line}: {results:?}");
        }
    }
}

#[test]
fn a_file_that_passes_the_limit_on_size_is_an_error_that_names_it() {
    let confined = Confined::new(9);
    for line in COMMANDS {
        assert!(!confined.succeeds("prlimit --fsize=2097152", line, "(`ulimit -f`) is 2048 KiB"));
    }
}

#[test]
fn with_few_descriptors_a_command_makes_do_or_names_the_limit() {
    let confined = Confined::new(9);
    for line in COMMANDS {
        let succeeds =
            |most| confined.succeeds(&format!("prlimit --nofile={most}"), line, "`ulimit -n`");
        let results = [5, 16, 20, 40, 64].map(succeeds);
        assert!(!results[0] && results[3..] == [true; 2], "{line}: {results:?}");
    }
}

#[test]
fn jobs_and_threads_fit_the_cgroup() {
    if !is_root() {
        return skip("needs root for a mount namespace");
    }
    let confined = Confined::new(200);
    let memory = |mebibytes: u64| {
        let names = "memory.max memory.limit_in_bytes memory.memsw.limit_in_bytes";
        format!("echo 0 >memory.swap.max; echo {} | tee {names} >/dev/null", mebibytes * MEBIBYTE)
    };
    for line in COMMANDS {
        let (result, bytes, _) = confined.in_cgroup(&memory(96), line);
        assert!(confined.judge(result, line, ""));
        assert!((1..96 * MEBIBYTE).contains(&bytes), "{line}: {bytes}");
        let (result, _, threads) = confined.in_cgroup("echo 24 >pids.max", line);
        assert!(
            confined.judge(result, line, "") && (1..=16).contains(&threads),
            "{line}: {threads}"
        );
        let (result, ..) = confined.in_cgroup(&memory(6), line);
        assert!(!confined.judge(result, line, "the cgroup's limit on memory"));
    }
    // The kernel would kill a process next, and perhaps the server.
    let nearly_full = format!("{}; printf 'anon 62000000' >memory.stat", memory(64));
    let (result, ..) = confined.in_cgroup(&nearly_full, "take source -r 5M -o out/a");
    assert!(!confined.judge(result, "take", "out of memory: the cgroup's limit on memory"));
}

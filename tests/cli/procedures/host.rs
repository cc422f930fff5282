//! A Debian host in a directory, with a cluster that Debian's own tools make and run.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::{Captures, Regex};
use tempfile::TempDir;
use testkit::{as_server_user, give_to_server_user, is_root, run, skip};

use super::page::Page;
use crate::support::{Lab, Run, link_program, mounts_below};

/// Stands in for `sudo`, and for the systemd that a test may not use. The units are the package's.
const PRELUDE: &str = r#"
sudo() {
    if [[ $1 == -u ]]; then shift 2; $AS_SERVER_USER "$@"; else "$@"; fi
}
pbackup() {
    if [[ $1 == setup ]]; then set -- "$@" --unit-dir "$HOME/units"; fi
    command pbackup "$@"
}
systemctl() {
    for unit in "${@:3}"; do
        test -f "$UNITS/${unit/@*./@.}"
        if [[ $1 == enable && $unit == *.service ]]; then
            $AS_SERVER_USER $(sed -n 's|^ExecStart=/usr/bin/||; T; s/%i/main/; p' "$UNITS/${unit/@*./@.}") &>"$HOME/service.log" &
            echo $! >"$HOME/service.job"
        fi
    done
}
"#;

const CLUSTER_SETTINGS: &str = "\
ssl = off
listen_addresses = ''
fsync = off
shared_buffers = 16MB
add_include_dir = 'conf.d'
";

pub struct DebianHost {
    lab: Lab,
    bin: TempDir,
    /// Where its /mnt is, which may be another host's.
    mounts: PathBuf,
    /// It stands for the manual's 17.
    major: u32,
}

impl DebianHost {
    /// With only pbackup.
    pub fn bare() -> Self {
        let (lab, bin) = (Lab::new(), tempfile::tempdir_in("/var/tmp").unwrap());
        for folder in [
            "etc/postgresql",
            "var/lib",
            "var/log/postgresql",
            "var/tmp",
            "run",
            "home",
            "srv",
            "mnt",
        ] {
            fs::create_dir_all(lab.path(folder)).unwrap();
        }
        [bin.path(), &lab.path("")].iter().for_each(give_to_server_user);
        link_program(bin.path());
        Self { mounts: lab.path("mnt"), lab, bin, major: 17 }
    }

    /// With a running cluster, in which `shop` has 900 `orders`.
    pub fn with_shop() -> Option<Self> {
        let is_debians =
            |major: &u32| Path::new(&format!("/usr/lib/postgresql/{major}/bin/initdb")).exists();
        // The manual upgrades to 18, and gives files away.
        let Some(major) = (15..=17).find(is_debians).filter(|_| is_root()) else {
            skip("needs root, and Debian's PostgreSQL of 15 to 17");
            return None;
        };
        let mut host = Self::bare();
        host.major = major;
        host.install_postgres();
        host.ok("sudo -u postgres createdb shop");
        host.sql(
            "CREATE TABLE orders AS SELECT g AS id, g * 2 AS price FROM generate_series(1, 900) g",
        );
        Some(host)
    }

    /// The same after the manual's set-up, with a full backup and an incremental one.
    pub fn set_up() -> Option<Self> {
        let host = Self::with_shop()?;
        let mut page = Page::open(&host, "tasks/set-up.md");
        page.run_until("## 3.");
        page.run_exiting(3);
        page.run_until("## 5.");
        Some(host)
    }

    /// A host with an empty cluster, and with the mounts and the configuration of this one.
    pub fn second(&self) -> Self {
        let mut other = Self::bare();
        (other.major, other.mounts) = (self.major, self.mounts.clone());
        other.install_postgres();
        let configuration = fs::read_to_string(self.path("etc/pbackup.toml")).unwrap();
        let [ours, theirs] = [self, &other].map(|host| host.real("/var/lib/"));
        fs::write(other.path("etc/pbackup.toml"), configuration.replace(&ours, &theirs)).unwrap();
        other
    }

    /// What Debian's package does, but with a private socket and no TCP.
    pub fn install_postgres(&self) {
        fs::write(self.path("etc/createcluster.conf"), CLUSTER_SETTINGS).unwrap();
        self.ok("sudo -u postgres pg_createcluster --createclusterconf /etc/createcluster.conf -s $PGHOST -p 5432 \
                     -d /var/lib/postgresql/17/main -l /var/log/postgresql/postgresql-17-main.log \
                     -o external_pid_file=$PGHOST/main.pid 17 main -- --no-sync --wal-segsize=1 -A trust
                 sudo pg_ctlcluster 17 main start");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.lab.path(name)
    }

    /// `text` of the manual, with this host's paths and version.
    pub fn real(&self, text: &str) -> String {
        let version = Regex::new(r"(postgresql[/-]| )17([/-]| main)").unwrap();
        let text = version.replace_all(text, format!("${{1}}{}${{2}}", self.major));
        let paths = Regex::new(r"/usr/bin/pbackup|/mnt/|/etc/|/srv/|/var/(lib|log|tmp)").unwrap();
        let real = paths.replace_all(&text, |found: &Captures| match &found[0] {
            "/usr/bin/pbackup" => self.bin.path().join("pbackup").display().to_string(),
            "/mnt/" => format!("{}/", self.mounts.display()),
            path => self.path(&path[1..]).display().to_string(),
        });
        real.into()
    }

    /// `text` of a command, with the manual's paths.
    pub fn as_in_manual(&self, text: &str) -> String {
        let roots = [self.path(""), self.mounts.with_file_name("")];
        let text = roots
            .iter()
            .fold(text.into(), |text: String, it| text.replace(it.to_str().unwrap(), "/"));
        text.replace(" --config /etc/pbackup.toml", "")
    }

    /// Runs a script that has real paths. Its directory and its exported variables last until the next.
    pub fn shell(&self, mut bash: Command, script: &str) -> Run {
        let keeping = "cd ~; if [[ -f ~/state ]]; then source ~/state; fi; exec 2>&1";
        let kept = "{ export -p; echo \"cd '$PWD'\"; } >~/state";
        bash.args(["-eo", "pipefail", "-c", &[PRELUDE, keeping, script, kept].join("\n")]);
        let lowering = as_server_user("env");
        let lowering = [lowering.get_program()].into_iter().chain(lowering.get_args());
        bash.env_clear().current_dir("/").stdin(std::process::Stdio::null());
        bash.env("AS_SERVER_USER", Vec::from_iter(lowering).join(" ".as_ref()));
        bash.env("PATH", format!("{}:/usr/bin:/bin", self.bin.path().display()));
        bash.env("UNITS", concat!(env!("CARGO_MANIFEST_DIR"), "/units"));
        for (name, path) in [
            ("HOME", "home"),
            ("TMPDIR", "var/tmp"),
            ("PGHOST", "run"),
            ("PG_CLUSTER_CONF_ROOT", "etc/postgresql"),
            ("PBACKUP_CONFIG", "etc/pbackup.toml"),
        ] {
            bash.env(name, self.path(path));
        }
        Run::of(script, bash.output().unwrap())
    }

    /// Runs a script that has the manual's paths, and gives its output.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.shell(Command::new("bash"), &self.real(script)).exits(0).out.trim().into()
    }

    #[track_caller]
    pub fn sql(&self, statement: &str) -> String {
        self.ok(&format!(
            "sudo -u postgres psql -XAtq -v ON_ERROR_STOP=1 shop <<'END'\n{statement}\nEND"
        ))
    }

    /// Tells one state of `orders` from another.
    pub fn orders(&self) -> String {
        self.sql("SELECT count(*), sum(id * price) FROM orders")
    }

    /// The repository must give the orders that the server has now.
    #[track_caller]
    pub fn assert_restores_orders(&self) {
        self.sql("UPDATE orders SET price = price + 1 WHERE id = 1");
        self.ok("sudo -u postgres pbackup check --cluster main -d postgres");
        let query = "psql -XAt shop -c 'SELECT count(*), sum(id * price) FROM orders'";
        assert_eq!(
            self.ok(&format!("sudo pbackup open -q latest --cluster main -- {query}")),
            self.orders()
        );
    }

    pub fn set_mode(&self, path: &str, mode: u32) {
        fs::set_permissions(self.real(path), fs::Permissions::from_mode(mode)).unwrap();
    }
}

impl Drop for DebianHost {
    /// Ends all that its scripts have started.
    fn drop(&mut self) {
        let ending = "set +e
            if [[ -f ~/service.job ]]; then kill -KILL $(cat /proc/$(<~/service.job)/task/*/children ~/service.job); fi
            for lock in $(find ~/.. -name postmaster.pid); do
                server=$(head -n 1 $lock); kill -QUIT $server
                for _ in {1..600}; do [[ -f $lock ]] && kill -0 $server || break; sleep 0.05; done
            done";
        self.shell(Command::new("bash"), ending);
        for point in mounts_below(&self.path("")) {
            run(Command::new("umount").arg("--lazy").arg(point));
        }
    }
}

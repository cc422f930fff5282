//! The manual's recipes, on real Patroni and etcd.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Postgres, Scratch, as_server_user, give_to_server_user, run};

use crate::support::{Runner, Service, Site, free_port, program, wait_until};

/// One Patroni with its server. Dropping it stops both.
struct Member {
    process: Child,
    name: String,
    port: u16,
    home: PathBuf,
    psql: PathBuf,
}

struct Fleet {
    site: Site,
    patroni: PathBuf,
    etcd_port: u16,
    _etcd: Service,
}

/// The recipes under `heading`, as a file of Patroni's configuration.
fn recipe(heading: &str) -> &'static str {
    let section = include_str!("../../docs/reference/patroni.md")
        .split_once(&format!("## {heading}"))
        .unwrap()
        .1;
    section.split("```").nth(1).unwrap().trim_start_matches("yaml")
}

impl Fleet {
    fn start(postgres: &Postgres) -> Option<Self> {
        let (patroni, mut etcd) = (program("patroni")?, Command::new(program("etcd")?));
        let (etcd_port, peer) = (free_port(), format!("http://127.0.0.1:{}", free_port()));
        let url = format!("http://127.0.0.1:{etcd_port}");
        etcd.args([
            "--listen-client-urls",
            &url,
            "--advertise-client-urls",
            &url,
            "--listen-peer-urls",
            &peer,
        ]);
        etcd.args([
            "--initial-advertise-peer-urls",
            &peer,
            &format!("--initial-cluster=default={peer}"),
        ]);
        let is_up = || std::net::TcpStream::connect(("127.0.0.1", etcd_port)).is_ok();
        let _etcd = Service::start(Scratch::new(), etcd.env_clear(), is_up);
        let site = Site::without_repository(postgres);
        site.source.stop();
        Some(Self { site, patroni, etcd_port, _etcd })
    }

    /// Patroni joins the files of a directory.
    fn member(&self, scope: &str, name: &str, headings: &[&str]) -> Member {
        let (home, port, api) = (self.site.lab.path(name), free_port(), free_port());
        let (bindir, root) = (self.site.source.postgres().bindir(), home.display());
        let own = format!(
            "scope: {scope}\nname: {name}\netcd3: {{host: '127.0.0.1:{}'}}
restapi: {{listen: '127.0.0.1:{api}', connect_address: '127.0.0.1:{api}'}}
watchdog: {{mode: 'off'}}
bootstrap: {{dcs: {{loop_wait: 1, ttl: 120, retry_timeout: 50}}}}
postgresql:
  listen: 127.0.0.1:{port}
  connect_address: 127.0.0.1:{port}
  data_dir: {root}/data
  bin_dir: {}
  pgpass: {root}/pgpass
  authentication: {{superuser: {{username: postgres}}, replication: {{username: postgres}}}}
  parameters: {{unix_socket_directories: {root}, fsync: 'off', shared_buffers: 16MB}}",
            self.etcd_port,
            bindir.display()
        );
        let command = |start: &str| {
            format!(
                "{} {start} --config {}",
                self.site.program().display(),
                self.site.lab.path("pbackup.toml").display()
            )
        };
        let ours = |text: &str| {
            let text =
                ["wal-push", "wal-get", "restore"].iter().fold(text.to_owned(), |text, it| {
                    text.replace(&format!("/usr/bin/pbackup {it}"), &command(it))
                });
            // Only then does the test see a restore that fails.
            text.replace("/var/lib/postgresql", &root.to_string()).replace(", basebackup]", "]")
        };
        fs::create_dir_all(home.join("config")).unwrap();
        for (index, text) in headings.iter().map(|it| ours(recipe(it))).chain([own]).enumerate() {
            fs::write(home.join(format!("config/{index}.yml")), text).unwrap();
        }
        give_to_server_user(&home);
        let log = fs::File::create(home.join("log")).unwrap();
        let mut patroni = as_server_user(&self.patroni);
        patroni
            .arg(home.join("config"))
            .current_dir(&home)
            .env_clear()
            .env("TMPDIR", &home)
            .env("PATH", "/usr/bin:/bin");
        let process = patroni
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        Member { process, name: name.into(), port, home, psql: bindir.join("psql") }
    }

    fn control(&self, through: &Member, words: &str) -> bool {
        let mut command = Command::new(self.patroni.with_file_name("patronictl"));
        command.env_clear().arg("-c").arg(through.home.join("config")).args(words.split(' '));
        String::from_utf8_lossy(&command.output().unwrap().stdout).contains("Success")
    }
}

impl Member {
    fn sql(&self, statements: &str) -> Option<String> {
        let mut psql = Command::new(&self.psql);
        psql.env_clear().args([
            "-XAtq",
            "-h",
            "127.0.0.1",
            "-U",
            "postgres",
            "-p",
            &self.port.to_string(),
            "-c",
            statements,
        ]);
        let output = psql.output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
    }

    #[track_caller]
    fn wait_for(&self, query: &str, answer: &str) {
        wait_until(|| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            self.sql(query).is_some_and(|it| it == answer)
        });
    }

    fn commit(&self, note: &str) {
        self.wait_for("SELECT pg_is_in_recovery()", "f");
        self.sql(&format!("CREATE TABLE IF NOT EXISTS log (n serial, note text); INSERT INTO log (note) VALUES ('{note}')")).unwrap();
    }

    fn has_notes(&self, notes: &str) {
        self.wait_for("SELECT string_agg(note, ' ' ORDER BY n) FROM log", notes);
    }

    fn line(&self, command: &str) -> String {
        format!(
            "{command} {}/data -U postgres --config pbackup.toml --cluster main",
            self.home.display()
        )
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        kill(Pid::from_raw(self.process.id() as i32), Signal::SIGTERM).unwrap();
        self.process.wait().unwrap();
        if std::thread::panicking() {
            eprintln!(
                "{}:\n{}",
                self.name,
                run(Command::new("tail").arg("-60").arg(self.home.join("log")))
            );
        }
    }
}

#[test]
fn replicas_come_from_a_backup_a_switchover_keeps_the_chain_and_a_cluster_is_bootstrapped_again() {
    let Some(fleet) = Postgres::since(17).into_iter().next().and_then(|it| Fleet::start(&it))
    else {
        return;
    };
    let (site, usual) = (&fleet.site, ["Archiving", "Making replicas"]);
    let one = fleet.member("first", "one", &usual);
    one.commit("one");
    site.ok("init a/pg");
    // As in Patroni's first seconds, before it has saved its cache.
    let (cache, aside) = (one.home.join("data/patroni.dynamic.json"), one.home.join("aside"));
    wait_until(|| fs::rename(&cache, &aside).is_ok());
    site.run(&one.line("setup --repo a/pg"))
        .exits(3)
        .says("patronictl edit-config --force -p 'summarize_wal=");
    assert!(!fs::read_to_string(one.home.join("data/postgresql.auto.conf")).unwrap().contains('='));
    fs::rename(aside, cache).unwrap();
    one.commit("two");

    let two = fleet.member("first", "two", &usual);
    two.has_notes("one two");
    assert!(
        fs::read_to_string(two.home.join("log"))
            .unwrap()
            .contains("replica has been created using pbackup")
    );
    wait_until(|| fleet.control(&one, "switchover --candidate two --force"));
    two.commit("three");
    one.has_notes("one two three");
    assert_eq!(site.json(&two.line("take"))["incremental"], true);
    two.commit("four");
    one.has_notes("one two three four");
    site.ok(&format!("check -h 127.0.0.1 -p {} -U postgres", two.port));
    drop((one, two));

    let three = fleet.member("second", "three", &["Archiving", "Making replicas", "Bootstrapping"]);
    three.commit("five");
    let four = fleet.member("second", "four", &usual);
    four.has_notes("one two three four five");
    assert_eq!(site.ok(&format!("check -h 127.0.0.1 -p {} -U postgres", three.port)).log, "");
}

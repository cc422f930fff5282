//! What only an SFTP server has: host keys, syncing, a disk that fills, and users of its own.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use testkit::{give_to_server_user, run};

use super::{assert_restores, lab_with};
use crate::support::{Mount, Runner, SshServer, wait_until};

#[test]
fn a_host_key_that_is_unknown_or_changed_is_an_error_whatever_the_configuration_says() {
    let Some(server) = SshServer::start("") else { return };
    let (mut lab, root) = (lab_with(Vec::new()), SshServer::address(&server.directory()));
    run(Command::new("ssh-keygen")
        .args(["-q", "-t", "ed25519", "-N", "", "-f"])
        .arg(lab.path("other")));
    fs::write(
        lab.path("changed"),
        format!("server {}", fs::read_to_string(lab.path("other.pub")).unwrap()),
    )
    .unwrap();
    let home = lab.path("").display().to_string();
    for (first, said) in [
        (format!("StrictHostKeyChecking no\nUserKnownHostsFile {home}/none"), "is not known"),
        (
            format!("StrictHostKeyChecking no\nUserKnownHostsFile {home}/changed"),
            "is not the known one",
        ),
        (format!("IdentityFile {home}/other"), "refuses this user's keys"),
        ("NoSuchOption yes".into(), "ssh's configuration"),
    ] {
        lab.environment = server.environment(server.port, &first);
        lab.run(&format!("take source -o {root}/a")).fails(said).says(&root);
    }
    assert!(!lab.has("none") && fs::read_dir(server.directory()).unwrap().next().is_none());
    lab.environment.push(("PATH", "/nowhere".into()));
    lab.run(&format!("info {root}/a")).fails("could not run ssh");

    lab.environment = server.environment(1, "User nobody-at-all");
    let user = run(testkit::as_server_user("id").arg("-un"));
    let address = root.replace("//server", &format!("//{}@server:{}", user.trim(), server.port));
    run(lab.command("take source -o").arg(format!("{address}/a")));
    let mode =
        |name| fs::metadata(server.directory().join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("a"), mode("a/pbackup.json")), (0o700, 0o600));
}

#[test]
fn exit_0_means_that_the_server_has_synced() {
    let Some((server, mount)) = SshServer::start("").zip(Mount::new("xfs", 400)) else { return };
    let lab = lab_with(server.environment(server.port, ""));
    give_to_server_user(&mount.path);
    let repo = SshServer::address(&mount.path.join("new/pg"));
    lab.ok(&format!("init {repo}"));
    lab.ok(&format!("take source --repo {repo}"));
    mount.cut_power();
    lab.ok(&format!("verify --repo {repo}"));
    assert_restores(&lab, &format!("latest --repo {repo}"));

    let Some(careless) = SshServer::start("-P fsync") else { return };
    let (lab, root) = (
        lab_with(careless.environment(careless.port, "")),
        SshServer::address(&careless.directory()),
    );
    lab.run(&format!("take source -o {root}")).fails("fsync=off");
    lab.ok(&format!("take source -o {root} --storage {root},fsync=off"));
}

#[test]
fn a_server_that_fills_up_leaves_the_rest_to_the_other_destinations() {
    let Some((server, mount)) = SshServer::start("").zip(Mount::new("ext4", 24)) else { return };
    let lab = lab_with(server.environment(server.port, ""));
    give_to_server_user(&mount.path);
    fs::write(lab.path("source/larger"), crate::support::noise(8, 100 << 20)).unwrap();
    let small = SshServer::address(&mount.path.join("a"));
    lab.run(&format!("take source -o {small}")).fails("no room is left");
    assert!(!mount.path.join("a").exists());
    let roomy = SshServer::address(&server.directory());
    let taken = lab.run(&format!("take source -o {small} -o {roomy} --json")).json();
    assert_eq!(taken["destinations"][0]["filled_up"], true, "{taken}");
    assert_restores(&lab, &roomy);
}

#[test]
fn a_command_on_the_server_and_one_by_sftp_keep_each_other_out() {
    let Some(server) = SshServer::start("") else { return };
    let (lab, home) =
        (lab_with(server.environment(server.port, "")), server.directory().join("pg"));
    let places = [SshServer::address(&home), home.display().to_string()];
    lab.ok(&format!("init {}", places[0]));
    for (taker, expirer) in [(&places[0], &places[1]), (&places[1], &places[0])] {
        let before = fs::read_dir(home.join("backups")).unwrap().count();
        let mut slow =
            lab.command(&format!("take source --repo {taker} -r 100k -q")).spawn().unwrap();
        wait_until(|| fs::read_dir(home.join("backups")).unwrap().count() > before);
        let expire = format!("expire --repo {expirer} --keep-full 1 --wait 0");
        lab.run(&expire).fails("another");
        slow.kill().and_then(|()| slow.wait()).unwrap();
        assert_eq!(lab.json(&expire)["debris"].as_array().unwrap().len(), 1);
    }

    // A link in a backup is removed, and what it leads to is not.
    let id = lab.json(&format!("take source --exclude large --repo {}", places[0]))["id"].clone();
    fs::create_dir(server.directory().join("precious")).unwrap();
    fs::write(server.directory().join("precious/file"), "x").unwrap();
    give_to_server_user(server.directory().join("precious"));
    symlink(
        server.directory().join("precious"),
        home.join("backups").join(id.as_str().unwrap()).join("link"),
    )
    .unwrap();
    lab.ok(&format!("take source --exclude large --repo {}", places[0]));
    assert_eq!(lab.json(&format!("expire --repo {} --keep-full 1", places[0]))["removed"][0], id);
    assert!(
        server.directory().join("precious/file").exists()
            && fs::read_dir(home.join("backups")).unwrap().count() == 1
    );
}

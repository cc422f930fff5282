//! Whether the `archive_command` in a backup still fits its repository, whose members and keys
//! may have changed since.

use std::collections::BTreeSet;
use std::path::PathBuf;

use blockio::is_object;
use store::internal::{Provenance, is_encrypted_to};
use store::repository::{ListedBackup, Repository, RepositoryError};

use super::Preparation;
use crate::context::NamedCluster;
use crate::{Task, Warning, WarningCode};

/// They run a program on this host, with our paths.
const LOCAL_LAUNCHERS: [&str; 12] = [
    "chrt", "env", "envdir", "exec", "flock", "ionice", "nice", "nohup", "sudo", "taskset", "time",
    "timeout",
];
/// They do not, even behind one of those.
const REMOTE_LAUNCHERS: [&str; 10] =
    ["chroot", "docker", "incus", "kubectl", "lxc", "nerdctl", "nsenter", "oc", "podman", "ssh"];
const CONFIGURATION_BYTES_MAX: usize = 1 << 20;
const ADVICE: &str = "give the one that production had last with --set archive_command=…";

/// What an `archive_command` tells `wal-push`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct PushCommand {
    /// Empty if only the server's shell can tell them, or if they may be another host's.
    pub members: Vec<PathBuf>,
    /// Absent for the same reason.
    recipients: Option<Vec<String>>,
    /// The entry of the configuration that has the rest.
    pub cluster: Option<String>,
    /// The file with that entry, if the command names one.
    pub config: Option<PathBuf>,
    may_run_elsewhere: bool,
}

impl PushCommand {
    /// One for each time that `command` runs `wal-push`.
    pub fn all_in(command: &str) -> Vec<Self> {
        let words = shlex::split(command).unwrap_or_default();
        let steps = words.split(|word| ["&&", "||", ";", "|"].contains(&word.as_str()));
        steps.filter(|step| step.iter().any(|word| word == "wal-push")).map(Self::of).collect()
    }

    fn of(words: &[String]) -> Self {
        let is_literal = |value: &str| !value.contains(['$', '`', '%', ';', '~']);
        let values = |flag: &str| {
            let apart = words.windows(2).filter(|pair| pair[0] == flag).map(|pair| &*pair[1]);
            let joined = words.iter().filter_map(|word| word.strip_prefix(flag)?.strip_prefix('='));
            let values = apart.chain(joined).map(|it| is_literal(it).then(|| it.to_owned()));
            values.collect::<Option<Vec<_>>>()
        };
        let variable = words.iter().rev().find_map(|it| it.strip_prefix("PBACKUP_CLUSTER="));
        let cluster =
            values("--cluster").and_then(|mut all| all.pop()).or(variable.map(Into::into));
        let may_hide_flags =
            cluster.is_some() || words.iter().any(|word| word.starts_with(['$', '`']));
        let mut named = values("--repo");
        if !may_hide_flags && let Some(named) = named.as_mut().filter(|it| it.is_empty()) {
            let variable = words.iter().rev().find_map(|it| it.strip_prefix("PBACKUP_REPO="));
            named.extend(variable.filter(|it| is_literal(it)).map(str::to_owned));
        }
        let mut members: Vec<_> = named.into_iter().flatten().map(PathBuf::from).collect();
        let is_local = !may_run_elsewhere(words);
        if !members.iter().all(|member| is_local && member.is_absolute() || is_object(member)) {
            members.clear();
        }
        let recipients = values("--encrypt-to").filter(|it| !it.is_empty() || !may_hide_flags);
        let variable = words.iter().rev().find_map(|it| it.strip_prefix("PBACKUP_CONFIG="));
        let config = values("--config").and_then(|mut all| all.pop()).or(variable.map(Into::into));
        let may_run_elsewhere = cluster.is_some()
            && (!is_local || config.is_none() && words.iter().any(|it| it.contains(['$', '`'])));
        Self { members, recipients, cluster, config: config.map(Into::into), may_run_elsewhere }
    }

    /// The configuration that it would read, if this host's lacks its cluster or is not there.
    pub fn lost_configuration(&self, task: &Task) -> Option<PathBuf> {
        let name = self.cluster.as_ref().filter(|_| !self.may_run_elsewhere)?;
        let file = self.config.clone().unwrap_or(NamedCluster::USUAL_FILE.into());
        let text = blockio::if_exists(task.disk.read(&file, CONFIGURATION_BYTES_MAX)).ok()?;
        // One that has a typo is to be mended.
        let document =
            toml_edit::Document::parse(String::from_utf8(text.unwrap_or_default()).ok()?).ok()?;
        let has_it = document.get("cluster").is_some_and(|all| all.get(name).is_some());
        (file.is_absolute() && !has_it).then_some(file)
    }
}

/// Whether pbackup is started by something that may give it other paths than ours.
fn may_run_elsewhere(words: &[String]) -> bool {
    let before = words.iter().take_while(|word| *word != "wal-push");
    let names: Vec<_> =
        before.filter(|it| !it.contains('=')).filter_map(|it| it.rsplit('/').next()).collect();
    let Some(program) = names.iter().rposition(|name| *name == "pbackup") else { return false };
    let launch = &names[..program];
    launch.first().is_some_and(|first| *first != "pbackup" && !LOCAL_LAUNCHERS.contains(first))
        || launch.iter().any(|name| REMOTE_LAUNCHERS.contains(name))
}

/// For a server that is to archive with `command`.
pub(super) fn misfit(command: &str, job: &Preparation<'_>) -> Option<Warning> {
    PushCommand::all_in(command).iter().find_map(|push| {
        // The server may get our own through its environment.
        let is_ours = push.config.is_none() && std::env::var_os("PBACKUP_CONFIG").is_some();
        if let Some(file) = push.lost_configuration(job.task).filter(|_| !is_ours) {
            let text = message!("archive_command needs its cluster in {file:?}, which this host lacks\nhint: Put that file back, or run `pbackup setup` once the server has started.");
            return Some(Warning::new(WarningCode::NotArchiving, text));
        }
        let first = push.members.first();
        let is_ours = |it: &&Repository| match first {
            Some(_) => push.members.iter().all(|path| it.present().any(|it| it == path)),
            // One without WAL has only ever had backups.
            None => it.archive().list().is_ok_and(|files| !files.is_empty()),
        };
        if let Some(repository) = job.repository.filter(is_ours) {
            return other_key(push, repository, job);
        }
        // The server may have credentials that we lack.
        first.filter(|_| !push.members.iter().any(|member| is_object(member)))?;
        let text = match Repository::open(&job.task.disk, &push.members, &[]) {
            Ok(named) => return other_key(push, &named.with_keys(&job.task.keys), job),
            Err(store::Error::Repository(RepositoryError::NotFound { path, why })) => message!("archive_command names the repository {path:?}, which this host lacks: {why}\nhint: Mount it, or {ADVICE}"
            ),
            Err(error) if error.is_trouble() => return None,
            Err(error) => message!("archive_command would fail: {error}\nhint: To replace the command, {ADVICE}"),
        };
        Some(Warning::new(WarningCode::NotArchiving, text))
    })
}

fn other_key(
    push: &PushCommand,
    repository: &Repository,
    job: &Preparation<'_>,
) -> Option<Warning> {
    let recipients = push.recipients.as_ref()?;
    repository.is_encrypted().ok().filter(|is_encrypted| *is_encrypted)?;
    let Some(first) = recipients.first() else {
        let text = message!(
            "the repository is encrypted, and archive_command lacks --encrypt-to\ndetail: The command would fail.\nhint: To replace it, {ADVICE}"
        );
        return Some(Warning::new(WarningCode::NotArchiving, text));
    };
    let text = message!(
        "archive_command encrypts to {first}, and the repository has moved on to other keys\nhint: To replace the command, {ADVICE}"
    );
    has_moved_on(recipients, repository, job)?
        .then(|| Warning::new(WarningCode::OldKeyNeeded, text))
}

/// An age file does not name its keys. So the newest segment tells only of those whose secret half
/// we have, and the newest backup tells of the rest.
fn has_moved_on(
    recipients: &[String],
    repository: &Repository,
    job: &Preparation<'_>,
) -> Option<bool> {
    let files = repository.archive().list().ok()?;
    let segments = files.values().flatten().filter(|it| it.is_encrypted && it.name.is_segment());
    let last = segments.max_by_key(|copy| (copy.facts.finished, &copy.name));
    let fits = |recipient| is_encrypted_to(repository, last?, std::slice::from_ref(recipient));
    let mut unknown = Vec::new();
    for recipient in recipients {
        match fits(recipient) {
            Some(true) => {}
            Some(false) => return Some(true),
            None => unknown.push(recipient),
        }
    }
    let order = |listed: &&ListedBackup| {
        Provenance::of(&listed.record).and_then(|it| it.order).unwrap_or(listed.started())
    };
    let inventory = repository.inventory().ok()?;
    let newest =
        BTreeSet::from_iter(&inventory.backups.iter().max_by_key(order)?.record.recipients);
    // WAL may have had keys of its own all along.
    let were_alike =
        BTreeSet::from_iter(&job.backup.record()?.recipients) == BTreeSet::from_iter(recipients);
    Some(were_alike && unknown.iter().any(|recipient| !newest.contains(recipient)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_read_as_far_as_no_shell_is_needed() {
        let push = |members: &[&str], recipients: Option<&[&str]>| PushCommand {
            members: members.iter().map(PathBuf::from).collect(),
            recipients: recipients.map(|all| all.iter().map(|it| it.to_string()).collect()),
            ..PushCommand::default()
        };
        for (command, wanted) in [
            ("cp %p /wal/%f", vec![]),
            (
                "p wal-push --repo '/a b' --repo=s3://c %p",
                vec![push(&["/a b", "s3://c"], Some(&[]))],
            ),
            ("p wal-push --repo $R --encrypt-to $K %p", vec![push(&[], None)]),
            ("PBACKUP_REPO=/a nice pbackup wal-push %p", vec![push(&["/a"], Some(&[]))]),
            ("PBACKUP_REPO=/a p wal-push --repo /b %p", vec![push(&["/b"], Some(&[]))]),
            ("PBACKUP_REPO=~/a p wal-push %p", vec![push(&[], Some(&[]))]),
            ("ssh host /bin/pbackup wal-push --repo /a %p", vec![push(&[], Some(&[]))]),
            ("timeout 9 ssh h pbackup wal-push --repo /a %p", vec![push(&[], Some(&[]))]),
            ("sudo -n docker exec c pbackup wal-push --repo /a %p", vec![push(&[], Some(&[]))]),
            ("sudo -u b flock /l pbackup wal-push --repo /a %p", vec![push(&["/a"], Some(&[]))]),
            ("sudo -u pbackup ssh -T h pbackup wal-push --repo /a %p", vec![push(&[], Some(&[]))]),
            ("flock -w 5 /l pbackup wal-push --repo /a %p", vec![push(&["/a"], Some(&[]))]),
            (
                "p wal-push --cluster main %p",
                vec![PushCommand { cluster: Some("main".into()), ..push(&[], None) }],
            ),
            ("p wal-push --repo /a $FLAGS %p", vec![push(&["/a"], None)]),
            (
                "p --repo /a wal-push %p && p wal-push --repo b --encrypt-to k %p",
                vec![push(&["/a"], Some(&[])), push(&[], Some(&["k"]))],
            ),
        ] {
            assert_eq!(PushCommand::all_in(command), wanted, "{command}");
        }
    }
}

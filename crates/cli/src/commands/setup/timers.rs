//! The timers of one cluster. The package has their units as templates, and any other host gets
//! the same for this cluster alone.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use engine::internal::quoted;
use engine::{Context, Result, error, fail};
use nix::unistd::geteuid;

use super::account::Account;
use crate::ui::units;

/// Each job, with its service, its timer, and the same time for cron.
const JOBS: [(&str, &str, &str, &str); 2] = [
    (
        "backup",
        include_str!("../../../units/pbackup-backup@.service"),
        include_str!("../../../units/pbackup-backup@.timer"),
        "0 1 * * *",
    ),
    (
        "check",
        include_str!("../../../units/pbackup-check@.service"),
        include_str!("../../../units/pbackup-check@.timer"),
        "30 * * * *",
    ),
];
const PACKAGED: &str = "/usr/lib/systemd/system";
const LOCAL: &str = "/etc/systemd/system";
/// It is there only under systemd.
const RUNNING: &str = "/run/systemd/system";

#[derive(Default)]
pub struct TimerPlan {
    /// One that is there stays, since the user may have changed it.
    files: Vec<(PathBuf, String)>,
    to_enable: Vec<String>,
    by_hand: Option<(String, Vec<String>)>,
}

/// It becomes a part of each unit's name.
pub fn check_name(name: &str) -> Result<()> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if !(name.len() <= 100
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(is_allowed))
    {
        fail!(
            Usage,
            "{name:?} is no name for a cluster\nhint: Use letters, digits, dots, hyphens and underscores."
        );
    }
    Ok(())
}

impl TimerPlan {
    /// `flags` name the cluster.
    pub fn new(
        name: &str,
        flags: &[OsString],
        given: Option<&Path>,
        account: &Account,
        context: &Context,
    ) -> Result<Self> {
        let (mut plan, program) = (Self::default(), context.program.as_os_str());
        let timers = JOBS.map(|(job, ..)| format!("pbackup-{job}@{name}.timer"));
        let is_enabled =
            |timer: &&String| Path::new(LOCAL).join("timers.target.wants").join(timer).is_symlink();
        let lacking =
            Vec::from_iter(timers.iter().filter(|it| given.is_some() || !is_enabled(it)).cloned());
        if lacking.is_empty() {
            return Ok(plan);
        }
        if given.is_none() && !(geteuid().is_root() && Path::new(RUNNING).is_dir()) {
            let word = |word: &[u8]| String::from_utf8_lossy(&quoted(word)).replace('%', "\\%");
            let flags =
                Vec::from_iter(flags.iter().map(|it| word(it.as_encoded_bytes()))).join(" ");
            let line =
                |command| format!("{} {command} -q {flags}", word(program.as_encoded_bytes()));
            let text = format!(
                "No timer was made, since that takes root and systemd. Put these lines into the crontab of {}:",
                account.name
            );
            let lines = vec![
                format!("{} {} && {}", JOBS[0].3, line("take"), line("expire")),
                format!("{} {}", JOBS[1].3, line("check")),
            ];
            return Ok(Self { by_hand: Some((text, lines)), ..plan });
        }
        let own_flags = Vec::from_iter(
            flags[..flags.len() - 1].iter().map(|it| for_systemd(&it.to_string_lossy())),
        )
        .join(" ");
        for (job, service, timer, _) in JOBS {
            for (kind, template) in [("service", service), ("timer", timer)] {
                let text = template
                    .replace("User=postgres", &format!("User={}", account.name.replace('%', "%%")))
                    .replace("--cluster", &own_flags)
                    .replace(
                        "=/usr/bin/pbackup",
                        &format!("={}", for_systemd(&program.to_string_lossy()).replace("$$", "$")),
                    );
                let is_packaged = text == template
                    && Path::new(PACKAGED).join(format!("pbackup-{job}@.{kind}")).exists();
                let path = std::path::absolute(given.unwrap_or(LOCAL.as_ref()))?
                    .join(format!("pbackup-{job}@{name}.{kind}"));
                plan.files.extend(
                    (!path.exists() && (given.is_some() || !is_packaged)).then_some((path, text)),
                );
            }
        }
        match given {
            None => plan.to_enable = lacking,
            Some(_) => {
                plan.by_hand = Some((
                    "The timers are not enabled. Once systemd has their units, run:".into(),
                    vec![format!("systemctl enable --now {}", timers.join(" "))],
                ))
            }
        }
        Ok(plan)
    }

    pub fn changes(&self) -> Vec<String> {
        let files = self.files.iter().map(|(path, _)| format!("write {}", units::path(path)));
        files.chain(self.to_enable.iter().map(|timer| format!("enable {timer}"))).collect()
    }

    pub fn next_step(&self) -> Option<(String, Vec<String>)> {
        self.by_hand.clone()
    }

    pub fn install(&self) -> Result<()> {
        for (path, text) in &self.files {
            let written = fs::create_dir_all(path.parent().unwrap_or(path))
                .and_then(|()| fs::write(path, text));
            let written =
                written.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o644)));
            written.map_err(|why| error!(Io, "could not write {path:?}: {why}"))?;
        }
        if self.to_enable.is_empty() {
            return Ok(());
        }
        let output =
            Command::new("systemctl").args(["enable", "--now"]).args(&self.to_enable).output();
        let output = output.map_err(|why| error!(Io, "could not run systemctl: {why}"))?;
        if !output.status.success() {
            fail!(
                Refused,
                "could not enable the timers: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
        }
        Ok(())
    }
}

/// One word of `ExecStart`.
fn for_systemd(word: &str) -> String {
    if word.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter)) {
        return word.into();
    }
    let escaped = word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("\"{}\"", escaped.replace('%', "%%").replace('$', "$$"))
}

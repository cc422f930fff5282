//! Each test tells a short story in a [`World`], and has a table of commands with their answers.
//!
//! | Command | Answer |
//! |---|---|
//! | `restore BACKUP [FLAGS]` | `BACKUP along TIMELINE: ROWS`, then the warnings that exit 3 |
//! | `check` | `passes`, or the problems |
//! | `windows` | `BACKUP along TIMELINE` for each |
//! | `expire [FLAGS] [BACKUP…]` | `keeps BACKUP…`. Later rows see what is left. |
//!
//! A refusal is the name of its error.

mod branches;
mod health;
mod retention;
mod targets;

use std::fmt::Debug;
use std::time::Duration;

use postgres::Timeline;
use store::repository::Selector;

use super::world::{DB, LATEST, Restored, ServerIndex, Take, World};
use super::{BackupFacts, BranchName, RecoveryRequest, RetentionRules, Target, TargetTimeline};
use crate::refusal::Refusal;
use crate::{Error, Result};

const INCREMENTAL: Take = Take { is_incremental: true, ..Take::FULL };
const STOPPED: Take = Take { is_stopped: true, ..Take::FULL };
const WITHOUT_WAL: Take = Take { lacks_wal: true, ..Take::FULL };

/// With the backup `base`, and after it these rows in the archive.
fn production(rows: &[u32]) -> World {
    let mut world = World::new();
    world.take(DB, "base");
    rows.iter().for_each(|row| world.publish(DB, *row));
    world
}

impl World {
    #[track_caller]
    fn expect(&self, table: &[(&str, &str)]) {
        let mut world = self.clone();
        for (command, wanted) in table {
            assert_eq!(world.answer(command).unwrap_or_else(refusal), *wanted, "{command}");
        }
    }

    fn answer(&mut self, command: &str) -> Result<String> {
        let (name, arguments) = command.split_once(' ').unwrap_or((command, ""));
        if name == "expire" {
            self.expire(arguments)?;
        }
        let planner = self.repository.planner();
        Ok(match name {
            "restore" => self.restore(arguments)?.to_string(),
            "check" => match &planner.problems(self.now)[..] {
                [] => "passes".into(),
                problems => Vec::from_iter(problems.iter().map(variant)).join(", "),
            },
            "windows" => {
                let windows = planner.windows().into_iter();
                let lines =
                    windows.map(|it| format!("{} along {}", planner[it.backup].id, it.timeline));
                Vec::from_iter(lines).join(", ")
            }
            "expire" => {
                let ids = self.repository.facts.backups.iter().map(|it| it.id.as_str());
                format!("keeps {}", Vec::from_iter(ids).join(" "))
            }
            _ => panic!("{name} is no command"),
        })
    }

    fn restore(&self, arguments: &str) -> Result<Restored> {
        let mut words = arguments.split(' ');
        let mut request =
            RecoveryRequest { selector: Selector::parse(words.next().unwrap()), ..LATEST };
        let mut target = None;
        for word in words {
            match word.split_once('=').unwrap_or((word, "")) {
                ("--time", time) => target = Some(Target::Time(time.parse().unwrap())),
                ("--lsn", lsn) => target = Some(Target::Lsn(lsn.parse().unwrap())),
                ("--xid", xid) => target = Some(Target::Xid(xid.parse().unwrap())),
                ("--name", name) => target = Some(Target::Name(name.into())),
                ("--immediate", _) => target = Some(Target::Immediate),
                ("--exclusive", _) => request.is_exclusive = true,
                ("--standby", _) => request.is_standby = true,
                ("--timeline", "current") => request.timeline = Some(TargetTimeline::Current),
                ("--timeline", number) => {
                    request.timeline =
                        Some(TargetTimeline::Number(Timeline(number.parse().unwrap())))
                }
                _ => panic!("{word} is no flag"),
            }
        }
        self.repository.restore(&RecoveryRequest { target: target.as_ref(), ..request })
    }

    fn expire(&mut self, arguments: &str) -> Result<()> {
        let mut rules = RetentionRules::default();
        for word in arguments.split_whitespace() {
            match word.split_once('=').unwrap_or((word, "")) {
                ("--keep-full", count) => rules.keep_full = count.parse().ok(),
                ("--keep-within", seconds) => {
                    rules.keep_within = seconds.parse().ok().map(Duration::from_secs)
                }
                ("--broken", _) => rules.removes_broken = true,
                ("--timeline", name) => self.repository.give_up(&match name.parse() {
                    Ok(number) => BranchName::Timeline(Timeline(number)),
                    Err(_) => BranchName::Backup(name.into()),
                })?,
                _ => rules.named.push(word.into()),
            }
        }
        self.repository.expire(&rules, self.now + self.client_error)
    }

    /// A new primary that archives.
    fn recover(&mut self, arguments: &str) -> ServerIndex {
        self.start(self.restore(arguments).unwrap(), true)
    }

    /// A new primary that does not.
    fn copy(&mut self, arguments: &str) -> ServerIndex {
        self.start(self.restore(arguments).unwrap(), false)
    }

    /// A failover, or a rehearsal if `primary` goes on.
    fn promote_standby_of(&mut self, primary: ServerIndex) -> ServerIndex {
        let standby = self.standby_of(primary);
        self.promote(standby);
        standby
    }

    fn backup(&mut self, name: &str) -> &mut BackupFacts {
        self.repository.facts.backups.iter_mut().find(|it| it.id.as_str() == name).unwrap()
    }

    fn parent_of(&mut self, name: &str) -> Option<&str> {
        let parent = self.backup(name).parent?;
        Some(self.repository.facts.backups[parent.0].id.as_str())
    }

    /// Removes the archived file that holds the commit of `row`.
    fn lose_row(&mut self, row: u32) {
        let mut files = self.repository.files.iter();
        let lost = *files.find(|(_, log)| log.iter().any(|it| it.row() == Some(row))).unwrap().0;
        self.repository.remove_files(|file| file == lost);
    }

    /// Takes away the key of each file that is archived by now.
    fn lock_archive(&mut self) {
        self.repository.locked = self.repository.files.keys().copied().collect();
    }
}

fn refusal(error: Error) -> String {
    match error.cause() {
        Some(store::Error::Repository(error)) => variant(error),
        _ => variant(error.cause::<Refusal>().unwrap()),
    }
}

fn variant(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}

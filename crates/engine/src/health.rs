//! What metadata alone shows to be wrong with a repository.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use crate::history::Problem;
use crate::survey::Survey;
use crate::{ErrorKind, Message, Result, units};

/// For a file that is on its way to reach its other members.
const PUSH_PATIENCE: Duration = Duration::from_secs(3);

/// The WAL that a member has missed while it was away.
pub fn holes(survey: &Survey<'_>) -> Result<Vec<Message>> {
    let (archive, members) = (survey.repository.archive(), survey.repository.present().count());
    let thin: Vec<_> = survey.files().iter().filter(|(_, copies)| copies.len() < members).collect();
    if thin.is_empty() {
        return Ok(Vec::new());
    }
    survey.task.stop.sleep(PUSH_PATIENCE)?;
    let (files, mut lacking) = (archive.list()?, BTreeMap::<_, u64>::new());
    for copies in thin.iter().filter_map(|(name, _)| files.get(name)) {
        for member in archive.members_without(copies) {
            *lacking.entry(member).or_default() += 1;
        }
    }
    let describe = |(member, count)| {
        message!(
            "{member:?} lacks {} that another member has\nhint: To copy them there, run `pbackup check --mend`.",
            units::count(count, "WAL file")
        )
    };
    Ok(lacking.into_iter().map(describe).collect())
}

/// The files that no member has, and that a recovery needs.
pub fn gaps(survey: &mut Survey<'_>) -> Result<Vec<Message>> {
    let found =
        survey.settle(|it| Ok(it.problems(Timestamp::now())), |it, _| it.newest_of_each())?;
    Ok(found.into_iter().filter(|it| matches!(it, Problem::Gap(..))).map(Message::of).collect())
}

/// Absent members, and all that stands between the rest and a restore of the latest commit.
#[derive(Default)]
pub struct Health {
    pub problems: Vec<Message>,
    /// What could not be read, and may be whole.
    pub troubles: Vec<Message>,
    /// That the newest backup has them. They are as the source had them.
    pub damaged_pages: Vec<Message>,
}

impl Health {
    pub fn of(survey: &mut Survey<'_>) -> Result<Self> {
        let now = Timestamp::now();
        let found =
            survey.settle(|planner| Ok(planner.problems(now)), |it, _| it.newest_of_each())?;
        let mut health = Self::default();
        health.problems.extend(survey.repository.absences().map(Message::of));
        let has_absence = !health.problems.is_empty();
        let histories = survey.unreadable_histories();
        let histories = histories.map(|it| (it.message().clone(), it.kind() == ErrorKind::Io));
        let mut unreadable: Vec<_> = histories.collect();
        let is_uncertain = survey.wal.trouble().is_some() || unreadable.iter().any(|it| it.1);
        unreadable.extend(survey.wal.failures());
        for (text, is_trouble) in unreadable {
            if is_trouble { &mut health.troubles } else { &mut health.problems }.push(text);
        }
        for problem in found {
            let list = match problem {
                // These only follow from the absence, or from the trouble.
                Problem::Unreadable(..) if has_absence => continue,
                Problem::SeveralLive(_) | Problem::NoBackup(_) if is_uncertain => continue,
                Problem::Unreadable(..) => &mut health.troubles,
                Problem::DamagedPages(..) => &mut health.damaged_pages,
                _ => &mut health.problems,
            };
            list.push(Message::of(problem));
        }
        for received in survey.wal.received.values() {
            match received.content(&survey.task.keys, survey.facts.segment_size) {
                Ok(_) | Err(store::Error::NoKey(_) | store::Error::WrongKey(_)) => {}
                Err(error) => health.problems.push(Message::of(error)),
            }
        }
        for (name, copies) in survey.files() {
            let first = &copies[0];
            let other = copies.iter().find(|it| it.facts.fingerprint != first.facts.fingerprint);
            health.problems.extend(other.map(|other| message!(
                "the archive has different files called {name}\ndetail: They are {:?} and {:?}.\nhint: See \"Two files of one name\" in docs/reference/repository.md.",
                first.path,
                other.path
            )));
        }
        Ok(health)
    }
}

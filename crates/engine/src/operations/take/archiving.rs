//! What a new backup shows of its server's archiving, and what it needs from that.

use std::time::{Duration, Instant};

use postgres::Timeline;
use postgres::wal::FileName;
use store::internal::{Provenance, close_to_plain_backups, copies, has_receiver};
use store::repository::Repository;
use store::{ClusterFacts, Record};

use crate::admission::supply_histories;
use crate::survey::Survey;
use crate::{Result, Task, WarningCode};

const ARCHIVER_PATIENCE: Duration = Duration::from_secs(5);

/// A backup that was just committed to `repository`.
pub struct Committed<'a> {
    pub repository: &'a Repository,
    pub record: &'a Record,
    /// Whether the repository counts on the source to archive.
    pub expects_archiving: bool,
    pub task: &'a Task,
}

impl Committed<'_> {
    /// The backup stays, so nothing here is an error.
    pub fn examine(&self) {
        let (record, task) = (self.record, self.task);
        match self.provenance().and_then(|recorded| recorded.archives) {
            Some(false) if self.expects_archiving && !self.is_received() => task.alarm(
                WarningCode::NotArchiving, message!(
                    "this server does not archive its WAL, although the repository has WAL\nhint: If it is production, set archive_mode = on and restart it. If it is a copy, stop its backup job, and run `pbackup expire --timeline {}`.",
                    record.id
                ),
            ),
            Some(true) => {
                if let Err(error) = self.supply_history() {
                    task.notice(message!("could not archive the timeline's history: {error}"));
                }
            }
            _ => {}
        }
        if let Some(facts) = record.origin.cluster.as_ref().filter(|facts| !facts.wal_included)
            && let Err(why) = self.require_wal(facts)
        {
            task.alarm(
                WarningCode::NoWal, message!("the backup has no WAL, and cannot be restored yet: {why}\nhint: Have the server archive into this repository, or leave out -X none."),
            );
        }
        if record.is_encrypted()
            && let Err(error) = self.mark_as_encrypted()
        {
            task.notice(message!("could not mark the repository as encrypted: {error}"));
        }
    }

    fn provenance(&self) -> Option<&Provenance> {
        Provenance::of(self.record)
    }

    /// Whether `wal-receive` gets the WAL of this very server.
    fn is_received(&self) -> bool {
        let Some(last) = self.provenance().and_then(|recorded| recorded.segments.last()) else {
            return false;
        };
        let archived = || {
            self.await_last_whole_segment()?;
            Result::<_>::Ok(copies(self.repository.archive(), &last.name.parse()?)?)
        };
        has_receiver(self.repository)
            && archived()
                .is_ok_and(|all| all.iter().any(|it| it.facts.fingerprint == last.fingerprint))
    }

    fn await_last_whole_segment(&self) -> Result<()> {
        let Some(last) = self.provenance().and_then(|recorded| recorded.segments.last()) else {
            return Ok(());
        };
        let (name, began) = (last.name.parse()?, Instant::now());
        while !self.repository.archive().has(&name)? && began.elapsed() < ARCHIVER_PATIENCE {
            self.task.stop.sleep(Duration::from_millis(50))?;
        }
        Ok(())
    }

    /// Release 1's `wal-push` does not make up for a history file that the server never archived.
    fn supply_history(&self) -> Result<()> {
        let (repository, facts) = (self.repository, self.record.origin.cluster.as_ref());
        let timeline = facts.map_or(Timeline(1), |facts| facts.timeline);
        let has_segment = self.provenance().is_some_and(|recorded| !recorded.segments.is_empty());
        if timeline == Timeline(1)
            || !has_segment
            || !self.expects_archiving
            || repository.archive().has(&FileName::of_history(timeline))?
        {
            return Ok(());
        }
        // Only that segment proves that the server archives here.
        self.await_last_whole_segment()?;
        let inventory = repository.inventory()?;
        supply_histories(&Survey::gather(repository, &inventory, self.task)?)?;
        Ok(())
    }

    /// A primary that archives has finished that by now.
    fn require_wal(&self, facts: &ClusterFacts) -> Result<()> {
        let Some(size) = self.repository.wal_segment_size()? else { return Ok(()) };
        let needed: Result<Vec<FileName>, _> =
            facts.needed_segments(size).map(|it| it.file_name(size).parse()).collect();
        let needed = needed?;
        let archived = self.repository.archive().list()?;
        if let Some(missing) = needed.iter().find(|name| !archived.contains_key(name)) {
            fail!(Refused, "the repository lacks {missing}");
        }
        for own in self.provenance().iter().flat_map(|recorded| &recorded.segments) {
            let copies = archived.get(&own.name.parse()?);
            if copies.is_some_and(|copies| {
                copies.iter().all(|it| it.facts.fingerprint != own.fingerprint)
            }) {
                fail!(Refused, "the repository's {} is another server's", own.name);
            }
        }
        Ok(())
    }

    /// Only for backups, if more could stop the archiver. Its first segment with a key does the rest.
    fn mark_as_encrypted(&self) -> Result<()> {
        let repository = self.repository;
        if !repository.is_encrypted()? {
            self.await_last_whole_segment()?;
        }
        if repository.is_encrypted()? {
            return Ok(());
        }
        let standing = self.provenance().and_then(|recorded| recorded.standing);
        if !repository.archive().list()?.is_empty() {
            self.task.warn(
                WarningCode::Unencrypted, message!("the server archives its WAL here without encryption\nhint: Add --encrypt-to to its archive_command."),
            );
        } else if standing.is_none_or(|it| !it.may_archive_here()) {
            return Ok(repository.admit_encryption(true)?);
        }
        Ok(close_to_plain_backups(repository)?)
    }
}

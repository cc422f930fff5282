//! What a new backup shows of its server's archiving, and what it needs from that.

use std::time::{Duration, Instant};

use anyhow::Result;
use engine::internal::{Survey, WarningCode, supply_histories};
use postgres::Timeline;
use postgres::wal::FileName;
use store::internal::Provenance;
use store::repository::Repository;
use store::{ClusterFacts, Record, SourceKind};

use crate::context::Context;

const ARCHIVER_PATIENCE: Duration = Duration::from_secs(5);
/// A standby cannot make its primary finish a segment. This outlasts the usual `archive_timeout`.
const PRIMARY_PATIENCE: Duration = Duration::from_secs(70);

/// A backup that was just committed to `repository`.
pub struct Committed<'a> {
    pub repository: &'a Repository,
    pub record: &'a Record,
    /// Whether the repository counts on the source to archive.
    pub expects_archiving: bool,
    pub context: &'a Context,
}

impl Committed<'_> {
    /// The backup stays, so nothing here is an error.
    pub fn examine(&self) {
        let (record, console) = (self.record, &self.context.console);
        match self.provenance().and_then(|recorded| recorded.archives) {
            Some(false) if self.expects_archiving => console.alarm(
                WarningCode::NotArchiving,
                format!(
                    "this server does not archive its WAL, although the repository has WAL. If it is production, set archive_mode = on and restart it. If it is a copy, stop its job, and run `pbackup expire --timeline {}`",
                    record.id
                ),
            ),
            Some(true) => {
                if let Err(error) = self.supply_history() {
                    console.notice(format!("could not archive the timeline's history: {error:#}"));
                }
            }
            _ => {}
        }
        if let Some(facts) = record.origin.cluster.as_ref().filter(|facts| !facts.wal_included)
            && let Err(why) = self.require_wal(facts)
        {
            let way_out = match record.origin.kind {
                SourceKind::Standby => {
                    "Run `SELECT pg_switch_wal()` on the primary, which has to archive into this repository"
                }
                _ => "Have the server archive into this repository",
            };
            console.alarm(
                WarningCode::NoWal,
                format!("the backup has no WAL, and cannot be restored yet: {why:#}. {way_out}, or leave out -X none"),
            );
        }
        if record.is_encrypted() && self.archives_in_the_clear().unwrap_or(false) {
            console.warn(
                WarningCode::Unencrypted,
                "the server archives its WAL here without encryption; add --encrypt-to to its archive_command",
            );
        }
    }

    fn provenance(&self) -> Option<&Provenance> {
        Provenance::of(self.record)
    }

    fn await_file(&self, name: &FileName, patience: Duration) -> Result<()> {
        let began = Instant::now();
        while !self.repository.archive().has(name)? && began.elapsed() < patience {
            self.context.stop.sleep(Duration::from_millis(50))?;
        }
        Ok(())
    }

    fn await_last_whole_segment(&self) -> Result<()> {
        let last = self.provenance().and_then(|recorded| recorded.segments.last());
        last.map_or(Ok(()), |last| self.await_file(&last.name.parse()?, ARCHIVER_PATIENCE))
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
        supply_histories(&Survey::gather(repository, &inventory, self.context.for_engine())?)?;
        Ok(())
    }

    /// A server that archives has finished that by now, so only a standby's WAL may still come.
    fn require_wal(&self, facts: &ClusterFacts) -> Result<()> {
        let Some(size) = self.repository.wal_segment_size()? else { return Ok(()) };
        let needed: Result<Vec<FileName>, _> =
            facts.needed_segments(size).map(|it| it.file_name(size).parse()).collect();
        let needed = needed?;
        if let Some(last) = needed.iter().max()
            && self.record.origin.kind == SourceKind::Standby
            && self.expects_archiving
        {
            self.context.console.step(format!("waiting for the primary to archive {last}"));
            self.await_file(last, PRIMARY_PATIENCE)?;
        }
        let archived = self.repository.archive().list()?;
        if let Some(missing) = needed.iter().find(|name| !archived.contains_key(name)) {
            anyhow::bail!("the repository lacks {missing}");
        }
        for own in self.provenance().iter().flat_map(|recorded| &recorded.segments) {
            let copies = archived.get(&own.name.parse()?);
            if copies.is_some_and(|copies| {
                copies.iter().all(|it| it.facts.fingerprint != own.fingerprint)
            }) {
                anyhow::bail!("the repository's {} is another server's", own.name);
            }
        }
        Ok(())
    }

    /// The first segment that comes with a key marks the repository.
    fn archives_in_the_clear(&self) -> Result<bool> {
        if self.repository.is_encrypted()? {
            return Ok(false);
        }
        self.await_last_whole_segment()?;
        Ok(!self.repository.is_encrypted()?)
    }
}

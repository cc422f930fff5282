//! Reading the WAL of a period, on each branch, and going on after what cannot be read.

use std::ops::ControlFlow;

use compress::{Codec, Decoder};
use postgres::Lsn;
use postgres::internal::{ChangeDecoder, TransactionEnd, WalEvent, Xid};
use postgres::wal::WalRecord;

use super::filter::{LossFilter, Relevance};
use super::ledger::{Settlement, TransactionLedger};
use super::names::NameBook;
use super::recorded::NameLoader;
use super::shortlist::{Shortlist, Suspect};
use super::{LossyTransaction, code_of};
use crate::history::{BranchTrail, Leg, Liveness, Mistake, Planner, SearchPeriod, TimelineStretch};
use crate::survey::Survey;
use crate::task::ProgressCounter;
use crate::{Error, Result, Warning, WarningCode, units};

/// One search of an archive.
pub struct ArchiveScanner<'a> {
    pub survey: &'a Survey<'a>,
    pub period: SearchPeriod,
    pub filter: &'a LossFilter,
    pub progress: &'a ProgressCounter,
}

/// One reading of one trail.
struct TrailPass<'a> {
    scanner: &'a ArchiveScanner<'a>,
    planner: &'a Planner<'a>,
    trail: &'a BranchTrail,
    /// No recovery gets from before this to the current record.
    passable_from: Lsn,
    is_over: bool,
    harvest: Harvest,
}

/// What has been found.
#[derive(Default)]
struct Harvest {
    shortlist: Shortlist,
    warnings: Vec<Warning>,
    /// How many transactions the filter could not judge.
    unjudged: u64,
    /// Whether the WAL since the backup may show whose a file is, or a name or a parent that the
    /// filter wants.
    lacks_past: bool,
    knows_database: bool,
    knows_table: bool,
}

impl ArchiveScanner<'_> {
    /// Tells the warnings, too.
    pub fn scan(&self) -> Result<Shortlist> {
        let (planner, task) = (self.survey.planner(), self.survey.task);
        let (mut all, mut has_read) = (Harvest::default(), false);
        for trail in planner.trails(self.period) {
            all.warnings.extend(trail.gaps.iter().map(|missing| {
                let text = message!(
                    "the archive has a gap at {missing}\ndetail: The transactions in it are not listed."
                );
                Warning::new(WarningCode::ArchiveGap, text)
            }));
            let Some(found) = self.follow(&planner, &trail)? else { continue };
            has_read = true;
            all.shortlist.absorb(found.shortlist);
            all.warnings.extend(found.warnings);
            all.unjudged += found.unjudged;
            all.knows_database |= found.knows_database;
            all.knows_table |= found.knows_table;
        }
        // Branches share their early backups and WAL.
        all.warnings.sort_by(|one, other| one.message.cmp(&other.message));
        all.warnings.dedup();
        task.tell_all(&all.warnings);
        let wanted = [
            ("database", &self.filter.database, all.knows_database),
            ("table", &self.filter.table, all.knows_table),
        ];
        for (noun, name, is_known) in wanted {
            if let Some(name) = name.as_ref().filter(|_| has_read && !is_known) {
                task.notice(message!("no {noun} {:?} is known for that time", name.text));
            }
        }
        if all.unjudged > 0 {
            task.notice(message!(
                "left out {} in tables or databases whose names are unknown\nhint: To see them by number, leave out --database and --table.",
                units::count(all.unjudged, "transaction")
            ));
        }
        Ok(all.shortlist)
    }

    /// Reads only the period at first. If that leaves a relation unknown, it was made or rewritten
    /// since the backup before, and so the WAL from there tells what it is.
    fn follow(&self, planner: &Planner<'_>, trail: &BranchTrail) -> Result<Option<Harvest>> {
        let Some(leg) = trail.legs.first() else { return Ok(None) };
        let start = planner.lead_in(leg, self.period);
        let (before, after) = planner.backups_around(trail.branch, start, self.period);
        let pass = |start: Lsn| {
            let (mut ledger, mut decoder) =
                (TransactionLedger::default(), ChangeDecoder::new(unzstd));
            let Self { survey, filter, .. } = *self;
            let mut loader =
                NameLoader { survey, filter, names: &mut ledger.names, decoder: &mut decoder };
            let harvest = Harvest { warnings: loader.load(&before, &after)?, ..Harvest::default() };
            let (passable_from, is_over) = (Lsn(0), false);
            let mut pass =
                TrailPass { scanner: self, planner, trail, passable_from, is_over, harvest };
            pass.note_names(&ledger.names);
            for (index, leg) in trail.legs.iter().enumerate() {
                let start = if index == 0 { start } else { leg.stretch.start };
                pass.read(leg, start, &mut ledger, &mut decoder)?;
            }
            pass.note_names(&ledger.names);
            Ok::<_, Error>(pass.harvest)
        };
        let found = pass(start)?;
        let is_doubtful = found.lacks_past || found.shortlist.has_unidentified();
        let backup = before.first().and_then(|it| planner[*it].position.as_ref());
        match backup.map(|it| it.start.max(leg.stretch.start)) {
            Some(earlier) if is_doubtful && earlier < start => {
                self.survey.task.step("reading the WAL since the backup, for the names of tables");
                pass(earlier).map(Some)
            }
            _ => Ok(Some(found)),
        }
    }
}

impl TrailPass<'_> {
    fn note_names(&mut self, names: &NameBook) {
        let filter = self.scanner.filter;
        let is_wanted = |database| filter.of_database(database, names) == Relevance::Wanted;
        self.harvest.knows_database |= names.databases().any(is_wanted);
        self.harvest.knows_table |= names.tables().any(|it| filter.names_table(it, names));
    }

    fn read(
        &mut self,
        leg: &Leg,
        mut start: Lsn,
        ledger: &mut TransactionLedger,
        decoder: &mut ChangeDecoder,
    ) -> Result<()> {
        let ArchiveScanner { survey, progress, .. } = *self.scanner;
        let size = survey.facts.segment_size;
        let mut files = &leg.stretch.files[..];
        let mut reached = size.start_of(size.segment_of(start));
        let end = files.last().map_or(reached, |it| size.start_of(it.segment.next().number));
        progress.expect(end.0.saturating_sub(reached.0));
        loop {
            files =
                &files[files.partition_point(|it| it.segment.number < size.segment_of(start))..];
            if self.is_over || files.is_empty() {
                progress.advance(end.0.saturating_sub(reached.0));
                return Ok(());
            }
            ledger.interrupt();
            decoder.forget_rows();
            let stretch = TimelineStretch { files: files.to_vec(), start, end: leg.stretch.end };
            let reading = survey.wal.records(&stretch, |record| {
                if record.lsn.0.saturating_sub(reached.0) >= size.bytes() {
                    progress.advance(record.lsn.0 - std::mem::replace(&mut reached, record.lsn).0);
                }
                self.visit(record, ledger, decoder)
            });
            survey.task.stop.check()?;
            let (number, error) = match reading.map(|it| it.broken_at) {
                Ok(None) => {
                    files = &[];
                    continue;
                }
                Ok(Some(number)) => (number, error!(Damaged, "its records break off")),
                Err((_, error)) if needs_key(&error) => return Err(error),
                Err(unreadable) => unreadable,
            };
            let file = files[files.partition_point(|it| it.segment.number < number)];
            let text = message!(
                "cannot search {}: {error}\ndetail: The transactions in it may not be listed.",
                file.name(size)
            );
            let code = code_of(error.kind(), WarningCode::WalCopyDamaged);
            self.harvest.warnings.push(Warning::new(code, text));
            start = size.start_of(file.segment.next().number);
            self.passable_from = start;
        }
    }

    fn visit(
        &mut self,
        record: &WalRecord<'_>,
        ledger: &mut TransactionLedger,
        decoder: &mut ChangeDecoder,
    ) -> ControlFlow<()> {
        let (lsn, event) = (record.lsn, WalEvent::of(record));
        match event {
            WalEvent::Commit(_, time) if self.scanner.period.is_over_at(time) => {
                self.is_over = true;
                return ControlFlow::Break(());
            }
            WalEvent::MinimalWal => self.passable_from = lsn,
            _ => ledger.observe(lsn, &event),
        }
        if let Some((xid, change)) = decoder.decode(record) {
            ledger
                .apply(lsn, xid, change, |end, it, names| self.consider(lsn, xid, end, it, names));
        }
        ControlFlow::Continue(())
    }

    fn consider(
        &mut self,
        lsn: Lsn,
        xid: Xid,
        end: &TransactionEnd,
        Settlement { mut losses, is_whole, drops_unknown_file, takes_effect }: Settlement,
        names: &NameBook,
    ) {
        let (ArchiveScanner { period, filter, .. }, harvest) = (self.scanner, &mut self.harvest);
        if lsn < self.trail.own_from || !period.contains(end.time) {
            return;
        }
        harvest.lacks_past |= drops_unknown_file;
        let mut is_unjudged = false;
        losses.retain(|loss| {
            let relevance = filter.judge(loss, names);
            is_unjudged |= relevance == Relevance::Unknown;
            harvest.lacks_past |= relevance != Relevance::Wanted
                && filter.table.is_some()
                && filter.of_database(loss.database, names) == Relevance::Wanted
                && loss
                    .table
                    .as_ref()
                    .is_some_and(|it| it.recorded.is_none() || !harvest.knows_table);
            relevance == Relevance::Wanted
        });
        if losses.is_empty() {
            harvest.unjudged += u64::from(is_unjudged);
            return;
        }
        (harvest.knows_database, harvest.knows_table) = (true, true);
        let branch = &self.planner[self.trail.branch];
        let transaction = LossyTransaction {
            xid: xid.0,
            time: end.time,
            lsn,
            timeline: self.planner.timeline_at(self.trail.branch, lsn),
            is_abandoned: branch.state != Liveness::Live,
            is_prepared: end.is_prepared,
            is_whole,
            losses,
            way_back: None,
        };
        let (timeline, passable_from) = (branch.timeline(), self.passable_from);
        let mistake = Mistake { xid, timeline, commit: lsn, takes_effect, passable_from };
        harvest.shortlist.offer(Suspect { transaction, mistake });
    }
}

/// The rest of the archive needs it too, so there is no use in going on.
fn needs_key(error: &Error) -> bool {
    matches!(error.cause(), Some(store::Error::NoKey(_) | store::Error::WrongKey(_)))
}

fn unzstd(frame: &[u8], page: &mut [u8]) -> bool {
    Decoder::default().decode(Codec::Zstd.into(), frame, page).is_ok()
}

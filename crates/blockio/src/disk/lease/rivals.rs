//! Judging the leases of others: alive, dead, or lapsed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, TryLockError};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use super::{LAPSES_AFTER, OwnLease, RENEWAL};
use crate::holder::{Holder, Sharing};

/// Some filesystems take a file's time from the client's clock. So a lease that looks old is
/// watched for this long first.
const WATCHED_FOR: Duration = RENEWAL.saturating_mul(3);

/// What is known of a holder that is in the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rival {
    /// Its lease looks old. Within seconds it will have lapsed, or have been renewed.
    Overdue,
    /// It is on another host, and has not been seen to renew yet.
    Unproven,
    /// It runs.
    Alive,
}

/// What earlier tries have seen.
#[derive(Default)]
pub struct Sightings {
    leases: HashMap<PathBuf, Sighting>,
    /// The processes of which a lease has lapsed.
    lapsed: HashSet<String>,
}

/// A lease as it was last seen.
struct Sighting {
    files: Vec<PathBuf>,
    /// A holder that comes by SFTP has one file, which it writes again.
    written: Option<SystemTime>,
    since: Instant,
    has_renewed: bool,
}

/// What is known of a lease whose holder is not known to be dead.
#[derive(Clone, Copy)]
struct Signs {
    /// By the times of the files.
    age: Duration,
    /// By our own clock.
    unchanged_for: Duration,
    has_lived: bool,
    has_lapsed_elsewhere: bool,
}

impl Signs {
    /// Gives nothing if the lease has lapsed.
    fn judge(self) -> Option<Rival> {
        let is_watched = self.unchanged_for >= WATCHED_FOR || self.has_lapsed_elsewhere;
        match self.age >= LAPSES_AFTER {
            _ if self.unchanged_for >= LAPSES_AFTER => None,
            true if is_watched => None,
            _ if self.has_lived => Some(Rival::Alive),
            true => Some(Rival::Overdue),
            false => Some(Rival::Unproven),
        }
    }
}

impl OwnLease {
    /// The strongest that is in our way. Removes the leases of the dead, and the lapsed ones.
    pub(super) fn rival(&self, is_written: bool) -> io::Result<Option<Rival>> {
        let mut leases = self.list()?;
        let now = match leases.remove(&self.holder.to_string()) {
            Some(_) if is_written => fs::metadata(self.anchor())?.modified()?,
            None if is_written => {
                let text = "the directory does not list what was just written\
                     \ndetail: Locks cannot work there.";
                return Err(io::Error::other(text));
            }
            _ => SystemTime::now(),
        };
        let mut strongest = None;
        for (name, files) in leases {
            let holder = Holder::parse(&name);
            let is_in_way = [holder.sharing, self.holder.sharing].contains(&Sharing::Exclusive);
            if holder.runs(&self.holder) == Some(false)
                || is_in_way && holder.shares_flock(&self.holder) && self.flock_works()
            {
                files.iter().for_each(|path| _ = fs::remove_file(path));
            } else if is_in_way {
                let rival = match self.signs(&name, &holder, &files, now).judge() {
                    None => self.break_lease(&holder, &files, is_written)?,
                    rival => rival,
                };
                strongest = strongest.max(rival);
            }
        }
        Ok(strongest)
    }

    /// Each holder of our lock, with its files. The anchor is the last.
    fn list(&self) -> io::Result<BTreeMap<String, Vec<PathBuf>>> {
        let mut leases: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for entry in fs::read_dir(&self.directory)? {
            let name = entry?.file_name();
            if let Some(rest) = name.to_str().and_then(|name| name.strip_prefix(&self.start)) {
                let holder = rest.split_once('+').map_or(rest, |(holder, _)| holder);
                leases.entry(holder.to_owned()).or_default().push(self.directory.join(&name));
            }
        }
        leases.values_mut().for_each(|files| files.sort_by(|a, b| b.cmp(a)));
        Ok(leases)
    }

    /// Some mounts grant every `flock`. Ours proves nothing there.
    fn flock_works(&self) -> bool {
        let is_file = self.file.raw().is_ok_and(|it| it.metadata().is_ok_and(|it| it.is_file()));
        let again = fs::File::options().read(true).write(is_file).open(self.file.path());
        again.is_ok_and(|again| matches!(again.try_lock(), Err(TryLockError::WouldBlock)))
    }

    fn signs(&self, name: &str, holder: &Holder, files: &[PathBuf], now: SystemTime) -> Signs {
        let written = |path| fs::metadata(path).and_then(|it| it.modified()).ok();
        // A file that has gone since the listing was replaced just now.
        let newest = files.iter().map(|path| written(path).unwrap_or(now)).max();
        let age = now.duration_since(newest.unwrap_or(now));
        let written = if let [only] = files { written(only) } else { None };
        let mut sightings = self.disk.leases.sightings.lock();
        let has_lapsed_elsewhere = sightings.lapsed.contains(&holder.process());
        let current = |has_renewed| Sighting {
            files: files.to_vec(),
            written,
            since: Instant::now(),
            has_renewed,
        };
        let seen =
            sightings.leases.entry(self.directory.join(name)).or_insert_with(|| current(false));
        if seen.files != files {
            // One that is only setting out, or giving way, has not shown that it holds anything.
            let is_new_beat = |file: &PathBuf| !seen.files.contains(file) && is_renewal(file);
            *seen = current(seen.has_renewed || files.iter().any(is_new_beat));
        } else if seen.written.zip(written).is_some_and(|(before, now)| before != now) {
            *seen = current(true);
        }
        Signs {
            age: age.unwrap_or_default(),
            unchanged_for: seen.since.elapsed(),
            has_lived: seen.has_renewed || holder.runs(&self.holder) == Some(true),
            has_lapsed_elsewhere,
        }
    }

    /// Gives the holder if it has renewed after all.
    fn break_lease(
        &self,
        holder: &Holder,
        files: &[PathBuf],
        is_written: bool,
    ) -> io::Result<Option<Rival>> {
        match files.iter().try_for_each(fs::remove_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some(Rival::Unproven)),
            Err(error) if is_written => return Err(error),
            _ => {}
        }
        self.disk.leases.sightings.lock().lapsed.insert(holder.process());
        Ok(None)
    }
}

fn is_renewal(file: &std::path::Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.split_once('+').is_some_and(|(_, number)| number != "0")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(age: u64, unchanged_for: u64, has_lived: bool) -> Option<Rival> {
        let [age, unchanged_for] = [age, unchanged_for].map(Duration::from_secs);
        Signs { age, unchanged_for, has_lived, has_lapsed_elsewhere: false }.judge()
    }

    #[test]
    fn a_holder_whose_clock_is_behind_keeps_its_lease_while_it_renews() {
        assert_eq!(judge(86_400, 0, false), Some(Rival::Overdue));
        assert_eq!(judge(86_400, 6, true), Some(Rival::Alive));
        assert_eq!(judge(86_400, 15, true), None);
    }

    #[test]
    fn the_lease_of_a_dead_holder_whose_clock_was_ahead_lapses_by_our_own() {
        assert_eq!(judge(0, 299, false), Some(Rival::Unproven));
        assert_eq!(judge(0, 300, false), None);
    }
}

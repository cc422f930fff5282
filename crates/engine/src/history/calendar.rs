//! Which backups the calendar rules keep. Periods are in UTC, and weeks start on Monday.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::BackupIndex;

/// For how many days, weeks, months and years that have a backup the newest one stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CalendarRules {
    /// Days.
    pub daily: usize,
    /// Weeks.
    pub weekly: usize,
    /// Months.
    pub monthly: usize,
    /// Years.
    pub yearly: usize,
}

pub(super) struct Dated {
    pub backup: BackupIndex,
    pub time: Timestamp,
    /// One that is not stays all the same, since it may be repaired, but takes no other's place.
    pub is_usable: bool,
    /// Likewise.
    pub is_good: bool,
}

impl CalendarRules {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Those of `backups`, which come newest first, that stay. Each has its reason.
    pub(super) fn choose(&self, backups: &[Dated]) -> Vec<(BackupIndex, String)> {
        let mut kept = Vec::new();
        // The names sort as the periods do.
        for (flag, count, format) in [
            ("daily", self.daily, "%Y-%m-%d"),
            ("weekly", self.weekly, "%G-W%V"),
            ("monthly", self.monthly, "%Y-%m"),
            ("yearly", self.yearly, "%Y"),
        ] {
            let mut periods = BTreeMap::<_, Vec<_>>::new();
            for dated in backups.iter().filter(|_| count > 0) {
                let name = TimeZone::UTC.to_datetime(dated.time).strftime(format).to_string();
                periods.entry(name).or_default().push(dated);
            }
            let mut left = count;
            for (name, inside) in periods.iter().rev() {
                let good = inside.iter().find(|dated| dated.is_good);
                let why = format!("--keep-{flag} keeps it for {name}");
                let usable = inside.iter().find(|dated| dated.is_usable);
                kept.extend(
                    [good, usable, inside.first()]
                        .into_iter()
                        .flatten()
                        .map(|it| (it.backup, why.clone())),
                );
                left -= usize::from(good.is_some());
                if left == 0 {
                    break;
                }
            }
        }
        kept.dedup();
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The places of the `times` that stay. One that ends in `!` is not good, and with `!!` not even usable.
    fn kept(rules: CalendarRules, times: &[&str]) -> Vec<usize> {
        let dated = times.iter().enumerate().map(|(at, time)| Dated {
            backup: BackupIndex(at),
            time: time.trim_end_matches('!').parse().unwrap(),
            is_usable: !time.ends_with("!!"),
            is_good: !time.ends_with('!'),
        });
        let mut kept = Vec::from_iter(rules.choose(&Vec::from_iter(dated)).iter().map(|it| it.0.0));
        kept.sort_unstable();
        kept.dedup();
        kept
    }

    #[test]
    fn periods_are_in_utc_and_only_those_with_a_backup_count() {
        let times = [
            "2027-01-04T00:00Z",
            "2027-01-03T23:59Z",
            "2027-01-01T00:30+01",
            "2026-12-28T00:00Z",
            "2026-12-27T23:59Z",
            "2026-03-01T00:00Z",
            "2023-06-01T00:00Z",
        ];
        let none = CalendarRules::default();
        assert_eq!(kept(CalendarRules { daily: 3, ..none }, &times), [0, 1, 2]);
        assert_eq!(kept(CalendarRules { weekly: 3, ..none }, &times), [0, 1, 4]);
        assert_eq!(kept(CalendarRules { monthly: 3, ..none }, &times), [0, 2, 5]);
        assert_eq!(kept(CalendarRules { yearly: 9, ..none }, &times), [0, 2, 6]);
    }

    #[test]
    fn a_flawed_backup_stays_and_takes_no_place() {
        let times =
            ["2026-05-09T00:00Z!", "2026-04-09T00:00Z!", "2026-04-05T00:00Z", "2026-03-01T00:00Z"];
        assert_eq!(kept(CalendarRules { monthly: 1, ..Default::default() }, &times), [0, 1, 2]);
        let times = [
            "2026-05-09T00:00Z!!",
            "2026-05-08T00:00Z!",
            "2026-05-07T00:00Z!",
            "2026-04-01T00:00Z",
        ];
        assert_eq!(kept(CalendarRules { monthly: 1, ..Default::default() }, &times), [0, 1, 3]);
    }
}

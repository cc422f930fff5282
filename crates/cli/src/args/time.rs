//! Reading a point in time as people write it.

use std::collections::BTreeSet;

use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{self, AmbiguousOffset, Offset, TimeZone};
use jiff::{Timestamp, ToSpan, ZonedDateTime};

use super::values;

const FORMS: &str = "give a date, a time and its UTC offset or zone: '2026-12-24 18:00+01', '2026-12-24 17:00:00 UTC', '2026-12-24 18:00 Europe/Paris' or @1798131600";

/// With the offset that the text stands for.
pub fn parse(text: &str) -> Result<ZonedDateTime, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let found = match text.strip_prefix('@') {
        Some(seconds) => since_1970(seconds).ok_or(FORMS)?.to_zoned_datetime(TimeZone::UTC),
        None => with_offset(&text).map_or_else(|| with_zone(&text), Ok)?,
    };
    Some(found).filter(|time| time.timestamp().as_second() > 0).ok_or(FORMS.into())
}

/// The same, or a duration before now, such as `2h`.
pub fn parse_or_ago(text: &str) -> Result<Timestamp, String> {
    before(Timestamp::now(), text)
}

/// The same, the end of a day in UTC, or a duration from now.
pub fn parse_or_ahead(text: &str) -> Result<Timestamp, String> {
    let beyond = |_| "that is too far ahead".to_owned();
    if text.contains([':', '@']) {
        return parse(text).map(|time| time.timestamp());
    }
    if let Ok(day) = text.trim().parse::<jiff::civil::Date>() {
        return TimeZone::UTC.to_timestamp(day.at(23, 59, 59, 0)).map_err(beyond);
    }
    let duration =
        values::duration(text).map_err(|why| match text.trim().ends_with(['m', 'M']) {
            true => why.into(),
            false => format!("give a day such as 2033-12-31, a duration such as 90d, or {FORMS}"),
        })?;
    Timestamp::now().checked_add(duration).map_err(beyond)
}

fn before(now: Timestamp, text: &str) -> Result<Timestamp, String> {
    if text.contains([':', '@']) {
        return parse(text).map(|time| time.timestamp());
    }
    let text = text.trim().trim_end_matches("ago").trim_end();
    let duration = values::duration(text).map_err(|why| match text.ends_with(['m', 'M']) {
        true => why.into(),
        false => format!("say how long ago, such as 90min, 2h or 7d, or {FORMS}"),
    })?;
    Ok(now.checked_sub(duration).unwrap_or(Timestamp::MIN).max(Timestamp::UNIX_EPOCH))
}

fn since_1970(seconds: &str) -> Option<Timestamp> {
    Timestamp::from_duration(format!("{seconds}s").parse().ok()?).ok()
}

fn with_offset(text: &str) -> Option<ZonedDateTime> {
    let text = text.to_ascii_uppercase();
    let bare = text.strip_suffix("UTC").or(text.strip_suffix("GMT"));
    let text = bare.map_or(text.clone(), |rest| format!("{rest}Z"));
    let text = text.replace(" +", "+").replace(" -", "-").replace(" Z", "Z");
    let offset = Pieces::parse(&text).ok()?.to_numeric_offset()?;
    Some(text.parse::<Timestamp>().ok()?.to_zoned_datetime(TimeZone::fixed(offset)))
}

fn with_zone(text: &str) -> Result<ZonedDateTime, String> {
    // A date alone would pass for its midnight.
    let civil = |text: &str| text.parse::<DateTime>().ok().filter(|_| text.contains(':'));
    if civil(text).is_some() && !text.contains('[') {
        return Err(format!(
            "that has no UTC offset or zone, and the server's may not be this host's, so write '{text} UTC', '{text}+01' or '{text} Europe/Paris'"
        ));
    }
    let (clock, zone) = text.rsplit_once([' ', '[']).ok_or(FORMS)?;
    let (time, zone) = (civil(clock).ok_or(FORMS)?, zone.trim_end_matches(']'));
    let offsets =
        if zone.contains('/') { of_place(zone, time)? } else { of_abbreviation(zone, time) };
    match &Vec::from_iter(offsets)[..] {
        [] => Err(format!("{zone} is no time zone, so {FORMS}")),
        [offset] => time.to_zoned_datetime(TimeZone::fixed(*offset)).map_err(|_| FORMS.into()),
        several => {
            let spelling = |offset: &Offset| format!("'{clock}{}'", written(*offset));
            let spellings: Vec<_> = several.iter().rev().map(spelling).collect();
            Err(format!(
                "in {zone}, that is more than one moment, so give its UTC offset: {}",
                spellings.join(" or ")
            ))
        }
    }
}

/// Two in the hour that occurs twice.
fn of_place(name: &str, time: DateTime) -> Result<BTreeSet<Offset>, String> {
    let Ok(zone) = TimeZone::get(name) else { return Ok(BTreeSet::new()) };
    match zone.to_ambiguous_timestamp(time).offset() {
        AmbiguousOffset::Unambiguous { offset } => Ok([offset].into()),
        AmbiguousOffset::Fold { before, after } => Ok([before, after].into()),
        AmbiguousOffset::Gap { before, after } => Err(format!(
            "the clocks of {name} skipped that time, so give its UTC offset: {} or {}",
            written(before),
            written(after)
        )),
    }
}

/// What it stands for anywhere, in that year. As in PostgreSQL, CET is +01 in summer too.
fn of_abbreviation(name: &str, time: DateTime) -> BTreeSet<Offset> {
    let moments = [0, 4, 8].map(|months| time.checked_sub(months.months()).ok());
    let moments: Vec<_> =
        moments.iter().flatten().flat_map(|it| Offset::UTC.to_timestamp(*it)).collect();
    let mut offsets = BTreeSet::new();
    for zone in tz::db().available().flat_map(|name| tz::db().get(name.as_str())) {
        let infos = moments.iter().map(|moment| zone.to_offset_info(*moment));
        offsets.extend(
            infos.filter(|it| it.abbreviation().eq_ignore_ascii_case(name)).map(|it| it.offset()),
        );
    }
    offsets
}

fn written(offset: Offset) -> String {
    Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::fixed(offset)).strftime("%:z").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spellings_of_one_moment_agree() {
        for (text, hours) in [
            ("2026-12-24 18:00+01", 1),
            ("2026-12-24T17:00:00Z", 0),
            ("2026-12-24 17:00:00 utc", 0),
            (" 2026-12-24  12:00:00.0 -0500", -5),
            ("2026-12-24 18:00 CET", 1),
            ("2026-12-24 19:00:00 cest", 2),
            ("2026-12-24 12:00 EST", -5),
            ("2026-12-24 18:00 Europe/Paris", 1),
            ("2026-12-24T18:00[europe/paris]", 1),
            ("2026-12-24 09:00 America/Los_Angeles", -8),
            ("@1798131600", 0),
            ("@1798131600.000", 0),
        ] {
            let time = parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(time.timestamp().to_string(), "2026-12-24T17:00:00Z", "{text}");
            assert_eq!(time.offset(), tz::offset(hours), "{text}");
        }
    }

    #[test]
    fn a_duration_counts_back_from_now() {
        let now = "2026-12-24T19:00:00Z".parse().unwrap();
        for text in ["2h", "120min", "2 hours ago", "2026-12-24 18:00+01", "@1798131600"] {
            assert_eq!(before(now, text).unwrap().to_string(), "2026-12-24T17:00:00Z", "{text}");
        }
        assert_eq!(before(now, "999999w"), Ok(Timestamp::UNIX_EPOCH));
        for (text, offered) in [("30m", "90min"), ("-2h", "how long ago"), ("2026-12-24", "UTC")] {
            assert!(before(now, text).unwrap_err().contains(offered), "{text}");
        }
    }

    #[test]
    fn a_doubt_gets_the_spellings_that_settle_it() {
        for (text, offered) in [
            ("2026-12-24 18:00", "'2026-12-24 18:00 UTC'"),
            (
                "2026-10-25 02:30 Europe/Paris",
                "'2026-10-25 02:30+02:00' or '2026-10-25 02:30+01:00'",
            ),
            ("2026-03-29 02:30 Europe/Paris", "skipped"),
            ("2026-12-24 18:00 IST", "'2026-12-24 18:00+05:30'"),
            ("2026-12-24 18:00 Europe/Atlantis", "is no time zone"),
            ("2026-12-24", "UTC offset"),
            ("2026-12-24 CET", "UTC offset"),
            ("yesterday", "UTC offset"),
            ("24.12.2026 18:00+01", "UTC offset"),
            ("@1798131600000", "UTC offset"),
            ("@-5", "UTC offset"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(offered), "{text}: {message}");
        }
    }
}

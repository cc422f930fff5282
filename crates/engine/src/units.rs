//! Numbers, for people.
#![expect(missing_docs, reason = "the names say it")]

use std::path::Path;

use jiff::Timestamp;

pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    if count < 1024 {
        return format!("{count} B");
    }
    let power = count.ilog2() / 10;
    let value = count as f64 / (1u64 << (10 * power)) as f64;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", UNITS[power as usize - 1])
}

pub fn speed(bytes_per_second: f64) -> String {
    format!("{}/s", bytes(bytes_per_second as u64))
}

pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        ..60 => format!("{seconds:.1} s"),
        whole @ ..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole @ ..172_800 => format!("{} h {} min", whole / 3600, whole / 60 % 60),
        whole => format!("{} d {} h", whole / 86400, whole / 3600 % 24),
    }
}

/// `noun` must take a plain "s".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn size(byte_count: u64, files: u64) -> String {
    format!("{} in {}", bytes(byte_count), count(files, "file"))
}

/// As `--target-time` takes it.
pub fn time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Without quotes, and on one line.
pub fn path(path: &Path) -> String {
    path.to_string_lossy().replace('\n', "\\n")
}

/// For a program, which may run in another directory.
pub fn absolute(path: &Path) -> String {
    let absolute = std::path::absolute(path).ok().filter(|_| !blockio::is_object(path));
    absolute.as_deref().unwrap_or(path).to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_keep_three_digits_and_times_two_units() {
        let sizes = [0, 1023, 1024, 1536 << 10, 58 << 20, 582 << 20, u64::MAX].map(bytes);
        assert_eq!(
            sizes,
            ["0 B", "1023 B", "1.00 KiB", "1.50 MiB", "58.0 MiB", "582 MiB", "16.0 EiB"]
        );
        assert_eq!([0.42, 59.9, 7322.0].map(duration), ["0.4 s", "1 min 0 s", "2 h 2 min"]);
    }
}

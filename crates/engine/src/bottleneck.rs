//! What held a command up, and the flag that would help.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use blockio::internal::limits::cores;
use compress::{Codec, Spec};
use postgres::checksum::Algorithm;
use store::{Destination, Format};

use self::BottleneckKind as Kind;
use crate::pipeline::Timings;

/// A rate limit that accounts for this share of the time hides all else.
const LIMITED_SHARE_MIN: f64 = 0.8;

/// What took the largest part of an operation's time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bottleneck {
    /// What it was.
    pub kind: BottleneckKind,
    /// Its share of the time, from 0 to 1.
    pub share: f64,
    /// How many jobs there were.
    pub jobs: usize,
    /// If it was the destinations, the slowest of them. If it was a source on several devices, the
    /// mount point of the one that took longest.
    pub slowest: Option<PathBuf>,
    /// Whether the others were at their limits too. With a copy on each, the slowest sets the pace.
    pub is_shared: bool,
    /// What may help.
    pub advice: Option<String>,
}

/// A part of the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum BottleneckKind {
    /// Connecting, the checkpoint, and listing the files.
    Start,
    /// Keeping to the rate that was asked for.
    MaxRate,
    /// Reading.
    Source,
    /// Checking and compressing.
    Cpu,
    /// Writing and syncing.
    Destination,
}

/// What the advice depends on.
#[derive(Clone, Copy)]
pub struct Circumstances<'a> {
    pub jobs: usize,
    pub format: Format,
    pub compression: Spec,
    pub algorithm: Algorithm,
    pub is_cluster: bool,
    pub copies: usize,
    pub destinations: &'a [Destination],
    pub activity: Activity,
}

#[derive(Clone, Copy)]
pub enum Activity {
    Take {
        /// The time that `--max-rate` alone asks for.
        floor: Duration,
        spreads_checkpoint: bool,
        is_remote: bool,
        is_incremental: bool,
        /// Whether it read all to find the changes, where WAL summaries could have told them.
        missed_summaries: bool,
    },
    Combine {
        shares_blocks: bool,
    },
}

/// Right after the commit of an operation that `began` then.
pub fn judge(timings: Timings, began: Instant, with: Circumstances<'_>) -> Bottleneck {
    let (kind, share) = find(&timings, began..Instant::now(), with.jobs, cores(), with.floor());
    let slowest = with.destinations.iter().min_by_key(|place| place.bytes_per_second);
    Bottleneck {
        kind,
        share,
        jobs: with.jobs,
        slowest: match kind {
            Kind::Destination => slowest.map(|place| place.path.clone()),
            Kind::Source => timings.slowest_source,
            _ => None,
        },
        is_shared: with.copies < with.destinations.len(),
        advice: with.advice(kind, cores()),
    }
}

/// The largest part of `whole`, and its share.
fn find(
    timings: &Timings,
    whole: std::ops::Range<Instant>,
    jobs: usize,
    cores: usize,
    floor: Duration,
) -> (Kind, f64) {
    let Timings { spent, cpu, planned, ended, .. } = *timings;
    let (moving, total) = (ended - planned, (whole.end - whole.start).as_secs_f64().max(1e-6));
    if floor > moving.mul_f64(LIMITED_SHARE_MIN) {
        return (Kind::MaxRate, (floor.as_secs_f64() / total).min(1.0));
    }
    let stalled = (spent.stalled / jobs as u32).min(moving);
    // The first counts the CPU that reading needs; the second, waiting for a CPU on a busy host.
    let computing = (cpu / jobs.min(cores) as u32)
        .max(spent.busy.saturating_sub(spent.reading + spent.stalled) / jobs as u32)
        .min(moving - stalled);
    let parts = [
        (Kind::Start, planned - whole.start),
        (Kind::Source, moving - stalled - computing),
        (Kind::Cpu, computing),
        (Kind::Destination, stalled + (whole.end - ended)),
    ];
    let (kind, time) = parts.into_iter().max_by_key(|(_, time)| *time).expect("there are four");
    (kind, time.as_secs_f64() / total)
}

impl Circumstances<'_> {
    fn floor(&self) -> Duration {
        match self.activity {
            Activity::Take { floor, .. } => floor,
            Activity::Combine { .. } => Duration::ZERO,
        }
    }

    fn advice(&self, kind: Kind, cores: usize) -> Option<String> {
        use Activity::{Combine, Take};
        let (codec, is_striped) = (self.compression.codec(), self.format == Format::Striped);
        let could_filter =
            is_striped && self.is_cluster && self.compression.encoding().filter.is_none();
        let best = if could_filter { "-Z zstd:level=1,columns" } else { "-Z zstd:1" };
        let is_sha = !matches!(self.algorithm, Algorithm::None | Algorithm::Crc32c);
        Some(match (kind, self.activity) {
            (Kind::Start, Take { spreads_checkpoint: true, .. }) => "try -c fast".into(),
            (Kind::Start, _) => return None,
            (Kind::MaxRate, _) => "raise it if the server can spare the reads".into(),
            (Kind::Source | Kind::Cpu, Take { missed_summaries: true, .. }) => {
                "with summarize_wal = on, only the changed blocks are read".into()
            }
            (Kind::Source, Take { is_remote: true, .. }) => {
                "on a slow link, try -Z server-zstd; on the server's host, give its directory"
                    .into()
            }
            (Kind::Source, Take { is_incremental: false, .. }) => {
                format!("try -j {} for more reads at once, or -i", self.jobs * 2)
            }
            (Kind::Source, _) => format!("try -j {} for more reads at once", self.jobs * 2),
            (Kind::Cpu, _) if is_sha => "try --manifest-checksums CRC32C".into(),
            (Kind::Cpu, _) if self.jobs < cores => format!("try -j {cores}"),
            (Kind::Cpu, _) => match codec {
                Codec::Zstd if self.compression.level() <= 1 && !could_filter => {
                    "try -Z lz4".into()
                }
                Codec::Zstd if !could_filter && self.compression.encoding().filter.is_some() => {
                    "try -Z zstd:level=1,columns".into()
                }
                Codec::Zstd | Codec::Gzip => format!("try {best}"),
                Codec::None | Codec::Lz4 => return None,
            },
            (Kind::Destination, Combine { shares_blocks }) if self.format == Format::Plain => {
                (!shares_blocks).then_some("on XFS or Btrfs, try --copy-file-range")?.into()
            }
            (Kind::Destination, _) if !is_striped => {
                "try -F striped, which compresses and takes more -o".into()
            }
            (Kind::Destination, _) if could_filter || codec != Codec::Zstd => {
                format!("try {best}, or another -o")
            }
            (Kind::Destination, _) => "try another -o, or a higher level".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::Spent;

    /// For four jobs on four cores, which move bytes from second 1 to second 11.
    fn verdict([busy, reading, stalled, cpu, commit, floor]: [u64; 6]) -> Kind {
        let (began, seconds) = (Instant::now(), Duration::from_secs);
        let spent =
            Spent { busy: seconds(busy), reading: seconds(reading), stalled: seconds(stalled) };
        let (planned, ended) = (began + seconds(1), began + seconds(11));
        let timings = Timings { spent, cpu: seconds(cpu), planned, ended, slowest_source: None };
        find(&timings, began..ended + seconds(commit), 4, 4, seconds(floor)).0
    }

    #[test]
    fn names_what_took_the_most_time() {
        assert_eq!(verdict([40, 4, 0, 39, 0, 0]), Kind::Cpu);
        assert_eq!(verdict([40, 38, 0, 39, 0, 0]), Kind::Cpu, "reading decompresses");
        assert_eq!(verdict([40, 4, 0, 10, 0, 0]), Kind::Cpu, "the host is busy");
        assert_eq!(verdict([40, 30, 0, 10, 0, 0]), Kind::Source);
        assert_eq!(verdict([10, 1, 0, 10, 0, 0]), Kind::Source, "the feeder waits");
        assert_eq!(verdict([40, 2, 28, 12, 0, 0]), Kind::Destination);
        assert_eq!(verdict([40, 4, 0, 39, 20, 0]), Kind::Destination, "the sync is slow");
        assert_eq!(verdict([10, 1, 0, 10, 0, 10]), Kind::MaxRate);
    }
}

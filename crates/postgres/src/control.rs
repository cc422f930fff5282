//! `global/pg_control`: a cluster's identity, state and latest checkpoint.

use std::fmt;

use crate::decode::{try_u32_at, u32_at, u64_at};
use crate::error::{Result, invalid, require};
use crate::version::Version;
use crate::wal::SegmentSize;
use crate::{Lsn, Major, SystemIdentifier, Timeline};

/// Where the control file lies in a data directory.
pub const PATH: &str = "global/pg_control";

const VERSION_OFFSET: usize = 8;
const LIMITS: [&str; 5] = [
    "max_connections",
    "max_worker_processes",
    "max_wal_senders",
    "max_prepared_transactions",
    "max_locks_per_transaction",
];

/// What the cluster was doing when the control file was last written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// Being created.
    Starting,
    /// A primary that stopped cleanly.
    ShutDown,
    /// A standby that stopped cleanly.
    ShutDownInRecovery,
    /// Writing its shutdown checkpoint.
    ShuttingDown,
    /// Replaying WAL after a crash.
    InCrashRecovery,
    /// A standby, or a restore that is replaying WAL.
    InArchiveRecovery,
    /// A primary that is running, or that crashed.
    InProduction,
}

impl State {
    /// Whether it is a standby's, or that of a recovery from an archive that has not ended.
    pub fn is_in_recovery(self) -> bool {
        matches!(self, Self::InArchiveRecovery | Self::ShutDownInRecovery)
    }

    fn from_number(number: u32) -> Result<Self> {
        Ok(match number {
            0 => Self::Starting,
            1 => Self::ShutDown,
            2 => Self::ShutDownInRecovery,
            3 => Self::ShuttingDown,
            4 => Self::InCrashRecovery,
            5 => Self::InArchiveRecovery,
            6 => Self::InProduction,
            _ => return Err(invalid!("cluster state {number} is not one of 0 to 6")),
        })
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Starting => "starting up",
            Self::ShutDown => "shut down",
            Self::ShutDownInRecovery => "shut down in recovery",
            Self::ShuttingDown => "shutting down",
            Self::InCrashRecovery => "in crash recovery",
            Self::InArchiveRecovery => "in archive recovery",
            Self::InProduction => "in production",
        })
    }
}

/// The fields of the control file that matter to a backup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControlFile {
    /// The cluster.
    pub system_identifier: SystemIdentifier,
    /// The catalog layout, as a date and a serial digit.
    pub catalog_version: u32,
    /// What the cluster was doing.
    pub state: State,
    /// Where the latest checkpoint's record starts.
    pub checkpoint: Lsn,
    /// Where replay from that checkpoint starts.
    pub redo: Lsn,
    /// That checkpoint's timeline.
    pub timeline: Timeline,
    /// How far a standby must replay to be consistent; zero on a primary.
    pub min_recovery_point: Lsn,
    /// The timeline of that point; zero on a primary.
    pub min_recovery_timeline: Timeline,
    /// The size of a relation block.
    pub block_bytes: u32,
    /// The blocks in a full relation segment; never zero.
    pub segment_blocks: u32,
    /// The size of a WAL segment.
    pub wal_segment_size: SegmentSize,
    /// Whether pages carry checksums.
    pub data_checksums: bool,
    /// The settings that a server which replays the cluster's WAL needs at least.
    pub limits: [(&'static str, u32); 5],
}

impl ControlFile {
    /// Reads a control file.
    ///
    /// A running server rewrites it in place, so a read that fails the CRC may
    /// only have been torn, and is worth repeating.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let require_bytes = |needed: usize| {
            let has = bytes.len();
            require!(
                has >= needed,
                "the control file has {has} bytes, but needs at least {needed}"
            );
            Ok(())
        };
        require_bytes(VERSION_OFFSET + 4)?;
        require!(!raw::is_big_endian(bytes), "it is from a big-endian machine");
        let number = u32_at(bytes, VERSION_OFFSET);
        let version = Version::of_control_version(number).ok_or_else(|| {
            invalid!("control file version {number} is not that of {}", Version::known())
        })?;
        let at = &version.control;
        require_bytes(at.crc + 4)?;
        let (stored, computed) = (u32_at(bytes, at.crc), crc32c::crc32c(&bytes[..at.crc]));
        require!(
            stored == computed,
            "the control file's CRC is {computed:08x}, but it records {stored:08x}"
        );

        let (block_bytes, segment_blocks) =
            (u32_at(bytes, at.block_bytes), u32_at(bytes, at.block_bytes + 4));
        require!(
            block_bytes.is_power_of_two() && (1024..=32768).contains(&block_bytes),
            "block size {block_bytes} is not a power of two from 1024 to 32768"
        );
        require!(segment_blocks > 0, "the relation segment size is 0 blocks");
        Ok(Self {
            system_identifier: SystemIdentifier(u64_at(bytes, 0)),
            catalog_version: u32_at(bytes, 12),
            state: State::from_number(u32_at(bytes, 16))?,
            checkpoint: Lsn(u64_at(bytes, 32)),
            redo: Lsn(u64_at(bytes, 40)),
            timeline: Timeline(u32_at(bytes, 48)),
            min_recovery_point: Lsn(u64_at(bytes, at.min_recovery_point)),
            min_recovery_timeline: Timeline(u32_at(bytes, at.min_recovery_point + 8)),
            block_bytes,
            segment_blocks,
            wal_segment_size: SegmentSize::new(u32_at(bytes, at.wal_segment_size))?,
            data_checksums: u32_at(bytes, at.data_checksums) != 0,
            limits: std::array::from_fn(|index| {
                (LIMITS[index], u32_at(bytes, at.limits + 4 * index))
            }),
        })
    }

    /// Whether a server of this supported major version wrote the file.
    pub fn matches(&self, major: Major) -> bool {
        Version::of(major)
            .is_some_and(|version| self.catalog_version / 100_000 == version.catalog_year)
    }

    /// The one that its server is on. After a failover, the last checkpoint stays on the old one for minutes.
    pub fn current_timeline(&self) -> Timeline {
        self.timeline.max(self.min_recovery_timeline)
    }
}

/// What the bytes of a control file tell, beside a [`ControlFile`].
pub(crate) mod raw {
    use super::{VERSION_OFFSET, Version, try_u32_at};

    /// Whether its server last ran with `wal_level = minimal`.
    pub fn has_minimal_wal(control: &[u8]) -> bool {
        let version = try_u32_at(control, VERSION_OFFSET).and_then(Version::of_control_version);
        version.and_then(|version| try_u32_at(control, version.control.wal_level)) == Some(0)
    }

    /// Whether `full_page_writes` was on at the last checkpoint.
    pub fn has_full_page_writes(control: &[u8]) -> bool {
        // In every version it follows the checkpoint's position and its two timelines.
        const OFFSET: usize = 56;
        control.get(OFFSET) == Some(&1)
    }

    /// Whether a big-endian machine wrote it, which is no damage.
    pub fn is_big_endian(control: &[u8]) -> bool {
        let swapped = try_u32_at(control, VERSION_OFFSET).map(u32::swap_bytes);
        swapped.and_then(Version::of_control_version).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_refused, damaged};

    /// A control file of PostgreSQL 18 up to its CRC, with some `u32` fields replaced.
    fn body(edits: &[(usize, u32)]) -> Vec<u8> {
        let fields =
            [(8, 1800), (12, 202_506_291), (16, 6), (216, 8192), (220, 131_072), (228, 1 << 24)];
        let mut bytes = vec![0; 292];
        for &(offset, value) in fields.iter().chain(edits) {
            bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        }
        bytes
    }

    fn checksummed(mut body: Vec<u8>) -> Vec<u8> {
        body.extend(crc32c::crc32c(&body).to_le_bytes());
        body
    }

    #[test]
    fn impossible_values_are_refused_despite_a_good_crc() {
        for (edit, words) in [
            ((8, 1201), "version 1201"),
            ((8, 1800_u32.swap_bytes()), "big-endian"),
            ((16, 7), "state 7"),
            ((216, 8191), "block size 8191"),
            ((220, 0), "0 blocks"),
            ((228, 0), "WAL segment size 0"),
        ] {
            assert_refused(ControlFile::parse(&checksummed(body(&[edit]))), words);
        }
    }

    #[test]
    fn no_cut_or_flipped_bit_goes_unnoticed() {
        let bytes = checksummed(body(&[]));
        assert_eq!(ControlFile::parse(&bytes).unwrap().state, State::InProduction);
        for at in 0..bytes.len() {
            assert_refused(ControlFile::parse(&bytes[..at]), "needs at least");
            let mut flipped = bytes.clone();
            flipped[at] ^= 1;
            assert!(ControlFile::parse(&flipped).is_err(), "flipped at {at}");
        }
    }

    #[test]
    fn a_catalog_version_matches_one_major() {
        for (major, catalog) in [
            (15, 202_209_061),
            (16, 202_307_071),
            (17, 202_406_281),
            (18, 202_506_291),
            (19, 202_610_061),
        ] {
            let control = ControlFile::parse(&checksummed(body(&[(12, catalog)]))).unwrap();
            assert!(
                (0..30)
                    .chain([u32::MAX])
                    .filter(|&other| control.matches(Major(other)))
                    .eq([major])
            );
        }
    }

    proptest! {
        #[test]
        fn whatever_is_accepted_has_usable_sizes(body in damaged(body(&[]))) {
            if let Ok(control) = ControlFile::parse(&checksummed(body)) {
                prop_assert!(control.segment_blocks > 0 && control.block_bytes.is_power_of_two());
            }
        }
    }
}

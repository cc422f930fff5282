//! `global/pg_control`: a cluster's identity, state and latest checkpoint.

use std::fmt;

use crate::decode::{u32_at, u64_at};
use crate::error::{Result, invalid, require};
use crate::wal::SegmentSize;
use crate::{Lsn, Major, SystemIdentifier, Timeline};

/// Where the control file lies in a data directory.
pub const PATH: &str = "global/pg_control";

/// Covers the CRC of every known version. The rest of the file is padding.
const USED_BYTES_MAX: usize = 296;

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
        require!(
            bytes.len() >= USED_BYTES_MAX,
            "the control file has {} bytes, but needs at least {USED_BYTES_MAX}",
            bytes.len()
        );
        let crc_offset = match u32_at(bytes, 8) {
            1300 | 1700 => 288,
            1800 => 292,
            other => {
                return Err(invalid!(
                    "control file version {other} is not 1300, 1700 or 1800 (PostgreSQL 15 to 18)"
                ));
            }
        };
        let (stored, computed) = (u32_at(bytes, crc_offset), crc32c::crc32c(&bytes[..crc_offset]));
        require!(
            stored == computed,
            "the control file's CRC is {computed:08x}, but it records {stored:08x}"
        );

        let (block_bytes, segment_blocks) = (u32_at(bytes, 216), u32_at(bytes, 220));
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
            min_recovery_point: Lsn(u64_at(bytes, 136)),
            min_recovery_timeline: Timeline(u32_at(bytes, 144)),
            block_bytes,
            segment_blocks,
            wal_segment_size: SegmentSize::new(u32_at(bytes, 228))?,
            data_checksums: u32_at(bytes, 252) != 0,
            limits: [
                ("max_connections", 180),
                ("max_worker_processes", 184),
                ("max_wal_senders", 188),
                ("max_prepared_transactions", 192),
                ("max_locks_per_transaction", 196),
            ]
            .map(|(name, offset)| (name, u32_at(bytes, offset))),
        })
    }

    /// Whether a server of this supported major version wrote the file.
    ///
    /// 13 to 16 share one control version, but every catalog version starts
    /// with the year of its release: 2022 for 15, and so on.
    pub fn matches(&self, major: Major) -> bool {
        major.is_supported() && self.catalog_version / 100_000 == 2007 + major.0
    }
}

pub(crate) mod level {
    /// Whether the server of this control file last ran with `wal_level = minimal`.
    pub fn has_minimal_wal(control: &[u8]) -> bool {
        control.get(172..176) == Some(&[0; 4])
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

    fn sealed(mut body: Vec<u8>) -> Vec<u8> {
        body.extend(crc32c::crc32c(&body).to_le_bytes());
        body
    }

    #[test]
    fn impossible_values_are_refused_despite_a_good_crc() {
        for (edit, words) in [
            ((8, 1201), "version 1201"),
            ((16, 7), "state 7"),
            ((216, 8191), "block size 8191"),
            ((220, 0), "0 blocks"),
            ((228, 0), "WAL segment size 0"),
        ] {
            assert_refused(ControlFile::parse(&sealed(body(&[edit]))), words);
        }
    }

    #[test]
    fn no_cut_or_flipped_bit_goes_unnoticed() {
        let bytes = sealed(body(&[]));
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
        for (major, catalog) in
            [(15, 202_209_061), (16, 202_307_071), (17, 202_406_281), (18, 202_506_291)]
        {
            let control = ControlFile::parse(&sealed(body(&[(12, catalog)]))).unwrap();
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
            if let Ok(control) = ControlFile::parse(&sealed(body)) {
                prop_assert!(control.segment_blocks > 0 && control.block_bytes.is_power_of_two());
            }
        }
    }
}

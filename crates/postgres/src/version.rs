//! All that differs between the major versions of PostgreSQL. A new one is one more row.

use crate::Major;

/// One major version.
#[derive(Debug)]
pub struct Version {
    /// Its number.
    pub major: Major,
    /// Each catalog version starts with the year of its release.
    pub(crate) catalog_year: u32,
    pub(crate) control_version: u32,
    pub(crate) control: ControlLayout,
    pub(crate) wal_magic: u16,
    /// `XLP_ALL_FLAGS`.
    pub(crate) wal_page_flags: u16,
    /// The page flag `XLP_FIRST_IS_OVERWRITE_CONTRECORD`.
    pub(crate) overwrites_continuation_flag: u16,
    /// The size of `xl_xact_stats_item`, in a commit record.
    pub(crate) dropped_statistics_bytes: usize,
    /// Where `relkind` lies among the values of a row of `pg_class`.
    pub(crate) class_kind_offset: usize,
    /// Whether it has WAL summaries, and incremental backups of its own.
    pub has_summaries: bool,
    /// The defaults of `ControlFile::limits`, in that order.
    pub default_limits: [u32; 5],
    /// The setting that limits replication origins.
    pub origins_setting: &'static str,
    /// Those that it added, of the settings that pbackup reads or sets.
    new_settings: &'static [&'static str],
}

/// Where the fields that have moved lie in `pg_control`.
#[derive(Debug)]
pub(crate) struct ControlLayout {
    /// Within a checkpoint, which starts a WAL record's data too.
    pub checkpoint_time: usize,
    /// Its timeline follows it.
    pub min_recovery_point: usize,
    pub wal_level: usize,
    /// The first of five.
    pub limits: usize,
    /// The blocks in a segment follow it.
    pub block_bytes: usize,
    pub wal_segment_size: usize,
    pub data_checksums: usize,
    pub crc: usize,
}

const V15: Version = Version {
    major: Major(15),
    catalog_year: 2022,
    control_version: 1300,
    control: ControlLayout {
        checkpoint_time: 64,
        min_recovery_point: 136,
        wal_level: 172,
        limits: 180,
        block_bytes: 216,
        wal_segment_size: 228,
        data_checksums: 252,
        crc: 288,
    },
    wal_magic: 0xD110,
    wal_page_flags: 0xF,
    overwrites_continuation_flag: 8,
    dropped_statistics_bytes: 12,
    class_kind_offset: 115,
    has_summaries: false,
    default_limits: [100, 8, 10, 0, 64],
    origins_setting: "max_replication_slots",
    new_settings: &[],
};

const V16: Version = Version { major: Major(16), catalog_year: 2023, wal_magic: 0xD113, ..V15 };

const V17: Version = Version {
    major: Major(17),
    catalog_year: 2024,
    control_version: 1700,
    wal_magic: 0xD116,
    has_summaries: true,
    new_settings: &["event_triggers", "synchronized_standby_slots", "transaction_timeout"],
    ..V16
};

const V18: Version = Version {
    major: Major(18),
    catalog_year: 2025,
    control_version: 1800,
    control: ControlLayout { crc: 292, ..V17.control },
    wal_magic: 0xD118,
    dropped_statistics_bytes: 16,
    class_kind_offset: 119,
    origins_setting: "max_active_replication_origins",
    new_settings: &["idle_replication_slot_timeout"],
    ..V17
};

const V19: Version = Version {
    major: Major(19),
    catalog_year: 2026,
    control_version: 1905,
    control: ControlLayout {
        checkpoint_time: 72,
        min_recovery_point: 144,
        wal_level: 180,
        limits: 188,
        block_bytes: 224,
        wal_segment_size: 240,
        data_checksums: 268,
        crc: 308,
    },
    wal_magic: 0xD122,
    wal_page_flags: 0x7,
    overwrites_continuation_flag: 4,
    default_limits: [100, 8, 10, 0, 128],
    new_settings: &["hosts_file"],
    ..V18
};

impl Version {
    /// Those that pbackup knows, oldest first.
    pub const ALL: &[Self] = &[V15, V16, V17, V18, V19];

    /// Gives nothing for one that pbackup does not know.
    pub fn of(major: Major) -> Option<&'static Self> {
        Self::ALL.iter().find(|version| version.major == major)
    }

    /// `major`, or else the known version that is nearest to it.
    pub fn nearest(major: Major) -> &'static Self {
        Self::ALL.iter().rfind(|version| version.major <= major).unwrap_or(&Self::ALL[0])
    }

    pub(crate) fn of_wal_magic(magic: u16) -> Option<&'static Self> {
        Self::ALL.iter().find(|version| version.wal_magic == magic)
    }

    /// Whether WAL with this magic could be of a version after all that we know.
    pub fn is_later_wal_magic(magic: u16) -> bool {
        magic > Self::nearest(Major(u32::MAX)).wal_magic && magic < 0xD200
    }

    /// 13 to 16 share a control version, and its layout.
    pub(crate) fn of_control_version(number: u32) -> Option<&'static Self> {
        Self::ALL.iter().find(|version| version.control_version == number)
    }

    /// For a message, such as "PostgreSQL 15 to 19".
    pub fn known() -> String {
        format!("PostgreSQL {} to {}", Self::ALL[0].major, Self::nearest(Major(u32::MAX)).major)
    }

    /// Whether it knows `name`, which is one that pbackup reads or sets.
    pub fn has_setting(&self, name: &str) -> bool {
        !Self::ALL
            .iter()
            .any(|later| later.major > self.major && later.new_settings.contains(&name))
    }
}

impl Major {
    /// Whether this crate knows the version's formats.
    pub fn is_supported(self) -> bool {
        Version::of(self).is_some()
    }

    /// Whether the version has WAL summaries and incremental backups of its own.
    pub fn has_summaries(self) -> bool {
        Version::nearest(self).has_summaries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_known_from_the_version_that_added_it() {
        let knowing = |name| {
            let versions = Version::ALL.iter().filter(|version| version.has_setting(name));
            versions.map(|version| version.major.0).min()
        };
        assert_eq!(knowing("statement_timeout"), Some(15));
        assert_eq!(knowing("transaction_timeout"), Some(17));
        assert_eq!(knowing("hosts_file"), Some(19));
    }
}

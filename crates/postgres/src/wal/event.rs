//! What a WAL record means to a recovery: where it can stop, and what it needs to get there.

use std::path::PathBuf;

use jiff::Timestamp;

use super::lists::EndingLists;
use super::record::{created_location, first_block, main_data};
use super::{RECORD_HEADER_BYTES, WalRecord};
use crate::decode::{u32_at, u64_at, until_nul};
use crate::relation::GLOBAL_TABLESPACE;
use crate::version::Version;
use crate::{Lsn, Oid};

pub(super) const XLOG: u8 = 0;
pub(super) const TRANSACTION: u8 = 1;
const TABLESPACE: u8 = 5;
const STANDBY: u8 = 8;
pub(super) const HEAP2: u8 = 9;
pub(super) const HEAP: u8 = 10;
const ORIGIN: u8 = 19;
/// From 1970 to 2000, where PostgreSQL's time begins.
const EPOCH_MICROSECONDS: i64 = 946_684_800_000_000;

/// A transaction's number as the WAL has it, without its epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Xid(pub u32);

/// The meaning of one record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WalEvent {
    /// A transaction commits, be it a prepared one.
    Commit(Xid, Timestamp),
    /// A transaction is rolled back.
    Abort(Xid, Timestamp),
    /// `PREPARE TRANSACTION`.
    Prepare(Timestamp),
    /// `pg_create_restore_point()`, with its name.
    RestorePoint(Vec<u8>),
    /// The server started with other values of `ControlFile::limits`, in that order.
    Limits([u32; 5]),
    /// The server started with `wal_level = minimal`, which no recovery can pass.
    MinimalWal,
    /// A shutdown, or the end of a recovery. No transaction that was running goes on.
    Restart,
    /// `CREATE TABLESPACE`. The location is empty for one inside `pg_tblspc`.
    Tablespace(PathBuf),
    /// A row of this shared catalog is overwritten, which no rollback undoes.
    SharedOverwrite(Oid),
    /// A transaction deletes a row of this shared catalog.
    SharedDelete(Oid, Xid),
    /// The running transactions, without which a server in recovery takes no connection.
    Running {
        /// If one has over 64 subtransactions, the list is of no use until all of them have ended.
        is_complete: bool,
        /// The oldest of them.
        oldest: Xid,
        /// The first that has not begun.
        next: Xid,
    },
    /// Anything else.
    Other,
}

/// Where the record before `record` starts.
pub fn previous(record: &WalRecord<'_>) -> Lsn {
    Lsn(u64_at(record.bytes, 8))
}

/// The number of the replication origin that replaying `record` advances.
pub fn origin(record: &WalRecord<'_>) -> Option<u16> {
    let bytes = match (record.bytes[17], &record.bytes[RECORD_HEADER_BYTES as usize..]) {
        (TRANSACTION, [253, rest @ ..]) => rest,
        (ORIGIN, _) if record.bytes[16] & 0xF0 == 0 => main_data(record.bytes)?.get(8..)?,
        _ => return None,
    };
    // That one stands for "do not replicate".
    Some(u16::from_le_bytes(*bytes.first_chunk()?)).filter(|number| *number != u16::MAX)
}

impl Xid {
    /// They wrap around.
    pub fn precedes(self, other: Self) -> bool {
        (self.0.wrapping_sub(other.0) as i32) < 0
    }
}

impl WalEvent {
    /// A record that is too short for its kind is [`WalEvent::Other`].
    pub fn of(record: &WalRecord<'_>) -> Self {
        let (xid, info) = (Xid(u32_at(record.bytes, 4)), record.bytes[16]);
        let event = match record.bytes[17] {
            XLOG => of_server(record, info & 0xF0),
            TRANSACTION => of_transaction(record, xid, info),
            TABLESPACE if info & 0xF0 == 0 => created_location(record.bytes).map(Self::Tablespace),
            STANDBY if info & 0xF0 == 0x10 => {
                main_data(record.bytes).and_then(|data| data.get(..20)).map(|data| Self::Running {
                    is_complete: data[8] == 0,
                    next: Xid(u32_at(data, 12)),
                    oldest: Xid(u32_at(data, 16)),
                })
            }
            HEAP if info & 0x70 == 0x70 => shared_catalog(record).map(Self::SharedOverwrite),
            HEAP if info & 0x70 == 0x10 => {
                shared_catalog(record).map(|catalog| Self::SharedDelete(catalog, xid))
            }
            _ => None,
        };
        event.unwrap_or(Self::Other)
    }
}

/// When the server wrote `record`, if that ends a recovery, as the first of a timeline does. A
/// checkpoint has whole seconds, and gives the end of its own.
pub fn end_of_recovery(record: &WalRecord<'_>) -> Option<Timestamp> {
    let data = main_data(record.bytes)?;
    match (record.bytes[17], record.bytes[16] & 0xF0) {
        (XLOG, 0x90) => time(data),
        (XLOG, 0x00) => {
            let seconds = data.get(record.version.control.checkpoint_time..)?.first_chunk()?;
            Timestamp::from_second(i64::from_le_bytes(*seconds).checked_add(1)?).ok()
        }
        _ => None,
    }
}

fn of_server(record: &WalRecord<'_>, kind: u8) -> Option<WalEvent> {
    match kind {
        0x00 | 0x90 => Some(WalEvent::Restart),
        0x60 => {
            let data = main_data(record.bytes)?.get(..24)?;
            Some(match u32_at(data, 20) {
                0 => WalEvent::MinimalWal,
                _ => WalEvent::Limits(std::array::from_fn(|index| u32_at(data, 4 * index))),
            })
        }
        0x70 => Some(WalEvent::RestorePoint(until_nul(main_data(record.bytes)?.get(8..)?).into())),
        _ => None,
    }
}

fn of_transaction(record: &WalRecord<'_>, xid: Xid, info: u8) -> Option<WalEvent> {
    let data = main_data(record.bytes)?;
    match info & 0x70 {
        0x00 => Some(WalEvent::Commit(xid, time(data)?)),
        0x10 => Some(WalEvent::Prepare(time(data.get(16..)?)?)),
        0x20 => Some(WalEvent::Abort(xid, time(data)?)),
        0x30 => Some(WalEvent::Commit(prepared_xid(data, record.version)?, time(data)?)),
        0x40 => Some(WalEvent::Abort(prepared_xid(data, record.version)?, time(data)?)),
        _ => None,
    }
}

fn prepared_xid(data: &[u8], version: &Version) -> Option<Xid> {
    EndingLists::parse(data, version)?.prepared_xid.map(Xid)
}

pub(super) fn time(data: &[u8]) -> Option<Timestamp> {
    timestamp(i64::from_le_bytes(*data.first_chunk()?))
}

/// From the server's count of microseconds.
pub fn timestamp(since_2000: i64) -> Option<Timestamp> {
    Timestamp::from_microsecond(since_2000.checked_add(EPOCH_MICROSECONDS)?).ok()
}

fn shared_catalog(record: &WalRecord<'_>) -> Option<Oid> {
    let relation = first_block(record.bytes)?.relation;
    (relation.tablespace == GLOBAL_TABLESPACE).then_some(relation.number)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_record_panics_and_a_transaction_needs_its_time(
            manager in prop::sample::select(vec![XLOG, TRANSACTION, TABLESPACE, STANDBY, HEAP, ORIGIN]),
            info: u8,
            data in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..60),
        ) {
            let bytes = [&[0; 16][..], &[info, manager], &[0; 6], &[255, 0], &data].concat();
            let record = WalRecord { lsn: Lsn(0), bytes: &bytes, version: &Version::ALL[3] };
            let event = WalEvent::of(&record);
            prop_assert!(origin(&record).is_none() || manager == ORIGIN);
            prop_assert!(data.len() >= 8 || !matches!(event, WalEvent::Commit(..) | WalEvent::Abort(..)));
        }
    }
}

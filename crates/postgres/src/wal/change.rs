//! What a WAL record does to tables and their rows.
//!
//! A record names a row of `pg_class` only by its place, and an update leaves out the bytes that
//! stay. But the first change to a page after a checkpoint brings its image. So the decoder keeps
//! the rows of that catalog that it has seen, and can then tell the whole row before and after.

use std::collections::{BTreeMap, BTreeSet};

use super::WalRecord;
use super::catalog::{self, ClassRow, FileKey, PG_CLASS, PG_INHERITS, ParentLink};
use super::ending::TransactionEnd;
use super::event::{HEAP, HEAP2, TRANSACTION, XLOG, Xid};
use super::image::{self, Unzstd};
use super::parts::{BlockPart, RecordParts};
use super::record::main_data;
use crate::Oid;
use crate::decode::{u16_at, u32_at};

const STORAGE: u8 = 2;
const RELATION_MAP: u8 = 7;

const CREATE_FILE: u8 = 0x10;
const INSERT: u8 = 0x00;
const DELETE: u8 = 0x10;
const UPDATE: u8 = 0x20;
const HOT_UPDATE: u8 = 0x40;

/// `ON CONFLICT` takes back a row that it has just inserted.
const DELETE_IS_SUPER: u8 = 1 << 3;
const DELETE_IS_PARTITION_MOVE: u8 = 1 << 4;
const UPDATE_KEEPS_PREFIX: u8 = 1 << 5;
const UPDATE_KEEPS_SUFFIX: u8 = 1 << 6;

/// The part of a tuple's header that a record replaces with five bytes.
const TUPLE_HEADER_BYTES: usize = 23;
/// About 64 MiB. Beyond that all are forgotten, until their next images.
const KEPT_ROWS_MAX: usize = 250_000;

/// What one record does. It counts only if its transaction commits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataChange {
    /// One row is deleted.
    Deleted(FileKey),
    /// One row is updated, or moved to another partition.
    Updated(FileKey),
    /// A file is made, in this tablespace.
    NewFile(Oid, FileKey),
    /// A row is inserted into `pg_class`.
    NewRelation(ClassRow),
    /// A row of `pg_class` is replaced or deleted. Either is absent if the WAL has not shown it.
    Redefined {
        /// What it was.
        old: Option<ClassRow>,
        /// What it is now.
        new: Option<ClassRow>,
    },
    /// A table gets a parent.
    Attached(ParentLink),
    /// These are now the files of the catalogs that a map file locates.
    Mapped(Vec<FileKey>),
    /// The transaction ends.
    End(TransactionEnd),
}

/// A file, a block and an offset number.
type RowPlace = (FileKey, u32, u16);

/// Takes records in their order.
pub struct ChangeDecoder {
    /// The files of our two catalogs, where a rewrite has changed their numbers.
    class_files: BTreeSet<FileKey>,
    inherits_files: BTreeSet<FileKey>,
    /// The values of the rows of `pg_class`.
    rows: BTreeMap<RowPlace, Vec<u8>>,
    unzstd: Unzstd,
}

impl ChangeDecoder {
    /// `unzstd` fills its second argument from a zstd frame, and says whether it could.
    pub fn new(unzstd: fn(&[u8], &mut [u8]) -> bool) -> Self {
        let (class_files, inherits_files, rows) = Default::default();
        Self { class_files, inherits_files, rows, unzstd }
    }

    /// Says that the catalog with the OID `catalog` lies in `file`.
    pub fn locate(&mut self, catalog: Oid, file: FileKey) {
        match catalog {
            PG_CLASS => _ = self.class_files.insert(file),
            PG_INHERITS => _ = self.inherits_files.insert(file),
            _ => {}
        }
    }

    /// After records were left out, a place may hold another row.
    pub fn forget_rows(&mut self) {
        self.rows.clear();
    }

    /// With the transaction or subtransaction that makes the change.
    pub fn decode(&mut self, record: &WalRecord<'_>) -> Option<(Xid, DataChange)> {
        let (info, manager) = (record.bytes[16], record.bytes[17]);
        let change = match manager {
            TRANSACTION => {
                return TransactionEnd::of(record).map(|(xid, end)| (xid, DataChange::End(end)));
            }
            STORAGE if info & 0xF0 == CREATE_FILE => {
                let locator = main_data(record.bytes)?.get(..12)?;
                let [tablespace, database, number] = [0, 4, 8].map(|at| Oid(u32_at(locator, at)));
                DataChange::NewFile(tablespace, FileKey { database, number })
            }
            RELATION_MAP => {
                // The database, its tablespace and a length; then the file, with a magic and a count.
                let (header, pairs) = main_data(record.bytes)?.split_first_chunk::<20>()?;
                let (database, count) = (Oid(u32_at(header, 0)), u32_at(header, 16) as usize);
                let file = |pair| FileKey { database, number: Oid(u32_at(pair, 4)) };
                DataChange::Mapped(pairs.chunks_exact(8).take(count).map(file).collect())
            }
            XLOG | HEAP | HEAP2 => {
                let parts = RecordParts::of(record.bytes)?;
                parts.blocks.iter().for_each(|block| self.keep_image(block));
                (manager == HEAP).then(|| self.of_heap(record, &parts))??
            }
            _ => return None,
        };
        Some((Xid(u32_at(record.bytes, 4)), change))
    }

    fn is_class(&self, file: FileKey) -> bool {
        file.number == PG_CLASS || self.class_files.contains(&file)
    }

    fn page(&self, block: &BlockPart<'_>) -> Option<Vec<u8>> {
        block.image.and_then(|(header, stored)| image::restore(header, stored, self.unzstd))
    }

    fn keep_image(&mut self, block: &BlockPart<'_>) {
        if block.image.is_some() && self.is_class(block.file) {
            for (number, values) in catalog::rows(&self.page(block).unwrap_or_default()) {
                self.keep((block.file, block.block, number), values.into());
            }
        }
    }

    fn keep(&mut self, place: RowPlace, values: Vec<u8>) {
        if self.rows.len() >= KEPT_ROWS_MAX {
            self.forget_rows();
        }
        self.rows.insert(place, values);
    }

    fn of_heap(&mut self, record: &WalRecord<'_>, parts: &RecordParts<'_>) -> Option<DataChange> {
        let (block, main) = (parts.block(0)?, parts.main_data);
        let (file, is_class) = (block.file, self.is_class(block.file));
        let place = |block: &BlockPart<'_>, at: usize| {
            Some((file, block.block, u16_at(main.get(at..at + 2)?, 0)))
        };
        let row = |this: &Self, place: RowPlace| {
            ClassRow::parse(file.database, this.rows.get(&place)?, record.version)
        };
        match record.bytes[16] & 0x70 {
            INSERT if is_class => {
                let place = place(block, 0)?;
                self.write(place, block, || logged_values(block.data).map(Into::into));
                let row = row(self, place)?;
                row.rewrites.zip(row.file).inspect(|(catalog, file)| self.locate(*catalog, *file));
                Some(DataChange::NewRelation(row))
            }
            INSERT if file.number == PG_INHERITS || self.inherits_files.contains(&file) => {
                let (page, (.., number)) = (self.page(block).unwrap_or_default(), place(block, 0)?);
                let in_image = catalog::rows(&page).find(|row| row.0 == number).map(|row| row.1);
                let values = in_image.or(logged_values(block.data))?;
                ParentLink::parse(file.database, values).map(DataChange::Attached)
            }
            DELETE if is_class => {
                Some(DataChange::Redefined { old: row(self, place(block, 4)?), new: None })
            }
            DELETE => match *main.get(7)? {
                flags if flags & DELETE_IS_SUPER != 0 => None,
                flags if flags & DELETE_IS_PARTITION_MOVE != 0 => Some(DataChange::Updated(file)),
                _ => Some(DataChange::Deleted(file)),
            },
            UPDATE | HOT_UPDATE if is_class => {
                let (old, new) = (place(parts.block(1).unwrap_or(block), 4)?, place(block, 12)?);
                let before = self.rows.get(&old).cloned().unwrap_or_default();
                self.write(new, block, || updated_values(block.data, main[7], &before));
                Some(DataChange::Redefined { old: row(self, old), new: row(self, new) })
            }
            UPDATE | HOT_UPDATE => Some(DataChange::Updated(file)),
            _ => None,
        }
    }

    /// A block's image takes the place of its data, and has been kept already.
    fn write(
        &mut self,
        place: RowPlace,
        block: &BlockPart<'_>,
        values: impl FnOnce() -> Option<Vec<u8>>,
    ) {
        if block.image.is_none() {
            match values() {
                Some(values) => self.keep(place, values),
                None => _ = self.rows.remove(&place),
            }
        }
    }
}

/// They follow `xl_heap_header`, and the rest of the tuple's own header.
fn logged_values(data: &[u8]) -> Option<&[u8]> {
    let (header, rest) = data.split_first_chunk::<5>()?;
    rest.get(usize::from(header[4]).checked_sub(TUPLE_HEADER_BYTES)?..)
}

fn updated_values(mut data: &[u8], flags: u8, old: &[u8]) -> Option<Vec<u8>> {
    let mut kept_bytes = |flag: u8| match flags & flag {
        0 => Some(0),
        _ => Some(usize::from(u16_at(data.split_off(..2)?, 0))),
    };
    let prefix = old.get(..kept_bytes(UPDATE_KEEPS_PREFIX)?)?;
    let suffix = &old[old.len().checked_sub(kept_bytes(UPDATE_KEEPS_SUFFIX)?)?..];
    Some([prefix, logged_values(data)?, suffix].concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Lsn;
    use crate::version::Version;

    #[test]
    fn an_update_takes_both_ends_from_the_old_row_if_that_is_known() {
        let data = b"\x02\0\x03\0\0\0\0\0\x18\0NEW";
        let flags = UPDATE_KEEPS_PREFIX | UPDATE_KEEPS_SUFFIX;
        assert_eq!(updated_values(data, flags, b"ab-cde").unwrap(), b"abNEWcde");
        assert_eq!(updated_values(data, flags, b""), None);
        assert_eq!(updated_values(&data[4..], 0, b"").unwrap(), b"NEW");
    }

    proptest! {
        #[test]
        fn no_record_panics_and_a_row_is_in_the_file_of_its_block(
            manager in prop::sample::select(vec![XLOG, TRANSACTION, STORAGE, RELATION_MAP, HEAP, HEAP2]),
            number in prop::sample::select(vec![PG_CLASS.0, PG_INHERITS.0, 20_000]),
            info: u8,
            data in prop::collection::vec(prop_oneof![0..3u8, 23..33u8, any::<u8>()], 0..200),
            main in prop::collection::vec(prop_oneof![Just(0), 0..3u8, any::<u8>()], 0..60),
        ) {
            let locator = [1663, 5, number, 0].map(u32::to_le_bytes).concat();
            let (block, data) = match manager {
                TRANSACTION | STORAGE | RELATION_MAP => (Vec::new(), Vec::new()),
                _ => ([&[0, 0x20, data.len() as u8, 0][..], &locator].concat(), data),
            };
            let header = [&[0; 16][..], &[info, manager], &[0; 6]].concat();
            let bytes = [header, block, vec![255, main.len() as u8], data, main].concat();
            let record = WalRecord { lsn: Lsn(0), bytes: &bytes, version: &Version::ALL[3] };
            let change = ChangeDecoder::new(|_, _| false).decode(&record);
            if let Some((_, DataChange::Deleted(file) | DataChange::Updated(file))) = change {
                prop_assert_eq!(file, FileKey { database: Oid(5), number: Oid(number) });
            }
        }
    }
}

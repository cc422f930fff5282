//! Databases that the server copies file by file.
//!
//! `ALTER DATABASE SET TABLESPACE` and `CREATE DATABASE … STRATEGY file_copy` log no data. Replay
//! copies the source's directory as the backup has it. That is wrong if the backup read the
//! directory after the server had changed or removed it.

use std::collections::BTreeMap;

use crate::Oid;
use crate::decode::try_u32_at;
use crate::wal::event::{HEAP2, XLOG};
use crate::wal::record::{changes_visibility_map, first_block, main_data};

const DATABASE: u8 = 4;
const FILE_COPY: u8 = 0x00;
const DROP: u8 = 0x20;
const PRUNE: u8 = 0x10;

/// A copy that replay may get wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokenCopy {
    /// This database moved to another tablespace.
    Moved(Oid),
    /// A database was made from a template, which then changed or was dropped.
    TemplateChanged {
        /// The new one.
        database: Oid,
        /// Its source.
        template: Oid,
    },
}

#[derive(Default)]
pub struct DatabaseCopies {
    /// The first copy of each template.
    by_template: BTreeMap<Oid, Oid>,
    pub broken: Option<BrokenCopy>,
}

impl DatabaseCopies {
    /// Whether records of this resource manager matter now.
    pub fn wants(&self, manager: u8) -> bool {
        manager == DATABASE || !self.by_template.is_empty()
    }

    /// Takes the start of a record.
    pub fn read(&mut self, record: &[u8], manager: u8, info: u8) {
        let oid = |index: usize| try_u32_at(main_data(record)?, 4 * index).map(Oid);
        let changed = match manager {
            DATABASE if info & 0xF0 == FILE_COPY => {
                match oid(0).zip(oid(2)) {
                    Some((database, source)) if database == source => {
                        _ = self.broken.get_or_insert(BrokenCopy::Moved(database))
                    }
                    Some((database, template)) => {
                        _ = self.by_template.entry(template).or_insert(database)
                    }
                    None => {}
                }
                None
            }
            DATABASE if info & 0xF0 == DROP => oid(0),
            // A session that only reads sets hint bits and prunes pages, which changes no row.
            // From 19 on it may also mark a page all-visible, which is wrong for the copy.
            XLOG => None,
            HEAP2 if info & 0x70 == PRUNE && !changes_visibility_map(record) => None,
            _ => first_block(record).map(|block| block.relation.database),
        };
        if let Some((&template, &database)) =
            changed.and_then(|it| self.by_template.get_key_value(&it))
        {
            self.broken.get_or_insert(BrokenCopy::TemplateChanged { database, template });
        }
    }
}

//! Finding damaged pages in the source, and telling them from pages that are being written.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blockio::{File, Stop};
use parking_lot::Mutex;
use postgres::{BLOCK_BYTES, BlockNumber, Lsn, page};

use crate::{Message, Result, units};

/// A write that tore our read ends within these.
const PAUSES_MILLISECONDS: [u64; 4] = [0, 5, 20, 75];
/// 8 GiB of damaged pages; beyond that the count is a lower bound.
const SUSPECTS_MAX: usize = 1 << 20;
const BLOCKS_NAMED_MAX: usize = 10;

pub struct PageCheck {
    is_live: bool,
    suspects: Mutex<Suspects>,
}

/// The pages that kept failing.
#[derive(Default)]
struct Suspects {
    /// For each file, its blocks with their LSNs.
    files: BTreeMap<PathBuf, BTreeMap<u64, Lsn>>,
    count: usize,
}

impl PageCheck {
    pub fn new(is_live: bool) -> Self {
        Self { is_live, suspects: Mutex::default() }
    }

    /// Checks `bytes`, read at `offset` of a file that starts with block `first` of its fork.
    /// A torn page is replaced by a later read of it.
    pub fn check(
        &self,
        file: &File,
        path: &Path,
        first: BlockNumber,
        offset: u64,
        bytes: &mut [u8],
        stop: &Stop,
    ) -> Result<()> {
        let in_file = |index: usize| offset / BLOCK_BYTES as u64 + index as u64;
        let in_fork = |index| BlockNumber(first.0.wrapping_add(in_file(index) as u32));
        // Each with whether its last two reads were alike.
        let failing = page::invalid_pages(bytes, in_fork(0)).into_iter().map(|index| (index, true));
        let (mut failing, pages): (Vec<_>, &mut [[u8; BLOCK_BYTES]]) =
            (failing.collect(), bytes.as_chunks_mut().0);
        for pause in PAUSES_MILLISECONDS {
            if failing.is_empty() || !self.is_live {
                break;
            }
            stop.sleep(Duration::from_millis(pause))?;
            let mut again = [0; BLOCK_BYTES];
            for (index, _) in std::mem::take(&mut failing) {
                // A page that is gone was cut off, which replay will do too.
                if file.read_up_to(&mut again, in_file(index) * BLOCK_BYTES as u64)? == BLOCK_BYTES
                {
                    if !page::is_valid(&again, in_fork(index)) {
                        failing.push((index, again == pages[index]));
                    }
                    pages[index] = again;
                }
            }
        }
        for (index, _) in failing.into_iter().filter(|(_, is_stable)| *is_stable) {
            let Suspects { files, count } = &mut *self.suspects.lock();
            if *count < SUSPECTS_MAX {
                files
                    .entry(path.to_owned())
                    .or_default()
                    .insert(in_file(index), page::lsn(&pages[index]));
                *count += 1;
            }
        }
        Ok(())
    }

    /// The number of damaged pages, and a message for each file that has any. A page that was
    /// written within `replayed` is no loss: the WAL has an image of it.
    pub fn damage(&self, replayed: Option<RangeInclusive<Lsn>>) -> (u64, Vec<Message>) {
        let (mut total, mut messages) = (0, Vec::new());
        for (path, blocks) in std::mem::take(&mut self.suspects.lock().files) {
            let is_lost = |lsn: &Lsn| !replayed.as_ref().is_some_and(|range| range.contains(lsn));
            let blocks: Vec<_> = blocks.into_iter().filter(|(_, lsn)| is_lost(lsn)).collect();
            if blocks.is_empty() {
                continue;
            }
            total += blocks.len() as u64;
            let named: Vec<_> =
                blocks.iter().take(BLOCKS_NAMED_MAX).map(|(block, _)| block.to_string()).collect();
            let more = if blocks.len() > named.len() { " and more" } else { "" };
            messages.push(message!(
                "the source's {path:?} has {} with a wrong checksum: block {}{more}\ndetail: They are stored as found.\nhint: Keep your older backups.",
                units::count(blocks.len() as u64, "page"),
                named.join(", "),
            ));
        }
        (total, messages)
    }
}

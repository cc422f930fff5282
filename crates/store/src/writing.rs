//! What the writers in `format` share. [`crate::sink`] is its public face, and has the order of calls.

pub mod cutter;
pub mod describe;
pub mod frame;
mod governor;
pub mod in_pieces;
pub mod meter;
pub mod share;
pub mod threads;
pub mod tree;
pub mod volume;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blockio::copy::{Attempt, Span};
use blockio::{Buffer, Crc, Disk, Durability, Stop};
use compress::Spec;
use postgres::Oid;
use postgres::checksum::Checksum;
use postgres::manifest::Digest;

use self::share::Traffic;
use crate::record::Provenance;
use crate::{
    BackupId, BlockHash, Cataloged, Destination, Entry, Format, FrameNumber, Origin, Permissions,
    Recipient, Record, Result, SourceKind, StoredPiece,
};

/// A range of a file, or a whole entry without content.
#[derive(Clone)]
pub struct Piece {
    /// What it is a piece of.
    pub entry: Arc<Entry>,
    /// Where it starts in the file.
    pub offset: u64,
    /// Its length; at most [`PIECE_BYTES`](crate::PIECE_BYTES).
    pub bytes: usize,
}

impl Piece {
    /// Whether it is all of its entry.
    pub fn is_whole(&self) -> bool {
        self.bytes as u64 == self.entry.size()
    }

    /// The bytes of its file that it stands for.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes as u64
    }

    pub(crate) fn is_last(&self) -> bool {
        self.offset + self.bytes as u64 == self.entry.size()
    }
}

/// Bytes of an output that lie uncompressed in an input.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    /// Where they are, and where they go.
    pub span: Span<'a>,
    /// Whether they end the file that they are in.
    pub ends_source: bool,
}

/// Pieces of different lanes never share a batch, and one thread feeds a lane at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane(pub(crate) Option<crate::layout::TarArchive>);

/// The size of what is about to be written.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpectedSize {
    /// The number of entries.
    pub entries: u64,
    /// The sum of their sizes.
    pub bytes: u64,
    /// The sum of the lengths of their paths.
    pub path_bytes: u64,
}

/// A container that is being written.
pub trait Sink: Sync {
    /// Refuses an entry that this format cannot hold.
    fn admit(&self, _entry: &Entry) -> Result<()> {
        Ok(())
    }

    /// Says how much is coming. It is an estimate.
    fn expect(&self, _size: ExpectedSize) -> Result<()> {
        Ok(())
    }

    /// Readies the place of an entry, and says which lane its pieces take.
    fn announce(&self, _entry: &Entry) -> Result<Lane> {
        Ok(Lane::default())
    }

    /// The lane of an admitted entry, if the pieces of that lane's files must not mix.
    #[doc(hidden)]
    fn ordered_lane(&self, _entry: &Entry) -> Option<Lane> {
        None
    }

    /// Tries whether blocks of `source` can be shared with the place of `entry`. Leaves nothing.
    fn probe_clone(&self, _entry: &Entry, _source: &Extent<'_>) -> Result<Attempt> {
        Ok(Attempt::Unsupported("only a plain output can share blocks"))
    }

    /// Tries whether the place of `entry` can have a hard link to `original`. Leaves nothing.
    fn probe_link(&self, _entry: &Entry, _original: &Path) -> Result<()> {
        Ok(())
    }

    /// Makes an announced file a hard link, if the format can. No piece of it may then be kept.
    fn link(&self, _entry: &Entry, _original: &Path) -> Result<bool> {
        Ok(false)
    }

    /// Makes an announced file one hole, of its length. No piece of it may then be kept.
    #[doc(hidden)]
    fn leave_hollow(&self, entry: &Entry) -> Result<()> {
        Err(crate::Error::damaged(&entry.path, "only a new plain directory can have it as a hole"))
    }

    /// One for each worker.
    fn packer(&self) -> Result<Box<dyn Packer + '_>>;

    /// About how much memory each packer takes.
    #[doc(hidden)]
    fn packer_bytes(&self) -> u64 {
        2 * crate::PIECE_BYTES as u64
    }

    /// After `Ok`, the output is complete and as durable as was asked.
    fn commit(self: Box<Self>, contents: Contents) -> Result<Written>;

    /// Gives the commit record, if there will be one, its provenance.
    #[doc(hidden)]
    fn record_provenance(&mut self, _provenance: Provenance) {}
}

/// Takes one worker's pieces.
pub trait Packer {
    /// Gives the place for the bytes of `piece`. They are dropped unless `keep` follows.
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]>;

    /// Lets the filesystem fill a part of `piece`, if it can. `keep` then writes only the rest.
    /// A later extent overrides an earlier one.
    fn share(&mut self, _piece: &Piece, _extent: Extent<'_>) -> Result<()> {
        Ok(())
    }

    /// The parts of `piece` that `share` has not filled.
    fn unshared(&mut self, piece: &Piece) -> Vec<Range<u64>> {
        vec![piece.range()]
    }

    /// Keeps the reserved piece. If pieces lie in frames, returns its offset in this batch's.
    fn keep(&mut self, piece: &Piece, crc: Crc) -> Result<Option<u32>>;

    /// Like `keep`, in the batch of this number. Returns where the piece lies, if that is in frames.
    /// `hashes` are those of its blocks, or empty.
    #[doc(hidden)]
    fn keep_in(
        &mut self,
        frame: FrameNumber,
        piece: &Piece,
        crc: Crc,
        _hashes: &[BlockHash],
    ) -> Result<Vec<StoredPiece>> {
        let place = |at| StoredPiece { frame, at, bytes: piece.bytes as u32, crc };
        Ok(self.keep(piece, crc)?.map(place).into_iter().collect())
    }

    /// Takes `stored` as the frame of a batch that has only `piece`, if packing that would give the
    /// same. Then nothing is reserved or kept.
    #[doc(hidden)]
    fn try_adopt(
        &mut self,
        _batch: FrameNumber,
        _piece: &Piece,
        _stored: &crate::backup::LoneFrame<'_>,
    ) -> Result<Option<StoredPiece>> {
        Ok(None)
    }

    /// Ends a batch. Batches are numbered from zero in the order in which they were fed.
    fn finish_batch(&mut self, _number: FrameNumber, _lane: Lane) -> Result<()> {
        Ok(())
    }

    /// How long its calls have waited for the destinations.
    fn waited(&self) -> Duration {
        Duration::ZERO
    }
}

/// Runs `call`, and adds the time that it takes to `total`.
pub fn timed<T>(total: &mut Duration, call: impl FnOnce() -> T) -> T {
    let (began, result) = (Instant::now(), call());
    *total += began.elapsed();
    result
}

/// An entry that went through a sink.
pub struct Stored {
    /// What the catalog says of it.
    pub cataloged: Cataloged,
    /// What the manifest says of it.
    pub checksum: Option<Checksum>,
}

/// All that a commit has to write down.
pub struct Contents {
    /// In the order of [`Entry::key`].
    pub entries: Vec<Stored>,
    /// Where the tree came from.
    pub origin: Origin,
    /// The state that the tree holds, if an earlier backup named it.
    pub state_id: Option<Digest>,
}

impl Contents {
    pub(crate) fn tree(&self) -> impl DoubleEndedIterator<Item = &Entry> + Clone {
        self.entries.iter().map(|stored| &stored.cataloged.entry)
    }
}

/// What a commit left.
#[derive(Default)]
pub struct Written {
    /// Absent if the output is a bare tree, not a backup.
    pub record: Option<Record>,
    /// Each output directory.
    pub destinations: Vec<Destination>,
    /// Destinations that had no room for the catalog, and are no part of the backup.
    pub left_out: Vec<PathBuf>,
    /// The bytes that did not have to be written.
    pub traffic: Traffic,
}

/// How to write.
pub struct SinkSettings {
    /// The way to the files.
    pub disk: Disk,
    /// Ends the writers' waits, and takes their failures.
    pub stop: Stop,
    /// The name of the backup.
    pub id: BackupId,
    /// The container.
    pub format: Format,
    /// The codec; none for plain.
    pub compression: Spec,
    /// Whom the volumes of a striped backup are encrypted to, if anybody.
    pub recipients: Vec<Recipient>,
    /// What the tree is of. An ordinary directory in the plain format is the bare tree.
    pub source: SourceKind,
    /// Who may read the output.
    pub permissions: Permissions,
    /// How it is made durable.
    pub durability: Durability,
    /// The number of workers that will feed it.
    pub jobs: usize,
    /// Writers for each device, if the user chose.
    pub writers: Option<usize>,
    /// On how many destinations each piece of a striped backup lies.
    pub copies: usize,
    /// Whether a plain cluster gets a manifest, and with it our metadata.
    pub manifest: bool,
    /// The tablespaces of a plain cluster. Their directories are the last of the outputs.
    pub tablespaces: Vec<Oid>,
    /// Whether a range that cannot be shared goes through `copy_file_range`. Where we have read
    /// the bytes and the filesystem is local, writing them is faster.
    pub copies_in_kernel: bool,
}

/// The sink that writes nothing, for reading a tree only to check it.
pub struct Discard;

impl Sink for Discard {
    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        Ok(Box::new(Buffer::with_capacity(crate::PIECE_BYTES)))
    }

    fn commit(self: Box<Self>, _: Contents) -> Result<Written> {
        Ok(Written::default())
    }
}

impl Packer for Buffer {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        Ok(self.reset_to(piece.bytes))
    }

    fn keep(&mut self, _: &Piece, _: Crc) -> Result<Option<u32>> {
        Ok(None)
    }
}

pub fn destination(path: PathBuf, bytes: u64, meter: &meter::Meter) -> Destination {
    let (bytes_per_second, writers) = (meter.overall_speed() as u64, meter.governor.settled());
    Destination { path, bytes, bytes_per_second, writers, filled_up: false }
}

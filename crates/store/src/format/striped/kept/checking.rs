//! Reading back one volume of an earlier run, and closing it where it stops being whole.

use std::collections::HashMap;
use std::path::Path;

use blockio::{Buffer, BufferPool, Crc, File, SyncQueue};

use super::super::index::{VolumeIndex, open_to_cut};
use crate::catalog::{FRAME_BYTES_MAX, Frame};
use crate::envelope::envelope_after;
use crate::layout::{VolumeNumber, index_name, parity_name, volume_name};
use crate::parity::{STRETCH_BYTES, Stretch};
use crate::writing::cutter::Cutter;
use crate::writing::volume::ending;
use crate::writing::{SinkSettings, frame};
use crate::{Error, FrameNumber, PIECE_BYTES, Result};

/// Far beyond any that a take writes, and small enough that later ones cannot overflow.
const OFFSET_MAX: u64 = 1 << 60;
const NUMBER_MAX: u32 = 1 << 31;

/// A closed volume that is as its index says.
pub struct CheckedVolume {
    pub index: VolumeIndex,
    pub number: VolumeNumber,
    /// Empty for a parity file, and without parity.
    pub stretches: Vec<Stretch>,
}

impl CheckedVolume {
    pub fn check(
        index_path: &Path,
        destination: usize,
        has_parity: bool,
        settings: &SinkSettings,
        sync: &SyncQueue,
    ) -> Result<Self> {
        let mut index = VolumeIndex::read(&settings.disk, index_path)?;
        let is_its_own = |number: &_| index_path.ends_with(index_name(*number));
        let number = index.volume.number().filter(is_its_own);
        let number = number.filter(|it| fits(&index, *it, destination, settings));
        let number = number.ok_or_else(|| Error::damaged(index_path, "it is not this volume's"))?;
        let file = settings.disk.open(&index_path.with_file_name(&index.volume.name))?;
        let read = |index: &_| read_whole(&file, index, has_parity.then_some(number), settings);
        let is_closed = index.is_closed && file.metadata()?.len() == index.volume.bytes();
        let stretches = match is_closed.then(|| read(&index)) {
            None | Some(Err(Error::Damaged { .. })) => {
                cut_and_close(&file, &mut index, index_path, settings)?;
                read(&index)?
            }
            Some(result) => result?,
        };
        // The run that wrote it may have ended before that.
        sync.file(file)?;
        Ok(Self { index, number, stretches })
    }
}

/// Returns the stretches of a volume that has this `number`.
fn read_whole(
    file: &File,
    index: &VolumeIndex,
    number: Option<VolumeNumber>,
    settings: &SinkSettings,
) -> Result<Vec<Stretch>> {
    if index.volume.parity_bytes.is_some() {
        let is_whole = whole_parts(file, index, settings)? == index.parts();
        return is_whole.then(Vec::new).ok_or_else(|| mismatch(file));
    }
    let (mut cutter, mut stretches) =
        (number.map(|it| Cutter::new(it, &BufferPool::new(STRETCH_BYTES))), Vec::new());
    let mut cut = |piece: Option<&Buffer>| {
        let Some(cutter) = &mut cutter else { return };
        match piece {
            Some(piece) => cutter.push(piece),
            None => cutter.end(),
        }
        stretches.extend(cutter.take().into_iter().map(|cut| cut.stretch));
    };
    index.volume.whole().read(file, &settings.stop, |piece| {
        cut(Some(piece));
        Ok(())
    })?;
    cut(None);
    Ok(stretches)
}

/// How many of its first frames or parity stretches are as `index` says.
fn whole_parts(file: &File, index: &VolumeIndex, settings: &SinkSettings) -> Result<usize> {
    let frames = index.volume.frames.iter().scan(0, |end, frame| {
        *end += u64::from(frame.bytes);
        Some((*end - u64::from(frame.bytes), frame.bytes, frame.crc))
    });
    let stretches =
        index.parity.iter().map(|it| (it.stretch.offset, it.stretch.bytes, it.stretch.crc()));
    let mut content = Buffer::default();
    for (count, (offset, bytes, crc)) in frames.chain(stretches).enumerate() {
        settings.stop.check()?;
        let read = file.read_up_to(content.reset_to(bytes as usize), offset)?;
        if read < content.len() || Crc::of(&content) != crc {
            return Ok(count);
        }
    }
    Ok(index.parts())
}

/// Cuts off what is not whole, and gives the rest the end of a volume. If that is itself cut off,
/// it can be done again.
fn cut_and_close(
    file: &File,
    index: &mut VolumeIndex,
    index_path: &Path,
    settings: &SinkSettings,
) -> Result<()> {
    // Only who has an encrypted file's key could end it.
    if index.volume.encrypted.is_some() || !index.cut(whole_parts(file, index, settings)?) {
        return Err(mismatch(file));
    }
    let (frames, end) = match index.parity.last() {
        Some(last) => {
            index.volume.parity_bytes = Some(last.stretch.range().end);
            Default::default()
        }
        None => {
            let last = frame::end_of_archive(settings.compression)?;
            let read = |_: &Frame, offset, out: &mut [u8]| {
                settings.stop.check()?;
                Ok(file.read_exact(out, offset)?)
            };
            let (frames, encoding) = (&index.volume.frames, settings.compression.encoding());
            ending(&mut envelope_after(frames, encoding, file.path(), read)?, Some(&last))
        }
    };
    let (changed, kept_bytes) = (open_to_cut(&settings.disk, file.path())?, index.volume.bytes());
    changed.set_len(kept_bytes)?;
    changed.write_all(&end, kept_bytes)?;
    changed.sync()?;
    changed.close()?;
    index.close(&settings.disk, index_path, frames)
}

fn mismatch(file: &File) -> Error {
    Error::damaged(file.path(), "it does not match its index")
}

/// Whether this take could have written it.
fn fits(index: &VolumeIndex, number: VolumeNumber, at: usize, settings: &SinkSettings) -> bool {
    let (volume, is_encrypted) = (&index.volume, !settings.recipients.is_empty());
    let has_its_name = match volume.parity_bytes {
        Some(_) => volume.name == parity_name(number) && volume.frames.is_empty(),
        None => {
            volume.name == volume_name(number, settings.compression.encoding(), is_encrypted)
                && volume.encrypted.is_some() == is_encrypted
                && index.parity.is_empty()
        }
    };
    let is_in_bounds = |it: &Frame| it.bytes.max(it.decoded_bytes) <= FRAME_BYTES_MAX;
    let mut room: HashMap<_, _> =
        volume.frames.iter().map(|it| (it.number, (it.decoded_bytes, 0u32))).collect();
    let runs_fit = index.runs.iter().all(|run| {
        room.get_mut(&Some(run.frame)).is_some_and(|(decoded_bytes, free_from)| {
            let is_apart = run.at >= *free_from && run.bytes as usize <= PIECE_BYTES;
            *free_from = run.at.saturating_add(run.bytes);
            is_apart && free_from <= decoded_bytes && run.offset < OFFSET_MAX
        })
    });
    index.id == settings.id
        && volume.destination == at
        && has_its_name
        && runs_fit
        && number.0 < NUMBER_MAX
        && volume
            .frames
            .iter()
            .all(|it| is_in_bounds(it) && it.number < Some(FrameNumber(NUMBER_MAX)))
        && (index.parity.iter().map(|it| it.stretch)).all(|it| {
            it.volume == number && it.bytes as usize <= STRETCH_BYTES && it.offset < OFFSET_MAX
        })
}

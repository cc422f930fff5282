//! A whole volume as it was written, for `copy` and `repair`. It needs no key.

use blockio::{Buffer, Crc};

use super::healing::Healer;
use super::{FrameCopy, Volumes};
use crate::catalog::{Frame, SizeAndCrc, Volume};
use crate::envelope::envelope_after;
use crate::{Error, PIECE_BYTES, Result};

/// Stretches or frames that are on their way while one is used.
const READS_AHEAD: usize = 8;

impl Volumes {
    fn index_of(&self, listed: &Volume) -> Result<usize> {
        let found = self.by_name.get(&listed.name).copied();
        found.ok_or_else(|| Error::damaged(listed.name.as_ref(), "the catalog does not list it"))
    }

    /// Reads the file of `listed`, and fails unless it is whole by itself.
    pub fn require_whole(&self, listed: &Volume) -> Result<()> {
        let at = self.index_of(listed)?;
        let (volume, mut content) = (&self.volumes[at], Buffer::default());
        if volume.size != Ok(listed.bytes()) {
            return Err(Error::damaged(&volume.path, volume.lack()));
        }
        let Some(healer) = self.healer().filter(|_| listed.parity_bytes.is_some()) else {
            let file = self.opener.disk.open(&volume.path)?;
            return volume.whole.read(&file, &self.opener.stop, |_| Ok(()));
        };
        let mut stretches =
            healer.map.within(at, 0..u64::MAX).iter().map(|id| healer.map.stretch(*id));
        stretches.try_for_each(|it| healer.read_as_stored(it, content.reset_to(it.bytes as usize)))
    }

    /// Hands over the bytes of `listed`, from parity or other copies where its file lacks them.
    /// They count only if it then succeeds.
    pub fn read_rebuilt(
        &self,
        listed: &Volume,
        mut each: impl FnMut(&Buffer) -> Result<()>,
    ) -> Result<()> {
        let at = self.index_of(listed)?;
        let (volume, mut found) = (&self.volumes[at], SizeAndCrc::default());
        let mut give = |content: &Buffer, crc: Crc| {
            found = found.followed_by(content.len() as u64, crc);
            each(content)
        };
        match self.healer() {
            Some(healer) => rebuild_stretches(healer, at, listed.bytes(), &mut give)?,
            // Each encrypted volume has its own key, so another's frames are of no use.
            None if self.has_copies && listed.encrypted.is_none() => {
                self.rebuild_frames(at, listed, &mut give)?
            }
            None if !volume.has(&(0..listed.bytes())) => {
                return Err(Error::damaged(&volume.path, volume.lack()));
            }
            None => {
                let file = self.opener.disk.open(&volume.path)?;
                return listed.whole().read(&file, &self.opener.stop, each);
            }
        }
        if found.bytes != listed.bytes() || listed.parity_bytes.is_none() && found != listed.whole()
        {
            return Err(Error::damaged(&volume.path, "it is not the one that the catalog lists"));
        }
        Ok(())
    }

    fn rebuild_frames(
        &self,
        volume: usize,
        listed: &Volume,
        give: &mut dyn FnMut(&Buffer, Crc) -> Result<()>,
    ) -> Result<()> {
        let (mut content, mut offset) = (Buffer::default(), 0);
        for (at, frame) in listed.frames.iter().enumerate() {
            self.opener.stop.check()?;
            let later = listed.frames.get(at + READS_AHEAD).and_then(|it| it.number);
            later.into_iter().for_each(|number| self.read_ahead(number));
            let own = FrameCopy::new(*frame, volume, offset);
            let out = content.reset_to(frame.bytes as usize);
            match self.read_any_like(&own, out) {
                // The trailer of a gzip stream sums up its frames, so no other volume has the same.
                Err(lost)
                    if !lost.is_trouble()
                        && frame.number.is_none()
                        && at + 1 == listed.frames.len() =>
                {
                    let trailer = self.trailer(volume, &listed.frames[..at])?;
                    if (trailer.len(), Crc::of(&trailer)) != (out.len(), frame.crc) {
                        return Err(lost);
                    }
                    out.copy_from_slice(&trailer);
                }
                result => result?,
            }
            give(&content, frame.crc)?;
            offset += u64::from(frame.bytes);
        }
        Ok(())
    }

    /// Reads a frame from `own`, or else from any volume that has the same.
    fn read_any_like(&self, own: &FrameCopy, out: &mut [u8]) -> Result<()> {
        let others =
            self.copies_numbered(own.frame.number).iter().filter(|it| it.frame == own.frame);
        let others = others.filter(|it| it.volume != own.volume);
        let copies =
            Vec::from_iter([own].into_iter().chain(others).filter(|it| self.is_on_disk(it)));
        if copies.is_empty() {
            return Err(Error::damaged(
                &self.volume_of(own).path,
                "no other volume has its frames",
            ));
        }
        self.try_each(copies.into_iter(), |copy| self.read_stored(copy, out))
    }

    fn trailer(&self, volume: usize, frames: &[Frame]) -> Result<Vec<u8>> {
        let read = |frame: &Frame, offset, out: &mut [u8]| {
            self.read_any_like(&FrameCopy::new(*frame, volume, offset), out)
        };
        Ok(envelope_after(frames, self.encoding, &self.volumes[volume].path, read)?.trailer())
    }
}

/// What no group names of a parity file becomes zeros.
fn rebuild_stretches(
    healer: Healer<'_>,
    volume: usize,
    bytes: u64,
    give: &mut dyn FnMut(&Buffer, Crc) -> Result<()>,
) -> Result<()> {
    let (ids, mut content, mut end) = (healer.map.within(volume, 0..bytes), Buffer::default(), 0);
    for at in 0..=ids.len() {
        let stretch = ids.get(at).map(|id| healer.map.stretch(*id));
        let start = stretch.map_or(bytes, |stretch| stretch.offset);
        for offset in (end..start).step_by(PIECE_BYTES) {
            healer.opener.stop.check()?;
            content.reset_to((start - offset).min(PIECE_BYTES as u64) as usize).fill(0);
            give(&content, Crc::of(&content))?;
        }
        let Some(stretch) = stretch else { break };
        if let Some(later) = ids.get(at + READS_AHEAD) {
            healer.read_ahead(volume, healer.map.stretch(*later).range());
        }
        healer.read_stretch(ids[at], content.reset_to(stretch.bytes as usize))?;
        give(&content, stretch.crc())?;
        end = stretch.range().end;
    }
    Ok(())
}

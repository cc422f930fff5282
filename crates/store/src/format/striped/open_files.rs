//! The volumes and parity files that are being written, each with its index.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use blockio::internal::if_removable;
use blockio::{Appender, BufferPool, File, SyncQueue};

use super::balancer::Load;
use super::grouping::ParityTask;
use super::index::{FrameContents, IndexWriter, IndexedParity, forfeit};
use super::sharing::FrameSharing;
use crate::Result;
use crate::backup::FramePlace;
use crate::catalog::Volume;
use crate::layout::{VolumeNumber, index_name, parity_name, volume_name};
use crate::parity::{self, STRETCH_BYTES, Stretch};
use crate::writing::SinkSettings;
use crate::writing::cutter::Cutter;
use crate::writing::frame::{self, FinishedFrame};
use crate::writing::volume::{PADDING_BYTES_MAX, VolumeWriter};

/// A frame on its way to a volume.
pub struct StripedFrame {
    pub finished: FinishedFrame,
    pub contents: FrameContents,
    /// Where an older backup has the same bytes.
    pub twins: Vec<FramePlace>,
    /// The destinations that can share those.
    pub homes: Vec<usize>,
}

impl StripedFrame {
    pub fn new(finished: FinishedFrame, contents: FrameContents) -> Self {
        Self { finished, contents, twins: Vec::new(), homes: Vec::new() }
    }
}

impl Load for StripedFrame {
    fn bytes(&self) -> usize {
        self.finished.bytes.len() + if self.homes.is_empty() { 0 } else { PADDING_BYTES_MAX }
    }

    fn homes(&self) -> &[usize] {
        &self.homes
    }

    fn source_bytes(&self) -> usize {
        self.finished.frame.decoded_bytes as usize
    }
}

pub struct OpenVolume {
    pub writer: VolumeWriter,
    index: Option<IndexWriter>,
}

pub struct OpenParity {
    /// Absent on a destination that was dropped.
    appender: Option<Appender>,
    index: Option<IndexWriter>,
    number: VolumeNumber,
    destination: usize,
    bytes: u64,
}

/// A file that gets no more content.
pub enum EndedFile {
    Volume(Box<OpenVolume>),
    Parity(Box<OpenParity>),
}

/// Makes and closes the files of one backup.
pub struct VolumeFactory {
    pub settings: Arc<SinkSettings>,
    pub paths: Vec<PathBuf>,
    pub parity: usize,
    /// For stretches.
    pub pool: BufferPool,
    pub sharing: FrameSharing,
    has_indexes: bool,
    sync: Arc<SyncQueue>,
    /// What ends each volume.
    end: FinishedFrame,
    last_number: AtomicU32,
}

impl VolumeFactory {
    /// New numbers follow those of `kept`.
    pub fn new(
        paths: &[PathBuf],
        parity: usize,
        has_indexes: bool,
        kept: &[Volume],
        settings: &Arc<SinkSettings>,
        sync: &Arc<SyncQueue>,
    ) -> Result<Self> {
        let numbers = kept.iter().filter_map(Volume::number).map(|number| number.0);
        Ok(Self {
            settings: Arc::clone(settings),
            paths: paths.to_vec(),
            parity,
            pool: BufferPool::new(STRETCH_BYTES),
            sharing: FrameSharing::new(&settings.disk, paths),
            has_indexes,
            sync: Arc::clone(sync),
            end: frame::end_of_archive(settings.compression)?,
            last_number: numbers.fold(paths.len() as u32, u32::max).into(),
        })
    }

    pub fn next_number(&self) -> VolumeNumber {
        VolumeNumber(self.last_number.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// A file that `prepare` fails on is removed: the backup may go on, and would not list it.
    fn create<T>(
        &self,
        path: PathBuf,
        prepare: impl FnOnce(File) -> blockio::Result<T>,
    ) -> blockio::Result<T> {
        let disk = &self.settings.disk;
        let file = disk.create(&path, self.settings.permissions.file())?;
        prepare(file).or_else(|error| if_removable(disk.remove_file(&path)).and(Err(error)))
    }

    fn index(&self, destination: usize, number: VolumeNumber) -> Option<IndexWriter> {
        let path = self.paths[destination].join(index_name(number));
        self.has_indexes.then(|| IndexWriter::new(path, &self.settings))
    }

    pub fn volume(&self, destination: usize, number: VolumeNumber) -> blockio::Result<OpenVolume> {
        let SinkSettings { compression, recipients, .. } = &*self.settings;
        let name = volume_name(number, compression.encoding(), !recipients.is_empty());
        let cutter = (self.parity > 0).then(|| Cutter::new(number, &self.pool));
        let writer = self.create(self.paths[destination].join(&name), |file| {
            let volume = Volume::new(name, destination);
            let mut writer =
                VolumeWriter::new(file, volume, compression.codec(), recipients, cutter)?;
            writer.make_room(0).map(|()| writer)
        })?;
        Ok(OpenVolume { writer, index: self.index(destination, number) })
    }

    pub fn parity_file(&self, destination: usize, is_dropped: bool) -> blockio::Result<OpenParity> {
        let number = self.next_number();
        let mut file = OpenParity { appender: None, index: None, number, destination, bytes: 0 };
        if !is_dropped {
            let path = self.paths[destination].join(parity_name(number));
            file.appender = Some(self.create(path, Appender::new)?);
            file.index = self.index(destination, number);
        }
        Ok(file)
    }

    /// Its last stretches are then complete.
    pub fn seal(&self, volume: &mut OpenVolume) {
        volume.writer.seal(Some(&self.end));
    }

    /// Writes the rest of `file`. After a failure it can be tried again.
    pub fn finish(&self, file: &mut EndedFile) -> blockio::Result<File> {
        match file {
            EndedFile::Volume(volume) => volume.writer.finish(),
            EndedFile::Parity(parity) => {
                let appender = parity.appender.take().expect("it is not on a dropped destination");
                appender.try_finish().map_err(|failure| {
                    parity.appender = Some(failure.0);
                    failure.1
                })
            }
        }
    }

    pub fn note_failure(&self, error: &blockio::Error) {
        if self.has_indexes {
            forfeit(&self.settings.disk, error);
        }
    }

    /// Closes the index of a file, and hands that to the sync if it was `finished`.
    pub fn close(&self, file: EndedFile, finished: Option<File>) -> (Volume, blockio::Result<()>) {
        let (volume, index) = match file {
            EndedFile::Volume(volume) => (volume.writer.into_volume(), volume.index),
            EndedFile::Parity(parity) => (parity.volume(), parity.index),
        };
        let Some(finished) = finished else { return (volume, Ok(())) };
        // First, so that a sync that fails finds it there to remove.
        index.into_iter().for_each(|index| index.close(&volume, self.settings.durability));
        (volume, self.sync.file(finished).inspect_err(|error| self.note_failure(error)))
    }
}

impl OpenVolume {
    /// With `keeps_room`, the volume can still be closed if its disk fills up.
    pub fn append(
        &mut self,
        frame: &StripedFrame,
        sharing: &FrameSharing,
        keeps_room: bool,
    ) -> blockio::Result<()> {
        let StripedFrame { finished, twins, homes, .. } = frame;
        let make_room = |writer: &mut VolumeWriter, bytes| {
            if keeps_room { writer.make_room(bytes) } else { Ok(()) }
        };
        // Btrfs would never give back room that a shared frame does not use.
        if !homes.is_empty() {
            make_room(&mut self.writer, PADDING_BYTES_MAX)?;
        }
        if !homes.is_empty() && sharing.try_append(finished, twins, &mut self.writer)? {
            // The frame is there, so only the closing may fail for that.
            let _ = make_room(&mut self.writer, 0);
        } else {
            make_room(&mut self.writer, frame.bytes())?;
            self.writer.append(finished)?;
        }
        self.index
            .iter_mut()
            .for_each(|index| index.add_frame(self.writer.volume(), &frame.contents));
        Ok(())
    }
}

impl OpenParity {
    pub fn can_take(&self, bytes: usize, bytes_max: u64) -> bool {
        let has_room = self.appender.as_ref().is_none_or(|appender| appender.can_take(bytes));
        self.bytes == 0 || has_room && self.bytes + bytes as u64 <= bytes_max
    }

    /// From now on its stretches are only listed.
    pub fn abandon(&mut self) {
        (self.appender, self.index) = (None, None);
    }

    fn volume(&self) -> Volume {
        let volume = Volume::new(parity_name(self.number), self.destination);
        Volume { parity_bytes: Some(self.bytes), ..volume }
    }

    pub fn append(
        &mut self,
        task: &ParityTask,
        factory: &VolumeFactory,
    ) -> blockio::Result<Stretch> {
        let cuts = || task.data.cuts.iter().map(|(_, cut)| cut);
        let all = task.data.parity.get_or_init(|| {
            let mut buffers: Vec<_> = (0..factory.parity).map(|_| factory.pool.take()).collect();
            let mut parity: Vec<_> =
                buffers.iter_mut().map(|it| it.reset_to(task.bytes())).collect();
            parity::encode(&Vec::from_iter(cuts().map(|cut| &cut.bytes[..])), &mut parity);
            buffers
        });
        let (content, rank) = (&all[task.rank], task.rank);
        self.appender.iter_mut().try_for_each(|appender| appender.append(content))?;
        let stretch = Stretch::of(self.number, self.bytes, content);
        self.bytes = stretch.range().end;
        let volume = self.volume();
        if let Some(index) = &mut self.index {
            let data = cuts().map(|cut| cut.stretch).collect();
            index.add_parity(&volume, IndexedParity { data, rank, stretch });
        }
        Ok(stretch)
    }
}

//! The members that one log is written to: each that is a disk, or without one, each other.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use blockio::internal::threads;
use blockio::{Disk, Durability, File, Mode, StagedFile, Stop, is_object};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use super::FOLDER;
use crate::Result;
use crate::repository::Repository;

const STOP_INTERVAL: Duration = Duration::from_millis(100);

/// One more chunk.
pub(super) struct LogAddition {
    /// With the zeros that a file gets after it.
    pub padded: Vec<u8>,
    pub bytes: usize,
    pub offset: u64,
    pub part: u32,
}

pub(super) enum LogPlaces {
    /// Written by the caller's thread, which spares each commit two switches.
    One(Box<LogPlace>),
    /// Each has a thread of its own, which is left behind if it hangs.
    Several { queues: Vec<Sender<Arc<LogAddition>>>, answers: Receiver<Result<()>>, stop: Stop },
}

pub(super) struct LogPlace {
    disk: Disk,
    /// The path of its files, without the number of the part.
    stem: PathBuf,
    mode: Mode,
    /// Absent on remote storage.
    file: Option<File>,
}

pub(super) fn members_with_logs(repository: &Repository) -> Vec<&Path> {
    let has_disk = !repository.present().all(is_object);
    repository.present().filter(|it| is_object(it) != has_disk).collect()
}

impl LogPlaces {
    pub fn create(repository: &Repository, stem: &str, stop: &Stop) -> Result<Self> {
        let members = members_with_logs(repository);
        let opener = |member: &Path| {
            let (disk, permissions) = (repository.disk.clone(), repository.permissions);
            let (member, stem) = (member.to_owned(), stem.to_owned());
            move || {
                LogPlace::create(
                    disk,
                    &member,
                    &stem,
                    [permissions.directory(), permissions.file()],
                )
            }
        };
        if let [member] = members[..] {
            return opener(member)().map(|place| Self::One(place.into()));
        }
        let ((answer, answers), mut queues) = (unbounded(), Vec::new());
        for member in members {
            let (open, answer, (queue, additions)) =
                (opener(member), answer.clone(), unbounded::<Arc<LogAddition>>());
            let serve = move || match open() {
                Ok(place) => {
                    _ = answer.send(Ok(()));
                    additions.iter().for_each(|addition| _ = answer.send(place.append(&addition)));
                }
                Err(error) => _ = answer.send(Err(error)),
            };
            threads::spawn(serve)?;
            queues.push(queue);
        }
        await_answers(&answers, queues.len(), stop)?;
        Ok(Self::Several { queues, answers, stop: stop.clone() })
    }

    /// After `Ok`, it is durable on each.
    pub fn append(&self, addition: LogAddition) -> Result<()> {
        match self {
            Self::One(place) => place.append(&addition),
            Self::Several { queues, answers, stop } => {
                let addition = Arc::new(addition);
                queues.iter().for_each(|queue| _ = queue.send(Arc::clone(&addition)));
                await_answers(answers, queues.len(), stop)
            }
        }
    }
}

fn await_answers(answers: &Receiver<Result<()>>, mut count: usize, stop: &Stop) -> Result<()> {
    while count > 0 {
        match answers.recv_timeout(STOP_INTERVAL) {
            Ok(answer) => answer.map(|()| count -= 1)?,
            Err(RecvTimeoutError::Timeout) => stop.check()?,
            Err(RecvTimeoutError::Disconnected) => panic!("the threads of a log have ended"),
        }
    }
    Ok(())
}

impl LogPlace {
    fn create(
        disk: Disk,
        member: &Path,
        stem: &str,
        [folder_mode, mode]: [Mode; 2],
    ) -> Result<Self> {
        let folder = member.join(FOLDER);
        disk.ensure_directory(&folder, folder_mode)?;
        disk.sync_directory(member)?;
        let mut place = Self { stem: folder.join(stem), disk, mode, file: None };
        if !is_object(member) {
            place.file = Some(place.disk.create(&place.path_of(0), mode)?);
            place.disk.sync_directory(&folder)?;
        }
        Ok(place)
    }

    fn path_of(&self, part: u32) -> PathBuf {
        self.stem.with_added_extension(part.to_string())
    }

    fn append(&self, LogAddition { padded, bytes, offset, part }: &LogAddition) -> Result<()> {
        Ok(match &self.file {
            Some(file) => file.write_all(padded, *offset).and_then(|()| file.sync_data()),
            None => StagedFile::with_content(
                &self.disk.for_notes(),
                &self.path_of(*part),
                self.mode,
                &padded[..*bytes],
            )?
            .publish(Durability::Fsync),
        }?)
    }
}

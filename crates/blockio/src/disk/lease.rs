//! A lock made of empty files, for the hosts that `flock` does not reach.
//!
//! A holder writes files of its own, and then lists the others'. Of two who do that at once, at
//! least one sees the other. Writing to a directory also makes NFS, CIFS and sshfs list it afresh.
//!
//! A lease has an *anchor*, which stays, and a *beat*, which the holder replaces by the next one
//! to show that it lives. All is in the names, since clients cache attributes and content. To
//! break a lease is to remove its beat. Only one of the holder and a rival can do that, so the
//! holder always learns of it, whatever the clocks say.

mod rivals;

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use parking_lot::{Mutex, RwLock};

pub use self::rivals::Rival;
use self::rivals::Sightings;
use super::guard::Trail;
use crate::holder::{Holder, PREFIX};
use crate::{Call, Disk, File, Operation, Result, Sharing, threads};

const RENEWAL: Duration = Duration::from_secs(5);
/// A holder who has not renewed for this long changes nothing until it has.
const HELD_FOR: Duration = Duration::from_secs(120);
/// Others wait this long, which leaves a call that is under way time to end.
const LAPSES_AFTER: Duration = Duration::from_secs(300);
/// A run of deletions renews this often, so that a holder that was stopped renews first.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// For the files to go. Without that, only other hosts have to wait.
const ENDS_WITHIN: Duration = Duration::from_secs(10);

/// Held until it is dropped. It then also unlocks its file.
pub(crate) struct Lease(Arc<OwnLease>);

/// Those of one command.
#[derive(Default)]
pub(crate) struct Leases {
    held: RwLock<Vec<(Arc<OwnLease>, Sender<Order>)>>,
    sightings: Mutex<Sightings>,
}

struct OwnLease {
    disk: Disk,
    directory: PathBuf,
    /// What the names of all leases on this lock start with.
    start: String,
    holder: Holder,
    /// What we have locked with `flock`.
    file: Arc<File>,
    state: Mutex<LeaseState>,
}

enum LeaseState {
    /// The directory takes no file of ours: it is full, or we may only read.
    Unwritten,
    /// The number of the beat, and when we set out to write it.
    Beating(u64, Moment),
    Lost,
}

/// By two clocks: one stands still while the machine sleeps, and the other can be set back.
#[derive(Clone, Copy)]
struct Moment(Instant, SystemTime);

impl Moment {
    fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

/// For the thread that keeps leases, so that a member that hangs holds up no other.
enum Order {
    Keep(Arc<OwnLease>),
    End(Arc<OwnLease>, Sender<()>),
}

impl Lease {
    /// Takes the lock called `name` in `directory`. The caller has locked `file` for it.
    pub fn take(
        disk: &Disk,
        directory: &Path,
        name: &str,
        sharing: Sharing,
        file: &Arc<File>,
    ) -> Result<std::result::Result<Self, Rival>> {
        let held = Arc::new(OwnLease {
            disk: disk.clone(),
            directory: directory.to_owned(),
            start: format!("{PREFIX}{}.", name.replace('.', "-")),
            holder: Holder::this(sharing, &file.metadata()?),
            file: Arc::clone(file),
            state: Mutex::new(LeaseState::Unwritten),
        });
        let begun = disk.on_path(Operation::Lock, directory, || held.begin(&mut held.state.lock()));
        if let Some(rival) = begun? {
            return Ok(Err(rival));
        }
        let leases = &disk.leases;
        let keeper = leases.keeper_for(directory).inspect_err(|_| held.end())?;
        let _ = keeper.send(Order::Keep(Arc::clone(&held)));
        leases.held.write().push((Arc::clone(&held), keeper));
        Ok(Ok(Self(held)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.disk.leases.end(|held| std::ptr::eq(held, &*self.0));
    }
}

impl Leases {
    /// Fails a call that publishes or deletes below a lease that we cannot show to hold.
    pub fn require_held(&self, call: Call<'_>) -> io::Result<()> {
        if !matches!(call.operation, Operation::Rename | Operation::Remove) {
            return Ok(());
        }
        let all = self.held.read().clone();
        let mut above = all.iter().filter(|(held, _)| call.path.starts_with(&held.directory));
        above.try_for_each(|(held, _)| held.confirm(call.operation == Operation::Rename))
    }

    pub fn end_those_of(&self, attempt: &Arc<Trail>) {
        self.end(|held| {
            held.disk.guard.attempt.as_ref().is_some_and(|it| Arc::ptr_eq(it, attempt))
        });
    }

    fn end(&self, is_meant: impl Fn(&OwnLease) -> bool) {
        let meant: Vec<_> = self.held.write().extract_if(.., |(held, _)| is_meant(held)).collect();
        for (held, keeper) in meant {
            let ((done, ended), hangs) = (bounded(1), held.disk.guard.is_given_up(&held.directory));
            if keeper.send(Order::End(held, done)).is_ok() && !hangs {
                let _ = ended.recv_timeout(ENDS_WITHIN);
            }
        }
    }

    /// One thread for each directory, or one for all where threads are scarce.
    fn keeper_for(&self, directory: &Path) -> Result<Sender<Order>> {
        let (all, is_scarce) = (self.held.read().clone(), threads::spare(1) == 0);
        if let Some((_, keeper)) = all.iter().find(|(it, _)| is_scarce || it.directory == directory)
        {
            return Ok(keeper.clone());
        }
        let (keeper, orders) = unbounded();
        threads::spawn(move || keep(&orders))?;
        Ok(keeper)
    }
}

/// For a process that has to exit without unwinding.
pub fn end_leases(disk: &Disk) {
    disk.leases.end(|_| true);
}

fn keep(orders: &Receiver<Order>) {
    let (mut kept, mut due) = (Vec::<Arc<OwnLease>>::new(), Instant::now() + RENEWAL);
    loop {
        match orders.recv_deadline(due) {
            Ok(Order::Keep(held)) => kept.push(held),
            Ok(Order::End(held, done)) => {
                kept.retain(|other| !Arc::ptr_eq(other, &held));
                held.end();
                let _ = done.send(());
            }
            Err(RecvTimeoutError::Timeout) => {
                // A failure shows when the lease is next needed.
                kept.iter().for_each(|held| _ = held.renew(&mut held.state.lock()));
                due = Instant::now() + RENEWAL;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl OwnLease {
    fn anchor(&self) -> PathBuf {
        self.directory.join(format!("{}{}", self.start, self.holder))
    }

    fn beat(&self, number: u64) -> PathBuf {
        self.directory.join(format!("{}{}+{number}", self.start, self.holder))
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        // Root must follow no link that the directory's owner has put in the next beat's place.
        match OpenOptions::new().write(true).create_new(true).mode(0o640).open(path) {
            // Not through the guard, where a beat would pass for a sign of life of a member that hangs.
            // It may fail: nobody has to open the file, and the directory's owner can remove it.
            Ok(file) => {
                if let Some(owner) = self.disk.owner_of_new(path) {
                    let _ = std::os::unix::fs::fchown(file, Some(owner.user), Some(owner.group));
                }
            }
            // A renewal that failed halfway has left it.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Writes our files if it can, and leaves none if there is a rival.
    fn begin(&self, state: &mut LeaseState) -> io::Result<Option<Rival>> {
        let asked = Moment::now();
        let written = self.create(&self.beat(0)).and_then(|()| self.create(&self.anchor()));
        let may_only_read = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
                && self.holder.sharing == Sharing::Shared
        };
        let is_written = written.is_ok();
        let rival = match written {
            Ok(()) => self.rival(true),
            // A restore must work from a read-only mount, and `expire` on a full disk.
            Err(error) if may_only_read(&error) || is_full(&error) => self.rival(false),
            Err(error) => Err(error),
        };
        match rival {
            Ok(None) if is_written => *state = LeaseState::Beating(0, asked),
            _ => self.remove_files(0),
        }
        rival
    }

    fn renew(&self, state: &mut LeaseState) -> io::Result<()> {
        let asked = Moment::now();
        match *state {
            LeaseState::Unwritten => {
                if self.begin(state)?.is_some() {
                    *state = LeaseState::Lost
                }
            }
            LeaseState::Beating(number, _) => match self.replace_beat(number) {
                Ok(()) => *state = LeaseState::Beating(number + 1, asked),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    self.remove_files(number + 1);
                    *state = LeaseState::Lost;
                }
                Err(error) => return Err(error),
            },
            LeaseState::Lost => {}
        }
        Ok(())
    }

    fn replace_beat(&self, number: u64) -> io::Result<()> {
        let (old, new) = (self.beat(number), self.beat(number + 1));
        match self.create(&new) {
            Err(error) if is_full(&error) => fs::rename(old, new),
            created => created.and_then(|()| fs::remove_file(old)),
        }
    }

    /// What is published is published for good, so that always renews.
    fn confirm(&self, publishes: bool) -> io::Result<()> {
        let mut state = self.state.lock();
        if let LeaseState::Beating(number, renewed) = *state
            && !publishes
            && renewed.elapsed() < FRESH_FOR
            && self.beat(number).exists()
        {
            return Ok(());
        }
        let renewal = self.renew(&mut state);
        let why = match (&*state, renewal) {
            (LeaseState::Unwritten, renewal) => return renewal,
            (LeaseState::Beating(_, renewed), _) if renewed.elapsed() < HELD_FOR => return Ok(()),
            (LeaseState::Beating(..), Ok(())) => "could not be renewed in time".into(),
            (LeaseState::Beating(..), Err(error)) => format!("could not be renewed ({error})"),
            (LeaseState::Lost, _) => "was lost".into(),
        };
        Err(io::Error::other(format!(
            "our lock on {:?} {why}\ndetail: Another command may be using the directory.\
             \nhint: Run this command again.",
            self.directory
        )))
    }

    fn remove_files(&self, beat: u64) {
        [self.beat(beat), self.anchor()].iter().for_each(|path| _ = fs::remove_file(path));
    }

    /// The files go first: whoever gets the `flock` takes the rest for a dead holder's.
    fn end(&self) {
        if let LeaseState::Beating(number, _) =
            std::mem::replace(&mut *self.state.lock(), LeaseState::Lost)
        {
            self.remove_files(number);
        }
        let _ = self.file.raw().map(fs::File::unlock);
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

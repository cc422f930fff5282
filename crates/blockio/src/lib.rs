//! File I/O for pbackup.
//!
//! Every call on a file goes through a [`Disk`], or a [`File`] that it opened. That is the one
//! seam where a test's [`Hook`] sees the calls and makes them fail.
//!
//! A path that starts with `s3://`, `az://` or `sftp://` leads to an object, which can be read
//! anywhere, but written only once and in order. So the layers above have one way to files and
//! objects alike.
//!
//! - Moving bytes: [`DirectFile`] and [`Appender`] return once the device has taken the data, from
//!   aligned [`Buffer`]s. [`copy`] lets the filesystem move or share them instead.
//! - Sparing the machine: what a [`Disk::sparing_cache`] reads leaves the page cache as it was.
//! - Checking them: [`Crc`] values of ranges combine, so a file is checksummed in parallel.
//! - Keeping them: the [`SyncQueue`] makes files durable, and a [`StagedFile`] appears atomically.
//! - Working together: [`in_parallel`] spreads tasks over threads, which one [`Stop`] ends and one
//!   [`RateLimit`] paces. A [`Lock`] keeps other processes out.

mod address;
mod append;
mod buffer;
mod cache;
pub mod copy;
mod crc;
mod device;
mod direct;
mod disk;
mod error;
mod folder;
mod holder;
mod hook;
mod limits;
mod metadata;
mod parallel;
mod probe;
mod process;
mod publish;
mod rate;
mod remote;
mod scratch;
mod stop;
mod sync_queue;
mod synced;
mod sys;
mod threads;

/// For pbackup's other crates. It is not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::address::{RemoteAddress, Scheme, is_prefix};
    pub use crate::disk::attempt::GuardedAttempt;
    pub use crate::disk::guard::{CallId, Pending, Watched, forget_members};
    pub use crate::disk::lease::{Rival, end_leases};
    pub use crate::disk::lock::{await_directory, lock_across_hosts, refresh_listing};
    pub use crate::disk::objects::{
        count_cold, hidden_versions, is_emptied_prefix, is_retained, is_vouched_for, object_locks,
        prolong_locks, vouch_for, was_retained,
    };
    pub use crate::disk::owner::Owner;
    pub use crate::disk::space::{belongs_to_filesystem, no_room, try_reserve};
    pub use crate::disk::storage::{remove_files, sizes};
    pub use crate::error::if_removable;
    pub use crate::folder::{Folder, NewEntry, write_through};
    pub use crate::metadata::Space;
    pub use crate::remote::{HiddenVersion, LocationSettings, LockMode, ObjectLock, RemoteOptions};
    pub use crate::scratch::private_folder;
    pub use crate::synced::SyncedFile;
    pub use crate::sys::{Detached, give_way, hang_up, map_large_blocks, tether};

    /// What the cgroup and the rlimits leave to this process.
    pub mod limits {
        pub use crate::limits::{cores, fit, fit_descriptors, memory_budget};
        pub use crate::process::{
            Lifetime, out_of_memory, prepare, require_headroom, require_memory,
        };
        pub use crate::sys::Allocator;
    }

    /// Starting threads without a panic at a limit.
    pub mod threads {
        pub use crate::threads::{
            Lookups, name, refusal, runtime, spare, spare_for_waiting, spawn, spawn_scoped,
            spawn_spare, spawn_spare_scoped,
        };
    }
}

pub use address::is_object;
pub use append::Appender;
pub use buffer::{ALIGNMENT, Buffer, BufferPool, roomy_vec};
pub use crc::{Crc, Overlay};
pub use device::Device;
pub use direct::DirectFile;
pub use disk::Disk;
pub use disk::file::{Cursor, File};
pub use disk::lock::Lock;
pub use error::{Error, Result, if_exists};
pub use holder::Sharing;
pub use hook::{Call, Hook, Operation};
pub use metadata::{Metadata, Mode};
pub use parallel::in_parallel;
pub use probe::probe;
pub use publish::StagedFile;
pub use rate::RateLimit;
pub use stop::{Stop, Stopped};
pub use sync_queue::{Durability, SyncQueue};

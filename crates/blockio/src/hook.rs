//! What a test sees of each call, and can make fail.

use std::path::Path;
use std::{fmt, io};

/// What a [`Call`] is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "Display says what each is")]
pub enum Operation {
    Open,
    Create,
    Read,
    Write,
    Stat,
    List,
    ReadLink,
    MakeDirectory,
    MakeLink,
    Rename,
    Remove,
    Resize,
    Allocate,
    SetAttributes,
    SetDirect,
    Lock,
    Writeback,
    Close,
    Sync,
    SyncFilesystem,
    Clone,
    CopyRange,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Open => "open",
            Self::Create => "create",
            Self::Read => "read",
            Self::Write => "write",
            Self::Stat => "examine",
            Self::List => "list",
            Self::ReadLink => "read the link",
            Self::MakeDirectory => "create the directory",
            Self::MakeLink => "create the link",
            Self::Rename => "rename a file to",
            Self::Remove => "remove",
            Self::Resize => "set the size of",
            Self::Allocate => "reserve space for",
            Self::SetAttributes => "set the mode, owner or time of",
            Self::SetDirect => "switch direct I/O for",
            Self::Lock => "lock",
            Self::Writeback => "flush",
            Self::Close => "close",
            Self::Sync => "sync",
            Self::SyncFilesystem => "sync the filesystem of",
            Self::Clone => "share blocks with",
            Self::CopyRange => "copy a range into",
        })
    }
}

/// One call, as a [`Hook`] sees it.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// What is about to happen.
    pub operation: Operation,
    /// The file that is read or changed; for a rename, the new name.
    pub path: &'a Path,
    /// The old name in a rename.
    pub from: Option<&'a Path>,
    /// How many bytes are read, written or reserved.
    pub bytes: u64,
}

/// Sees every call before it is made. An error takes the place of the call.
pub trait Hook: Send + Sync {
    /// May run on many threads at once.
    fn before(&self, call: Call<'_>) -> io::Result<()>;
}

impl<F: Fn(Call<'_>) -> io::Result<()> + Send + Sync> Hook for F {
    fn before(&self, call: Call<'_>) -> io::Result<()> {
        self(call)
    }
}

//! Who holds a lease, as its name says: `<shared|exclusive>.<machine>.<process>.<file>.<random>`.

use std::fmt;

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::Metadata;

/// What the names of all leases start with.
pub const PREFIX: &str = ".pbackup-lease.";
/// The digits of a boot's id, which a machine starts with.
const BOOT_DIGITS: usize = 32;
const UNKNOWN_MACHINE: &str = "0";

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Those who want it for themselves.
    Shared,
    /// All others.
    Exclusive,
}

pub struct Holder {
    pub sharing: Sharing,
    machine: String,
    process: String,
    /// The device and the inode that it has locked with `flock`.
    file: String,
    random: String,
}

/// The same for processes that can see each other: those of one boot and one PID namespace.
pub fn machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
    Some(boot.chars().chain(namespace.to_str()?.chars()).filter(char::is_ascii_hexdigit).collect())
}

/// Whether this machine has no process with that number.
pub fn is_gone(process: &str) -> bool {
    let answer = |pid| nix::sys::signal::kill(Pid::from_raw(pid), None);
    process.parse().is_ok_and(|pid| pid > 0 && answer(pid) == Err(Errno::ESRCH))
}

impl Holder {
    /// This process, which has locked `file`.
    pub fn this(sharing: Sharing, file: &Metadata) -> Self {
        Self {
            sharing,
            machine: machine().unwrap_or(UNKNOWN_MACHINE.into()),
            process: std::process::id().to_string(),
            file: format!("{:x}-{:x}", file.dev(), file.ino()),
            random: format!("{:x}", fastrand::u64(..)),
        }
    }

    /// A name that we do not understand is a stranger's, who keeps all others out.
    pub fn parse(name: &str) -> Self {
        let mut fields = name.splitn(5, '.').map(String::from);
        let [kind, machine, process, file, random] =
            [(); 5].map(|()| fields.next().unwrap_or_default());
        let sharing = if kind == "shared" { Sharing::Shared } else { Sharing::Exclusive };
        Self { sharing, machine, process, file, random }
    }

    /// The same for all leases of one process.
    pub fn process(&self) -> String {
        format!("{}.{}", self.machine, self.process)
    }

    /// Whether its process runs, if it is one that `we` can see.
    pub fn runs(&self, we: &Self) -> Option<bool> {
        (self.machine == we.machine && we.machine != UNKNOWN_MACHINE)
            .then(|| !is_gone(&self.process))
    }

    /// Whether one kernel judges both our `flock`s, as it does for two containers.
    pub fn shares_flock(&self, we: &Self) -> bool {
        let boot = we.machine.get(..BOOT_DIGITS);
        boot.is_some_and(|boot| self.machine.starts_with(boot)) && self.file == we.file
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sharing, machine, process, file, random } = self;
        let kind = if *sharing == Sharing::Shared { "shared" } else { "exclusive" };
        write!(f, "{kind}.{machine}.{process}.{file}.{random}")
    }
}

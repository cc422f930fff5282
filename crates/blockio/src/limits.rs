//! What the cgroup and the rlimits leave to this process. Each is read once, when first needed.
//!
//! Work is fitted to half of what is left, since the server often lives under the same limit.

mod cgroup;
mod tasks;

use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::{fmt, fs};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use self::cgroup::Cgroups;

pub const MEBIBYTE: u64 = 1 << 20;
/// The standard streams, the runtimes, the sockets and the locks.
pub const FIXED_DESCRIPTORS: u64 = 16;
/// Files that wait for a sync with their descriptor open. By the time that one's turn comes, its
/// writeback is over, and one journal commit has served them all.
pub const WAITING_MAX: usize = 4000;

/// One limit, and what it left when it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub name: &'static str,
    pub most: u64,
    pub left: u64,
}

impl Limit {
    fn new(name: &'static str, most: u64, used: u64) -> Self {
        Self { name, most, left: most.saturating_sub(used) }
    }
}

/// A limit on memory, for a message. Writing it allocates nothing.
pub struct InMebibytes(pub Limit);

impl fmt::Display for InMebibytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {} MiB", self.0.name, self.0.most / MEBIBYTE)
    }
}

/// The message for memory that has run out. Writing it allocates nothing.
pub struct OutOfMemory(pub Option<Limit>);

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(limit) => {
                write!(f, "out of memory: {}\nhint: Raise that limit.", InMebibytes(limit))
            }
            None => {
                f.write_str("out of memory\ndetail: The system gives no more.\nhint: Lower -j.")
            }
        }
    }
}

static CGROUPS: LazyLock<Cgroups> = LazyLock::new(Cgroups::of_this_process);

/// Past it, no thread starts.
pub static TASKS: LazyLock<Option<Limit>> =
    LazyLock::new(|| tightest([CGROUPS.tasks(), tasks::of_this_user()]));

/// Past it, an allocation fails.
pub static ADDRESS_SPACE: LazyLock<Option<Limit>> = LazyLock::new(|| {
    let limit = |resource, name, key| {
        let most = rlimit(resource)?;
        Some(Limit::new(name, most, kibibytes_in("/proc/self/status", key).unwrap_or(0)))
    };
    tightest([
        limit(Resource::RLIMIT_AS, "the limit on address space (`ulimit -v`)", "VmSize:"),
        limit(Resource::RLIMIT_DATA, "the limit on data (`ulimit -d`)", "VmData:"),
    ])
});

/// Past it, the kernel kills a process of the cgroup, which may be the server.
pub static FATAL_MEMORY: LazyLock<Option<Limit>> = LazyLock::new(fatal_memory);

pub fn fatal_memory() -> Option<Limit> {
    CGROUPS.memory_without_swap(|| kibibytes_in("/proc/meminfo", "SwapTotal:") != Some(0))
}

static MEMORY_BYTES: LazyLock<u64> = LazyLock::new(|| {
    let machine = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |found| found.ram_total());
    // The allocator's reserve, the stacks and the alignment of buffers take address space too.
    let addressable = ADDRESS_SPACE.map(|limit| limit.left / 8 * 5);
    let left = [addressable, CGROUPS.memory().map(|limit| limit.left)];
    left.into_iter().flatten().fold(machine, u64::min) / 2
});

pub fn tightest(limits: impl IntoIterator<Item = Option<Limit>>) -> Option<Limit> {
    limits.into_iter().flatten().min_by_key(|limit| limit.left)
}

pub fn rlimit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|soft| *soft != RLIM_INFINITY)
}

/// The number after `key`, on the line of `text` that starts with it.
fn number_after(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

/// In bytes.
pub fn kibibytes_in(path: &str, key: &str) -> Option<u64> {
    Some(number_after(&fs::read_to_string(path).ok()?, key)? << 10)
}

/// The cores that this process may use, by its affinity and its cgroup's quota.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get));
    *CORES
}

/// The bytes that all buffers of a command should stay within.
pub fn memory_budget() -> u64 {
    *MEMORY_BYTES
}

/// How many of `wanted` things fit the budget at once, if each takes `bytes_each`. At least one.
pub fn fit(wanted: usize, bytes_each: u64) -> usize {
    if wanted <= 1 {
        return 1;
    }
    (memory_budget() / bytes_each.max(1)).clamp(1, wanted as u64) as usize
}

/// How many of `wanted` things fit into a quarter of the limit on open files. At least one.
pub fn fit_descriptors(wanted: usize, descriptors_each: u64) -> usize {
    let most = rlimit(Resource::RLIMIT_NOFILE).unwrap_or(u64::MAX);
    let fitting = most.saturating_sub(FIXED_DESCRIPTORS) / 4 / descriptors_each.max(1);
    fitting.min(wanted as u64).max(1) as usize
}

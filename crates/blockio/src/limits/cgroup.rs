//! The limits of our cgroup and of those above it, in version 1 and 2.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Limit, number_after, tightest};

/// Version 1 writes "no limit" as a number near the largest.
const UNLIMITED_FROM: u64 = 1 << 62;
const MEMORY: &str = "the cgroup's limit on memory (MemoryMax, or the container's)";
const TASKS: &str = "the cgroup's limit on tasks (TasksMax, or the container's pids limit)";

pub struct Cgroups {
    mount: PathBuf,
    /// As in /proc/self/cgroup.
    listing: String,
}

impl Cgroups {
    pub fn of_this_process() -> Self {
        let listing = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { mount: "/sys/fs/cgroup".into(), listing }
    }

    /// From ours upwards. A container may see only the last, which then is its own.
    fn folders(&self, controller: &str) -> Vec<PathBuf> {
        let path_under = |wanted: &str| {
            self.listing.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == wanted).then_some(path)
            })
        };
        let (top, path) = match path_under(controller) {
            Some(path) => (self.mount.join(controller), path),
            None => (self.mount.clone(), path_under("").unwrap_or_default()),
        };
        Path::new(path.trim_start_matches('/')).ancestors().map(|it| top.join(it)).collect()
    }

    pub fn tasks(&self) -> Option<Limit> {
        tightest(self.folders("pids").iter().map(|folder| {
            let most = number(folder, "pids.max")?;
            Some(Limit::new(TASKS, most, number(folder, "pids.current").unwrap_or(0)))
        }))
    }

    /// Past it, we would be slowed down, swapped or killed.
    pub fn memory(&self) -> Option<Limit> {
        let names = ["memory.max", "memory.high", "memory.limit_in_bytes"];
        tightest(self.folders("memory").iter().map(|folder| memory_of(folder, &names)))
    }

    /// Past it, we would be killed.
    pub fn memory_without_swap(&self, machine_has_swap: impl Fn() -> bool) -> Option<Limit> {
        tightest(self.folders("memory").iter().map(|folder| {
            let limit = memory_of(folder, &["memory.max", "memory.limit_in_bytes"])?;
            let is_forbidden = number(folder, "memory.swap.max") == Some(0)
                || number(folder, "memory.memsw.limit_in_bytes") == Some(limit.most);
            (is_forbidden || !machine_has_swap()).then_some(limit)
        }))
    }
}

/// The page cache gives way, so it does not count as used.
fn memory_of(folder: &Path, names: &[&str]) -> Option<Limit> {
    let most = names.iter().filter_map(|name| number(folder, name)).min()?;
    let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let used = [["total_rss", "anon"], ["total_shmem", "shmem"]]
        .map(|keys| keys.iter().find_map(|key| number_after(&stat, key)).unwrap_or(0));
    Some(Limit::new(MEMORY, most, used.iter().sum()))
}

fn number(folder: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(folder.join(name)).ok()?;
    text.trim().parse().ok().filter(|number| *number < UNLIMITED_FROM)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroups(listing: &str, files: &[(&str, &str)]) -> (Cgroups, tempfile::TempDir) {
        let scratch = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = scratch.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        (Cgroups { mount: scratch.path().into(), listing: listing.into() }, scratch)
    }

    fn numbers(limit: Option<Limit>) -> Option<(u64, u64)> {
        limit.map(|limit| (limit.most, limit.left))
    }

    #[test]
    fn in_version_2_the_tightest_ancestor_counts_less_what_cannot_be_reclaimed() {
        let (found, _scratch) = cgroups(
            "0::/a/b\n",
            &[
                ("a/b/memory.max", "max\n"),
                ("a/b/memory.high", "900\n"),
                ("a/b/pids.max", "max\n"),
                ("a/memory.max", "1000\n"),
                ("a/memory.stat", "anon 100\nfile 800\nshmem 200\nanon_thp 7\n"),
                ("a/pids.max", "20\n"),
                ("a/pids.current", "5\n"),
            ],
        );
        assert_eq!(numbers(found.memory()), Some((1000, 700)));
        assert_eq!(numbers(found.tasks()), Some((20, 15)));
        assert_eq!(numbers(found.memory_without_swap(|| false)), Some((1000, 700)));
        assert_eq!(found.memory_without_swap(|| true), None);
    }

    #[test]
    fn in_version_1_a_container_finds_its_limits_at_the_top() {
        let (found, _scratch) = cgroups(
            "8:pids:/docker/x\n4:blkio,memory:/docker/x\n0::/\n",
            &[
                ("memory/memory.limit_in_bytes", "1000\n"),
                ("memory/memory.memsw.limit_in_bytes", "1000\n"),
                ("memory/memory.stat", "rss 1\nshmem 1\ntotal_rss 300\ntotal_shmem 100\n"),
                ("pids/pids.max", "max\n"),
            ],
        );
        assert_eq!(numbers(found.memory_without_swap(|| true)), Some((1000, 600)));
        assert_eq!(found.tasks(), None);
    }
}

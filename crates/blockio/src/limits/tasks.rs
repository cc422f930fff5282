//! The limit on a user's processes, which counts threads too.

use std::fs;

use nix::sys::resource::Resource;
use nix::unistd::getuid;

use super::{Limit, number_after, rlimit};

/// With this many left even if every task of the machine were the user's, nobody counts.
const PLENTY: u64 = 4096;

pub fn of_this_user() -> Option<Limit> {
    let most = rlimit(Resource::RLIMIT_NPROC).filter(|_| !getuid().is_root())?;
    let all = of_the_machine().filter(|all| all + PLENTY <= most);
    let name = "the limit on the user's processes (`ulimit -u`)";
    Some(Limit::new(name, most, all.unwrap_or_else(count)))
}

fn of_the_machine() -> Option<u64> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split_once('/')?.1.split(' ').next()?.parse().ok()
}

fn count() -> u64 {
    let user = u64::from(getuid().as_raw());
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        entries.filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    let statuses = processes.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    let own = statuses.filter(|status| number_after(status, "Uid:") == Some(user));
    own.filter_map(|status| number_after(&status, "Threads:")).sum()
}

//! Striped backups of the ordinary directory `source`.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use blockio::{Call, Hook, Operation};
use nix::errno::Errno;
use serde_json::Value;

use super::{Lab, Run, Runner, Tree, noise};

/// `-o` for each of `names`.
pub fn outputs(names: &str) -> String {
    names.split(' ').map(|name| format!(" -o @{name}")).collect()
}

/// Those in `directory` whose names have this start.
pub fn files_like(directory: impl AsRef<Path>, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut found: Vec<_> = all
        .filter(|it| it.file_name().to_string_lossy().starts_with(start))
        .map(|it| it.path())
        .collect();
    found.sort();
    found
}

impl Lab {
    /// With three large files of about that size together, and some small ones.
    pub fn with_source(mebibytes: usize) -> Self {
        let lab = Self::in_memory();
        fs::create_dir(lab.path("source")).unwrap();
        let sizes = [(mebibytes << 20) / 3 + 77; 3].into_iter().chain([0, 1, 8192, 70_001]);
        for (seed, size) in sizes.enumerate() {
            fs::write(lab.path(format!("source/file-{seed}")), noise(seed as u64, size)).unwrap();
        }
        lab
    }

    /// Restores with `arguments`, which has to end with `status` and give `source`.
    #[track_caller]
    pub fn assert_gives_source(&self, arguments: &str, status: i32) -> Run {
        let run = self.run(&format!("restore {arguments} -N -o restored")).exits(status);
        Tree::of(self.path("restored")).assert_equals(&Tree::of(self.path("source")), arguments);
        self.remove("restored");
        run
    }

    /// Runs `test` while the directories `names` are where no search finds them.
    pub fn without<T>(&self, names: &[&str], test: impl FnOnce() -> T) -> T {
        fs::create_dir_all(self.path("far/far/away")).unwrap();
        let away = |name: &str| self.path("far/far/away").join(name.replace('/', "-"));
        names.iter().for_each(|name| fs::rename(self.path(name), away(name)).unwrap());
        let result = test();
        names.iter().for_each(|name| fs::rename(away(name), self.path(name)).unwrap());
        result
    }
}

/// How many more lost destinations the backup of a JSON report survives.
pub fn margin(report: &Value) -> u64 {
    report["destinations_that_may_be_lost"].as_u64().unwrap()
}

/// After `steps` changes no call works any more, as if the process had been killed.
pub fn dying_after(steps: usize) -> impl Hook {
    use Operation::{Create, MakeDirectory, Remove, Rename};
    let done = AtomicUsize::new(0);
    move |call: Call<'_>| {
        let is_lease = call.path.to_string_lossy().contains(".pbackup-lease");
        let is_change = matches!(call.operation, Create | MakeDirectory | Remove | Rename);
        let done = done.fetch_add(usize::from(is_change && !is_lease), Ordering::SeqCst);
        if done >= steps && !is_lease { Err(io::Error::from(Errno::EIO)) } else { Ok(()) }
    }
}

/// The calls for which `fails` holds give `errno`.
pub fn failing_with(
    errno: Errno,
    fails: impl Fn(&Call<'_>) -> bool + Send + Sync + 'static,
) -> impl Hook {
    move |call: Call<'_>| if fails(&call) { Err(io::Error::from(errno)) } else { Ok(()) }
}

//! Striped backups of the ordinary directory `source`.

use std::fs;
use std::path::{Path, PathBuf};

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

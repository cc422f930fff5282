//! A cluster of a dozen files, for tests that run a command thousands of times.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{Lab, Runner, Tree};

/// Unpacks the backups that format version 1 wrote into the lab.
pub fn unpack_stored(lab: &Lab) {
    unpack(lab, include_bytes!("../../stored/format-1.tar.zst"));
}

pub fn unpack(lab: &Lab, archive: &[u8]) {
    let mut tar = compress::stream::decode(compress::Codec::Zstd, archive).unwrap();
    std::io::copy(&mut tar, &mut fs::File::create(lab.path("stored.tar")).unwrap()).unwrap();
    testkit::run(Command::new("tar").args(["-xpf", "stored.tar"]).current_dir(lab.path("")));
    fs::remove_file(lab.path("stored.tar")).unwrap();
}

/// A lab with a stopped cluster `in/source`, and a full and an incremental backup of it in each format.
pub struct Scenario {
    pub lab: Lab,
    /// What any restore must hold.
    expected: Tree,
}

impl Scenario {
    /// Each takes or combines a backup into `OUT/a`, and perhaps `OUT/b`.
    pub const COMMANDS: [&str; 8] = [
        "take @in/source -Z lz4 -o OUT/a -o OUT/b",
        "take @in/source -F plain -o OUT/a -T @in/space=OUT/b",
        "take @in/source -F tar -Z zstd:1 -o OUT/a --sync-method syncfs",
        "take @in/source -i @in/striped0 -Z none --copies 2 --accept-warnings fewer-copies -o OUT/a -o OUT/b",
        "combine @in/striped0 @in/striped1 -o OUT/a -T @in/space=OUT/b",
        "combine @in/plain0 @in/plain1 --copy-file-range --trust-inputs -o OUT/a -T @in/plain1-space=OUT/b",
        "combine @in/tar0 @in/tar1 -F striped -Z lz4 -o OUT/a -o OUT/b",
        "combine @in/plain0 @in/striped1b -F tar -o OUT/a",
    ];

    pub fn new() -> Self {
        let (stored, lab) = (Lab::new(), Lab::in_memory());
        unpack_stored(&stored);
        let (old, input) = (fs::read_to_string(stored.path("tablespace")).unwrap(), lab.path("in"));
        stored.ok(&format!(
            "combine striped2 -N --no-manifest -o {0}/source -T {old}={0}/space",
            input.display()
        ));
        let source = input.join("source");
        let table = prune(&source);

        // Different manifests, so that no backup can stand in for one in another format.
        for step in 0..2 {
            let formats = [
                ("striped", "-o @in/striped#-more --manifest-checksums SHA256"),
                ("plain", "-T @in/space=@in/plain#-space"),
                ("tar", "-Z lz4 --manifest-checksums NONE"),
            ];
            for (format, flags) in formats {
                let parent = if step == 0 { String::new() } else { format!("-i in/{format}0") };
                let line =
                    format!("take in/source -N -F {format} -o in/{format}# {flags} {parent}");
                lab.ok(&line.replace('#', &step.to_string()));
            }
            if step == 0 {
                // A page of zeros has no checksum to get wrong.
                let mut bytes = fs::read(&table).unwrap();
                bytes[8192 * 7..8192 * 9].fill(0);
                fs::write(&table, bytes).unwrap();
            }
        }
        lab.ok("take in/source -N -i in/plain0 -o in/striped1b");
        let expected = flatten(&source);
        Self { lab, expected }
    }

    /// Whether the backup `name` restores. If it does, it must restore rightly.
    #[track_caller]
    pub fn restores(&self, name: &str, what: &str) -> bool {
        let (lab, out) = (&self.lab, format!("restored-{:x}", fastrand::u64(..)));
        let links = fs::read_dir(lab.path(name).join("pg_tblspc")).into_iter().flatten();
        let linked = links.filter_map(|link| link.unwrap().path().read_link().ok());
        let olds = linked.chain([lab.path("in/space"), lab.path("in/plain1-space")]);
        let mappings: String =
            olds.map(|old| format!(" -T {}=@{out}/space", old.display())).collect();
        let run = lab.run_here(&format!("combine @{name} -N -o @{out}/data {mappings}"));
        let is_kept = [0, 3].contains(&run.status);
        if is_kept {
            self.assert_is_right(&format!("{out}/data"), what);
        }
        assert_eq!(lab.has(&out), is_kept, "{what}: {run:?}");
        lab.remove(&out);
        is_kept
    }

    /// For a plain directory.
    #[track_caller]
    pub fn assert_is_right(&self, name: &str, what: &str) {
        flatten(&self.lab.path(name)).assert_equals(&self.expected, what);
    }
}

/// Keeps the key files, two small relations and the one table of several pieces, which it returns.
fn prune(source: &Path) -> std::path::PathBuf {
    let mut table = None;
    for path in Tree::of(source).0.into_keys().rev() {
        let (real, name) = (source.join(&path), path.to_string_lossy());
        let is_kept = ["PG_VERSION", "global/pg_control", "global/1262", "base/5/2603_vm"]
            .contains(&&*name)
            || ["pg_wal", "pg_tblspc"].iter().any(|tree| path.starts_with(tree));
        if real.metadata().unwrap().len() > 4 << 20 {
            table = Some(real);
        } else if !is_kept {
            // A directory that holds something stays.
            let _ = fs::remove_file(&real).or_else(|_| fs::remove_dir(&real));
        }
    }
    table.unwrap()
}

/// A cluster's own files, with its tablespace in place of the link.
fn flatten(root: &Path) -> Tree {
    let mut tree = Tree::of(root).without(&["backup_manifest", "pg_wal/pbackup"]);
    let links: Vec<_> =
        tree.0.keys().filter(|path| path.parent() == Some("pg_tblspc".as_ref())).cloned().collect();
    for link in links {
        let inside = Tree::of(root.join(&link).read_link().unwrap());
        tree.0.extend(inside.0.into_iter().map(|(path, text)| (link.join(path), text)));
    }
    tree
}

//! The three formats, read by programs that are not ours.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres, run, skip};

use crate::support::{Lab, Mount, Runner, Tree, fill, noise};

fn has_tools() -> bool {
    let has =
        ["zstd", "lz4", "gzip"].iter().all(|tool| Command::new(tool).arg("-V").output().is_ok());
    if !has {
        skip("needs the programs zstd, lz4 and gzip");
    }
    has
}

#[test]
fn the_recipe_in_the_docs_unpacks_a_striped_backup_without_pbackup() {
    let Some(postgres) = Postgres::newest().filter(|_| has_tools()) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.tablespace(&source, "space");
    source.sql("CREATE TABLE a TABLESPACE space AS SELECT * FROM t");
    let page = include_str!("../../docs/reference/format.md");
    let recipe = page.split("```bash\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    for (codec, unpack) in
        [("zstd", "zstd -dc"), ("lz4", "lz4 -dc"), ("gzip:1", "gzip -dc"), ("none", "cat")]
    {
        lab.take(&source, &format!("-Z {codec} -N -o mnt/a/mon -o mnt/b/mon"));
        let script = recipe
            .replace("/mnt/", &lab.path("mnt/").to_string_lossy())
            .replace("zstd -dc", unpack);
        let path = format!("{}:{}", postgres.bindir().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell
            .args(["-e", "-o", "pipefail", "-c", &script])
            .env("PATH", path)
            .current_dir(lab.path(""));
        assert!(run(&mut shell).contains("backup successfully verified"));
        testkit::give_to_server_user(lab.path("unpacked"));
        assert_eq!(
            Cluster::start_on(&postgres, lab.path("unpacked/data")).contents(),
            source.contents()
        );
        lab.remove("mnt unpacked");
    }
}

#[test]
fn a_tar_backup_in_any_codec_is_laid_out_as_by_pg_basebackup() {
    let Some(postgres) = Postgres::newest().filter(|_| has_tools()) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    for (spec, suffix, unpack) in [
        ("none", "", "cat"),
        ("zstd", ".zst", "zstd -dc"),
        ("zstd:level=1,workers=2,long", ".zst", "zstd -dc"),
        ("lz4", ".lz4", "lz4 -dc"),
        ("gzip:1", ".gz", "gzip -dc"),
    ] {
        lab.take(&source, &format!("-F tar -Z {spec} -N -o tar"));
        lab.ok("verify tar");
        // Builds of PostgreSQL differ in the codecs that they have.
        let mut verify = Command::new(postgres.bindir().join("pg_verifybackup"));
        let verified = verify.arg("-n").arg(lab.path("tar")).output().unwrap();
        let lacks_it = postgres.major() < 18
            || String::from_utf8_lossy(&verified.stderr).contains("not support");
        assert!(verified.status.success() || lacks_it, "{spec}: {verified:?}");

        let script = format!(
            "mkdir -m 700 unpacked; {unpack} tar/base.tar{suffix} | tar -x -C unpacked
             {unpack} tar/pg_wal.tar{suffix} | tar -x -C unpacked/pg_wal; cp tar/backup_manifest unpacked"
        );
        run(Command::new("bash")
            .args(["-e", "-o", "pipefail", "-c", &script])
            .current_dir(lab.path("")));
        lab.verify_with_stock(&postgres, "unpacked");
        lab.ok("combine tar -N -o combined");
        let ours = Tree::of(lab.path("combined")).without(&["backup_manifest", "pg_wal/pbackup"]);
        ours.assert_equals(
            &Tree::of(lab.path("unpacked")).without(&["backup_manifest", "tablespace_map"]),
            spec,
        );
        assert_eq!(
            Cluster::start_on(&postgres, lab.path("unpacked")).contents(),
            source.contents()
        );
        lab.remove("tar unpacked combined");
    }
    fs::write(source.data_dir().join("n".repeat(110)), "").unwrap();
    lab.run(&Lab::take_line(&source, "-F tar -o tar")).fails("does not fit the tar format");
    assert!(!lab.has("tar"));
}

#[test]
fn pg_verifybackup_accepts_every_manifest_checksum() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    for algorithm in ["NONE", "SHA224", "sha256", "SHA384", "SHA512"] {
        lab.take(&source, &format!("-F plain -N -j 4 --manifest-checksums {algorithm} -o plain"));
        lab.ok(&format!("combine plain -N --manifest-checksums {algorithm} -o combined"));
        for name in ["plain", "combined"] {
            let manifest = fs::read_to_string(lab.path(name).join("backup_manifest")).unwrap();
            assert_eq!(manifest.contains(&algorithm.to_uppercase()), algorithm != "NONE");
            lab.verify_with_stock(&postgres, name);
            assert_eq!(lab.json(&format!("verify {name}"))["backups"][0]["unverified_bytes"], 0);
        }
        lab.remove("plain combined");
    }
}

#[test]
fn a_stalled_device_leaves_the_work_to_the_other() {
    let Some(mount) = Mount::new("tmpfs", 200) else { return };
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), noise(1, 100 << 20)).unwrap();
    // The slow device absorbs nothing until the fast one has most of it, which an even split never gives it.
    let (fast, fast_bytes) = (mount.path.clone(), Arc::new(AtomicU64::new(0)));
    let hook = move |call: Call<'_>| {
        if call.operation == Operation::Write && call.bytes > 1 << 20 {
            if call.path.starts_with(&fast) {
                fast_bytes.fetch_add(call.bytes, Ordering::SeqCst);
            }
            while !call.path.starts_with(&fast) && fast_bytes.load(Ordering::SeqCst) < 88 << 20 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        Ok(())
    };
    let line = format!("take @source -Z none --json -o @slow -o {}/fast", mount.path.display());
    let result = lab.run_with(&line, hook).exits(0).json();
    assert!(result["destinations"][1]["share"].as_f64().unwrap() > 0.85, "{result}");
    lab.ok("verify slow");
}

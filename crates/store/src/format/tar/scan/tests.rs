use blockio::{Disk, Stop};
use postgres::manifest::{self, Digest};

use super::*;

const END: [u8; 2 * TAR_BLOCK_BYTES] = [0; _];

fn header(name: &str, entry_type: EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_ustar();
    header.set_path(name).unwrap();
    header.set_entry_type(entry_type);
    header.set_size(size);
    header.set_mode(0o600);
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// Scans a compressed archive whose manifest lists the files `a`, `b` and `large`.
fn scan(archive: &[u8], unlisted_left: usize) -> std::result::Result<usize, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("base.tar.zst");
    std::fs::write(&path, zstd::encode_all(archive, 1).unwrap()).unwrap();
    let files = [("a", 0), ("b", 0), ("large", 1 << 40)].map(|(path, size)| {
        manifest::ManifestFile { path: path.into(), size, modified: None, checksum: None }
    });
    let manifest = Manifest {
        system_identifier: None,
        files: files.into(),
        wal_ranges: Vec::new(),
        checksum: Digest::of(b""),
    };
    let opener = Opener::new(&Disk::default(), &Stop::default(), &[], Access::Check);
    let mut scanner = Scanner { unlisted_left, ..Scanner::new(&opener, &manifest) };
    scanner.scan(&path, TarArchive::Base, Codec::Zstd).map_err(|error| error.to_string())?;
    Ok(scanner.finish().0.len())
}

#[test]
fn every_entry_that_the_manifest_does_not_list_is_counted() {
    let file = |name| header(name, EntryType::Regular, 0);
    // The top directory is the one that listed files imply.
    assert_eq!(scan(&[file("a"), file("b"), END.into()].concat(), 1), Ok(2));
    for entries in [
        header("d", EntryType::Directory, 0).repeat(4),
        header("a", EntryType::Directory, 0).repeat(4),
        header("link", EntryType::Symlink, 0).repeat(5),
        ["w", "x", "y", "z"].map(file).concat(),
        file("w/x/y/z"),
    ] {
        let archive = [entries, END.into()].concat();
        scan(&archive, 5).unwrap();
        assert!(scan(&archive, 4).unwrap_err().contains("that the manifest does not list"));
    }
}

/// None of these archives goes on after the header, so a later refusal would say "cut short".
#[test]
fn a_repeated_or_oversized_file_is_refused_at_its_header() {
    let file = |name, size| header(name, EntryType::Regular, size);
    for (archive, complaint) in [
        ([file("a", 0), file("a", 9)].concat(), "holds \"a\" twice"),
        (file("a", (1 << 30) + 1), "far more than the manifest says"),
        (file("unlisted", u64::MAX >> 1), "far more than the manifest says"),
        (file("large", (1 << 40) + 1), "far more than the manifest says"),
        (file("large", 1 << 40), "cut short"),
        (file("segment", 1 << 30), "cut short"),
    ] {
        let message = scan(&archive, 9).unwrap_err();
        assert!(message.contains(complaint), "{complaint}: {message}");
    }
}

#[test]
fn padding_after_the_end_is_limited() {
    assert_eq!(scan(&vec![0; 1 << 20], 0), Ok(0));
    assert!(scan(&vec![0; 65 << 20], 0).unwrap_err().contains("goes on after its end"));
}

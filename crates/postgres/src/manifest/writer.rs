//! Writes a manifest in exactly PostgreSQL's layout.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use jiff::Timestamp;
use jiff::tz::Offset;
use sha2::{Digest as _, Sha256};

use super::{Digest, ManifestFile, WalRange, check_path};
use crate::SystemIdentifier;

const PENDING_BYTES_MAX: usize = 64 << 10;

/// Streams a manifest to an output, which needs no buffering.
///
/// The output is not a valid manifest until [`Writer::finish`] succeeds.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    /// Text that is neither hashed nor written yet.
    pending: Vec<u8>,
    hasher: Sha256,
    has_files: bool,
}

impl<W: Write> Writer<W> {
    /// Starts version 2, or without an identifier version 1, as PostgreSQL 15 and 16 need.
    pub fn new(out: W, system_identifier: Option<SystemIdentifier>) -> io::Result<Self> {
        let mut pending = Vec::new();
        let version = if system_identifier.is_some() { 2 } else { 1 };
        writeln!(pending, "{{ \"PostgreSQL-Backup-Manifest-Version\": {version},")?;
        if let Some(identifier) = system_identifier {
            writeln!(pending, "\"System-Identifier\": {identifier},")?;
        }
        write!(pending, "\"Files\": [")?;
        Ok(Self { out, pending, hasher: Sha256::new(), has_files: false })
    }

    /// Lists a file. Any order will do, but no path may come twice.
    ///
    /// A path that [`Manifest::parse`](super::Manifest::parse) would refuse is
    /// an `InvalidInput` error.
    pub fn file(&mut self, file: &ManifestFile) -> io::Result<()> {
        let path = file.path.as_os_str().as_bytes();
        check_path(path).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        self.pending.extend_from_slice(if self.has_files { b",\n" } else { b"\n" });
        self.has_files = true;
        render_file(&mut self.pending, file)?;
        if self.pending.len() >= PENDING_BYTES_MAX {
            self.write_pending()?;
        }
        Ok(())
    }

    /// Ends and flushes the manifest, and returns the output and the `Manifest-Checksum`.
    pub fn finish(mut self, wal_ranges: &[WalRange]) -> io::Result<(W, Digest)> {
        write!(self.pending, "\n],\n\"WAL-Ranges\": [\n")?;
        for (index, WalRange { timeline, start, end }) in wal_ranges.iter().enumerate() {
            let separator = if index == 0 { "" } else { ",\n" };
            write!(
                self.pending,
                r#"{separator}{{ "Timeline": {timeline}, "Start-LSN": "{start}", "End-LSN": "{end}" }}"#
            )?;
        }
        write!(self.pending, "\n],\n")?;
        self.write_pending()?;

        let digest = Digest(self.hasher.finalize().into());
        self.out.write_all(format!("\"Manifest-Checksum\": \"{digest}\"}}\n").as_bytes())?;
        self.out.flush()?;
        Ok((self.out, digest))
    }

    fn write_pending(&mut self) -> io::Result<()> {
        self.out.write_all(&self.pending)?;
        self.hasher.update(&self.pending);
        self.pending.clear();
        Ok(())
    }
}

fn render_file(text: &mut Vec<u8>, file: &ManifestFile) -> io::Result<()> {
    if let Some(path) = file.path.to_str() {
        write!(text, r#"{{ "Path": "#)?;
        // serde_json picks the same escapes as PostgreSQL.
        serde_json::to_writer(&mut *text, path)?;
    } else {
        let digits = hex::encode(file.path.as_os_str().as_bytes());
        write!(text, r#"{{ "Encoded-Path": "{digits}""#)?;
    }
    write!(text, r#", "Size": {}"#, file.size)?;

    let timestamp = file.modified.and_then(|seconds| Timestamp::from_second(seconds).ok());
    let time = timestamp.map(|timestamp| Offset::UTC.to_datetime(timestamp));
    if let Some(time) = time.filter(|time| time.year() >= 0) {
        write!(text, r#", "Last-Modified": "{} {} GMT""#, time.date(), time.time())?;
    }
    if let Some(checksum) = &file.checksum {
        let algorithm = checksum.algorithm();
        write!(text, r#", "Checksum-Algorithm": "{algorithm}", "Checksum": "{checksum}""#)?;
    }
    write!(text, " }}")
}

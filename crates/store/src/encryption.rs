//! Volumes and archived WAL as standard age files.
//!
//! age encrypts in chunks of 64 KiB that can each be read alone, so frames still can. A file has
//! its own key, which makes volumes parallel, and needs only a public key to be written.

mod note;

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, pq, x25519};
use blockio::Disk;
use parking_lot::Mutex;

use self::note::RecipientWithNote;
pub use self::note::note;
use crate::{Error, Result};

/// What follows the name of an encrypted file.
pub const SUFFIX: &str = ".age";
const CHUNK_BYTES: u64 = 64 << 10;
const TAG_BYTES: u64 = 16;
const STORED_CHUNK_BYTES: u64 = CHUNK_BYTES + TAG_BYTES;
const KEY_FILE_BYTES_MAX: usize = 1 << 20;

/// Fills a buffer from an offset of a file as it is stored.
pub type ReadAt<'a> = &'a dyn Fn(&mut [u8], u64) -> Result<()>;

/// The public half of a key: `age1…`, or `age1pq1…` for a post-quantum one.
#[derive(Clone)]
pub struct Recipient {
    text: String,
    key: Arc<dyn age::Recipient + Send + Sync>,
}

impl Recipient {
    fn new(key: impl age::Recipient + ToString + Send + Sync + 'static) -> Self {
        Self { text: key.to_string(), key: Arc::new(key) }
    }

    /// age refuses to mix the two kinds, since a file is as weak as its weakest key.
    pub fn go_together(recipients: &[Self]) -> bool {
        recipients.is_empty() || encryptor(recipients).is_ok()
    }
}

fn encryptor(recipients: &[Recipient]) -> std::result::Result<Encryptor, age::EncryptError> {
    Encryptor::with_recipients(recipients.iter().map(|recipient| &*recipient.key as _))
}

impl FromStr for Recipient {
    type Err = &'static str;

    #[expect(deprecated, reason = "the age of most distributions has only X25519 keys")]
    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let classic = text.trim().parse::<x25519::Recipient>().map(Self::new).ok();
        classic
            .or_else(|| text.trim().parse::<pq::Recipient>().map(Self::new).ok())
            .ok_or("it is not a public key\nhint: Give one from age-keygen. It starts with age1.")
    }
}

impl std::fmt::Display for Recipient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::fmt::Debug for Recipient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Clone)]
struct SecretKey {
    public: Recipient,
    secret: Arc<dyn age::Identity + Send + Sync>,
}

impl SecretKey {
    fn parse(line: &str) -> Option<Self> {
        if let Ok(key) = line.parse::<x25519::Identity>() {
            return Some(Self { public: Recipient::new(key.to_public()), secret: Arc::new(key) });
        }
        let key = line.parse::<pq::Identity>().ok()?;
        Some(Self { public: Recipient::new(key.to_public()), secret: Arc::new(key) })
    }
}

/// The secret keys that a command may read with. By default there are none.
#[derive(Clone, Default)]
pub struct Keys {
    identities: Arc<Vec<SecretKey>>,
    files: Vec<PathBuf>,
}

impl Keys {
    /// Reads files as age-keygen writes them.
    pub fn load(disk: &Disk, files: &[PathBuf]) -> Result<Self> {
        let mut identities = Vec::new();
        for path in files {
            let name = path.to_string_lossy();
            if name.to_uppercase().contains("AGE-SECRET-KEY-") || name.parse::<Recipient>().is_ok()
            {
                return Err(Error::KeyAsPath);
            }
            let (text, before) = (disk.read(path, KEY_FILE_BYTES_MAX)?, identities.len());
            let text = String::from_utf8_lossy(&text);
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
                identities
                    .push(SecretKey::parse(line).ok_or_else(|| Error::NotKeys(path.clone()))?);
            }
            if identities.len() == before {
                return Err(Error::NotKeys(path.clone()));
            }
        }
        let files =
            files.iter().map(|path| disk.canonicalize(path).unwrap_or(path.clone())).collect();
        Ok(Self { identities: Arc::new(identities), files })
    }

    /// Where they came from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Fails unless one of them is among `recipients`, which `path` is encrypted to.
    pub(crate) fn require_one_of(&self, recipients: &[String], path: &Path) -> Result<()> {
        match self.identities.iter().any(|identity| recipients.contains(&identity.public.text)) {
            false if !recipients.is_empty() => Err(self.refusal(path)),
            _ => Ok(()),
        }
    }

    /// Those of them that belong to `recipients`, if any does.
    pub(crate) fn of(&self, recipients: &[String]) -> Option<Self> {
        let identities = self.identities.iter().filter(|it| recipients.contains(&it.public.text));
        let identities: Vec<_> = identities.cloned().collect();
        (!identities.is_empty()).then(|| Self { identities: identities.into(), files: Vec::new() })
    }

    fn refusal(&self, path: &Path) -> Error {
        if self.identities.is_empty() {
            Error::NoKey(path.into())
        } else {
            Error::WrongKey(path.into())
        }
    }

    pub(crate) fn reader<R: Read>(
        &self,
        stored: R,
        path: &Path,
    ) -> Result<age::stream::StreamReader<R>> {
        let identities = self.identities.iter().map(|identity| &*identity.secret as _);
        Decryptor::new(stored).and_then(|decryptor| decryptor.decrypt(identities)).map_err(
            |error| match error {
                DecryptError::NoMatchingKeys => self.refusal(path),
                DecryptError::Io(error) => Error::in_stream(path, error),
                error => Error::damaged(path, format!("its age header is not valid: {error}")),
            },
        )
    }

    /// Fills `out` from `offset` of the content of the file at `path`, whose first bytes are `header`.
    pub(crate) fn read(
        &self,
        (path, read_at): (&Path, ReadAt<'_>),
        layout: Layout,
        header: &[u8],
        offset: u64,
        out: &mut [u8],
    ) -> Result<()> {
        let range = layout.stored(offset..offset + out.len() as u64);
        let mut chunks = vec![0; (range.end - range.start) as usize];
        read_at(&mut chunks, range.start)?;
        let excerpt = Excerpt {
            read_at,
            parts: [(0, header), (range.start, &chunks)],
            size: layout.bytes,
            position: 0,
        };
        let mut reader = self.reader(excerpt, path)?;
        let read = reader.seek(SeekFrom::Start(offset)).and_then(|_| reader.read_exact(out));
        read.map_err(|error| match error.downcast() {
            Ok(error) => error,
            Err(_) => Error::damaged(
                path,
                format!("what it holds at offset {offset} was changed, and does not decrypt"),
            ),
        })
    }
}

/// Where the content of an encrypted file lies in it.
#[derive(Clone, Copy)]
pub struct Layout {
    pub header_bytes: u64,
    pub bytes: u64,
}

impl Layout {
    /// Of a file of `bytes`, if that fits its content.
    pub fn new(bytes: u64, content_bytes: u64) -> Option<Self> {
        let header_bytes = bytes
            .checked_sub(content_bytes + content_bytes.div_ceil(CHUNK_BYTES).max(1) * TAG_BYTES)?;
        (header_bytes <= KEY_FILE_BYTES_MAX as u64).then_some(Self { header_bytes, bytes })
    }

    /// The chunks that hold `range` of the content.
    pub fn stored(self, range: Range<u64>) -> Range<u64> {
        let start_of = |chunk: u64| self.bytes.min(self.header_bytes + chunk * STORED_CHUNK_BYTES);
        start_of(range.start / CHUNK_BYTES)..start_of(range.end.div_ceil(CHUNK_BYTES))
    }
}

/// A file of which the parts that will be read are in memory, so that an object takes one request.
struct Excerpt<'a> {
    read_at: ReadAt<'a>,
    parts: [(u64, &'a [u8]); 2],
    size: u64,
    position: u64,
}

impl Read for Excerpt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let at_hand = self.parts.iter().find_map(|(start, bytes)| {
            bytes.get(self.position.checked_sub(*start)? as usize..).filter(|rest| !rest.is_empty())
        });
        let read = match at_hand {
            Some(mut bytes) => bytes.read(buffer)?,
            None if self.position >= self.size => 0,
            None => {
                let bytes = (self.size - self.position).min(buffer.len() as u64) as usize;
                (self.read_at)(&mut buffer[..bytes], self.position).map_err(io::Error::other)?;
                bytes
            }
        };
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for Excerpt<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
            SeekFrom::End(step) => self.size.saturating_add_signed(step),
        };
        Ok(self.position)
    }
}

/// Encrypts one file, and hands over the result as it comes.
pub struct FileEncryptor {
    writer: StreamWriter<Outbox>,
    outbox: Outbox,
}

#[derive(Clone, Default)]
struct Outbox(Arc<Mutex<Vec<u8>>>);

impl Write for Outbox {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileEncryptor {
    /// Gives nothing without a recipient.
    pub fn new(recipients: &[Recipient]) -> Option<Self> {
        let (encryptor, outbox) = match encryptor(recipients) {
            Err(age::EncryptError::MissingRecipients) => return None,
            result => (result.expect("callers check that the keys go together"), Outbox::default()),
        };
        Some(Self { writer: encryptor.wrap_output(outbox.clone()).expect("it is memory"), outbox })
    }

    /// The most that `bytes` more and the end can add to the file, beside its header.
    pub fn bound(bytes: usize) -> usize {
        (bytes as u64 / CHUNK_BYTES + 3) as usize * STORED_CHUNK_BYTES as usize
    }

    /// Takes more content, and gives `each` what is ready.
    pub fn push<T>(&mut self, content: &[u8], each: impl FnOnce(&[u8]) -> T) -> T {
        self.writer.write_all(content).expect("it is memory");
        let mut ready = self.outbox.0.lock();
        let result = each(&ready);
        ready.clear();
        result
    }

    /// The rest of the file.
    pub fn finish(self) -> Vec<u8> {
        self.writer.finish().expect("it is memory");
        std::mem::take(&mut self.outbox.0.lock())
    }
}

/// A whole file; `content` itself without a recipient.
pub fn encrypt(content: Vec<u8>, recipients: &[Recipient], note: Option<Vec<String>>) -> Vec<u8> {
    let mut recipients = recipients.to_vec();
    if let Some((first, words)) = recipients.first_mut().zip(note) {
        first.key = Arc::new(RecipientWithNote { words, key: Arc::clone(&first.key) });
    }
    let Some(mut encryptor) = FileEncryptor::new(&recipients) else { return content };
    [encryptor.push(&content, <[u8]>::to_vec), encryptor.finish()].concat()
}

#[cfg(test)]
mod tests {
    use age::secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn any_range_reads_back_around_the_edges_of_chunks() {
        let (scratch, disk) = (tempfile::tempdir().unwrap(), Disk::default());
        let identity =
            SecretKey::parse(pq::Identity::generate().to_string().expose_secret()).unwrap();
        let recipients = [identity.public.to_string().parse().unwrap()];
        let keys = Keys { identities: Arc::new(vec![identity]), files: Vec::new() };
        let chunk = CHUNK_BYTES as usize;
        for size in [3 * chunk - 1, 3 * chunk, 3 * chunk + 1] {
            let content: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
            let (stored, path) = (
                encrypt(content.clone(), &recipients, None),
                scratch.path().join(size.to_string()),
            );
            std::fs::write(&path, &stored).unwrap();
            let layout = Layout::new(stored.len() as u64, size as u64).unwrap();
            let edges = [0, 1, chunk - 1, chunk, 2 * chunk, size - 1, size];
            for (start, end) in edges
                .iter()
                .flat_map(|start| edges.map(|end| (*start, end)))
                .filter(|(start, end)| start < end)
            {
                let (mut out, header) =
                    (vec![0; end - start], &stored[..layout.header_bytes as usize]);
                let read_at = |out: &mut [u8], at| Ok(disk.open(&path)?.read_exact(out, at)?);
                keys.read((&path, &read_at), layout, header, start as u64, &mut out).unwrap();
                assert!(out == content[start..end], "{start}..{end} of {size}");
            }
        }
    }
}

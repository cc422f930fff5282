//! Reads a manifest's JSON through a fixed window, hashing what leaves it.
//!
//! A general JSON parser would put no bound on a string, and would hide the
//! raw bytes that `Manifest-Checksum` covers.

use std::borrow::Cow;
use std::io::Read;

use sha2::{Digest as _, Sha256};

use super::{Digest, PATH_BYTES_MAX};
use crate::error::{Result, invalid, quoted, require};

/// The longest token, counting the white space before it.
const TOKEN_BYTES_MAX: usize = 32 << 10;
/// Kept behind the cursor, because the last line must stay out of the hash.
const LAST_LINE_BYTES_MAX: usize = 1 << 10;
const READ_BYTES: usize = 256 << 10;
// JSON spells a control character in six bytes.
const _: () = assert!(6 * PATH_BYTES_MAX + 1024 < TOKEN_BYTES_MAX);
const _: () = assert!(TOKEN_BYTES_MAX <= READ_BYTES);

pub(super) struct Lexer<'a> {
    input: &'a mut dyn Read,
    input_ended: bool,
    window: Vec<u8>,
    cursor: usize,
    /// Has seen exactly the `hashed_bytes` that came before the window.
    hasher: Sha256,
    hashed_bytes: u64,
    bytes_max: u64,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(input: &'a mut dyn Read, bytes_max: u64) -> Self {
        Self {
            input,
            input_ended: false,
            window: Vec::with_capacity(LAST_LINE_BYTES_MAX + TOKEN_BYTES_MAX + READ_BYTES),
            cursor: 0,
            hasher: Sha256::new(),
            hashed_bytes: 0,
            bytes_max,
        }
    }

    /// How far the input has been parsed.
    pub(super) fn offset(&self) -> u64 {
        self.hashed_bytes + self.cursor as u64
    }

    /// Makes sure that the next token, if it is within the limit, is in the window.
    fn fill(&mut self) -> Result<()> {
        if self.input_ended || self.window.len() - self.cursor > TOKEN_BYTES_MAX {
            return Ok(());
        }
        let done = self.cursor.saturating_sub(LAST_LINE_BYTES_MAX);
        self.hasher.update(&self.window[..done]);
        self.window.drain(..done);
        self.hashed_bytes += done as u64;
        self.cursor -= done;
        let read = (&mut self.input).take(READ_BYTES as u64).read_to_end(&mut self.window);
        let count = read.map_err(|error| invalid!("cannot read the manifest: {error}"))?;
        self.input_ended = count < READ_BYTES;
        require!(
            self.hashed_bytes + self.window.len() as u64 <= self.bytes_max,
            "the manifest is over {} bytes long",
            self.bytes_max
        );
        Ok(())
    }

    /// Skips white space and returns where the room for the next token ends.
    fn start_token(&mut self) -> Result<usize> {
        self.fill()?;
        let limit = self.window.len().min(self.cursor + TOKEN_BYTES_MAX);
        while self.cursor < limit && is_space(self.window[self.cursor]) {
            self.cursor += 1;
        }
        require!(self.cursor < self.window.len(), "the manifest ends too early");
        require!(self.cursor < limit, "over {TOKEN_BYTES_MAX} bytes of white space");
        Ok(limit)
    }

    /// Consumes `punctuation` if it comes next.
    fn accept(&mut self, punctuation: u8) -> Result<bool> {
        self.start_token()?;
        let found = self.window[self.cursor] == punctuation;
        self.cursor += usize::from(found);
        Ok(found)
    }

    pub(super) fn expect(&mut self, punctuation: u8) -> Result<()> {
        require!(
            self.accept(punctuation)?,
            "expected {}, found {}",
            quoted([punctuation]),
            quoted([self.window[self.cursor]])
        );
        Ok(())
    }

    /// Calls `item` for each of the comma-separated items between two brackets.
    pub(super) fn list(
        &mut self,
        [open, close]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect(open)?;
        if self.accept(close)? {
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.accept(b',')? {
                return self.expect(close);
            }
        }
    }

    /// Reads a key and its colon. PostgreSQL allows no unknown keys, so neither do we.
    pub(super) fn key(&mut self, known: &[&'static str]) -> Result<&'static str> {
        let limit = self.start_token()?;
        let text = self.string(limit)?;
        let key = known.iter().find(|&&key| key == text);
        let key = key.ok_or_else(|| invalid!("unexpected key {}", quoted(&*text)))?;
        self.expect(b':')?;
        Ok(key)
    }

    /// Reads a string or a whole number; PostgreSQL takes either for any value.
    pub(super) fn scalar(&mut self) -> Result<Cow<'_, str>> {
        let limit = self.start_token()?;
        let start = self.cursor;
        if self.window[start] == b'"' {
            return self.string(limit);
        }
        let room = &self.window[start..limit];
        let length = room.iter().take_while(|byte| byte.is_ascii_digit()).count();
        require!(length > 0, "expected a string or a number, found {}", quoted(&room[..1]));
        self.cursor += length;
        Ok(String::from_utf8_lossy(&room[..length]))
    }

    fn string(&mut self, limit: usize) -> Result<Cow<'_, str>> {
        let room = &self.window[self.cursor..limit];
        require!(room[0] == b'"', "expected a string, found {}", quoted(&room[..1]));
        let mut end = 1;
        let mut is_literal = true;
        loop {
            match room.get(end) {
                Some(b'"') => break,
                Some(b'\\') => (end, is_literal) = (end + 2, false),
                Some(..b' ') => (end, is_literal) = (end + 1, false),
                Some(_) => end += 1,
                None if limit == self.window.len() => {
                    return Err(invalid!("the manifest ends too early"));
                }
                None => return Err(invalid!("a string is over {TOKEN_BYTES_MAX} bytes long")),
            }
        }
        self.cursor += end + 1;
        let text = if is_literal {
            str::from_utf8(&room[1..end]).ok().map(Cow::Borrowed)
        } else {
            serde_json::from_slice(&room[..=end]).ok().map(Cow::Owned)
        };
        text.ok_or_else(|| invalid!("{} is not a valid JSON string", quoted(&room[1..end])))
    }

    /// Checks how the text ends, and returns the digest of all but its last line.
    pub(super) fn finish(mut self) -> Result<Digest> {
        self.fill()?;
        let rest = &self.window[self.cursor..];
        require!(
            self.input_ended && rest.iter().copied().all(is_space),
            "the manifest is followed by {}",
            quoted(rest)
        );
        let text = self.window.strip_suffix(b"\n");
        let text = text.ok_or_else(|| invalid!("the last line does not end in a newline"))?;
        let last_line = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        // Anything else on that line would escape the checksum.
        require!(
            last_line > 0 && text[last_line..].trim_ascii().starts_with(b"\"Manifest-Checksum\""),
            "the last line does not start with \"Manifest-Checksum\""
        );
        self.hasher.update(&text[..last_line]);
        Ok(Digest(self.hasher.finalize().into()))
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

//! A few words in an age header, which anybody can read. age passes over a stanza that it does not know.

use std::collections::HashSet;
use std::sync::Arc;

use age::{EncryptError, Recipient};
use age_core::format::{FileKey, Stanza};

const TAG: &str = "pbackup";

/// A recipient whose stanza follows a note.
pub struct RecipientWithNote {
    pub words: Vec<String>,
    pub key: Arc<dyn Recipient + Send + Sync>,
}

impl Recipient for RecipientWithNote {
    fn wrap_file_key(&self, key: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        let (mut stanzas, labels) = self.key.wrap_file_key(key)?;
        stanzas.insert(0, Stanza { tag: TAG.into(), args: self.words.clone(), body: Vec::new() });
        Ok((stanzas, labels))
    }
}

/// The words of the note, in a file that starts with `header`.
pub fn note(header: &[u8]) -> Option<Vec<&str>> {
    let line = str::from_utf8(header.split(|byte| *byte == b'\n').nth(1)?).ok()?;
    Some(line.strip_prefix("-> ")?.strip_prefix(TAG)?.split_whitespace().collect())
}

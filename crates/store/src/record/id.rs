//! The names of backups and repositories.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Names one backup: the time at which its writing began, and a random part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BackupId(String);

impl BackupId {
    /// As text, which is fit for a file name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Gives nothing unless `text` has the form of those that we make.
    pub fn generated(text: &str) -> Option<Self> {
        let fits = |(byte, form): (u8, u8)| match form {
            b'0' => byte.is_ascii_digit(),
            b'f' => byte.is_ascii_hexdigit(),
            _ => byte == form,
        };
        let form = "00000000T000000Z-ffffffffffff";
        (text.len() == form.len() && text.bytes().zip(form.bytes()).all(fits))
            .then(|| Self(text.into()))
    }

    /// Whether it was generated in an earlier second.
    pub fn predates(&self, other: &Self) -> bool {
        self.0.split('-').next() < other.0.split('-').next()
    }

    /// A new one.
    pub fn generate() -> Self {
        Self(format!(
            "{}-{:012x}",
            Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
            fastrand::u64(..1 << 48)
        ))
    }
}

impl TryFrom<String> for BackupId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (plain && (1..=64).contains(&text.len())).then_some(Self(text)).ok_or("not a backup id")
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

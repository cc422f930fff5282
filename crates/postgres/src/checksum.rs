//! The per-file checksums of a backup manifest.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use crate::decode::u32_at;
use crate::error::{FormatError, Result, invalid, quoted};

/// How a manifest checksums a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Algorithm {
    /// No checksum.
    None,
    /// CRC-32C, PostgreSQL's default.
    Crc32c,
    /// SHA-224.
    Sha224,
    /// SHA-256.
    Sha256,
    /// SHA-384.
    Sha384,
    /// SHA-512.
    Sha512,
}

impl Algorithm {
    const ALL: [Self; 6] =
        [Self::None, Self::Crc32c, Self::Sha224, Self::Sha256, Self::Sha384, Self::Sha512];

    fn name(self) -> &'static str {
        match self {
            Self::None => "NONE",
            Self::Crc32c => "CRC32C",
            Self::Sha224 => "SHA224",
            Self::Sha256 => "SHA256",
            Self::Sha384 => "SHA384",
            Self::Sha512 => "SHA512",
        }
    }

    fn output_bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::Crc32c => 4,
            Self::Sha224 => 28,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self> {
        let is_named = |algorithm: &Self| algorithm.name().eq_ignore_ascii_case(text);
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            invalid!("checksum algorithm {} is not one of {known}", quoted(text))
        })
    }
}

/// The checksum of one file. It displays as in a manifest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Checksum {
    /// A CRC-32C as a number, so that those of neighbouring chunks can be combined.
    Crc32c(u32),
    /// A SHA-2 digest and which kind it is.
    Sha(Algorithm, Box<[u8]>),
}

impl Checksum {
    /// The algorithm that made this checksum.
    pub fn algorithm(&self) -> Algorithm {
        match self {
            Self::Crc32c(_) => Algorithm::Crc32c,
            Self::Sha(algorithm, _) => *algorithm,
        }
    }

    /// Reads a manifest's hex, which is empty for [`Algorithm::None`].
    pub(crate) fn from_hex(algorithm: Algorithm, text: &[u8]) -> Result<Option<Self>> {
        let mut longest = [0; 64];
        let bytes = &mut longest[..algorithm.output_bytes()];
        hex::decode_to_slice(text, bytes).map_err(|_| {
            let digits = 2 * algorithm.output_bytes();
            invalid!("checksum {} is not the {digits} hex digits of {algorithm}", quoted(text))
        })?;
        Ok(match algorithm {
            Algorithm::None => None,
            Algorithm::Crc32c => Some(Self::Crc32c(u32_at(bytes, 0))),
            _ => Some(Self::Sha(algorithm, Box::from(&*bytes))),
        })
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // PostgreSQL prints the CRC's bytes as they lie in memory.
            Self::Crc32c(crc) => write!(formatter, "{:08x}", crc.swap_bytes()),
            Self::Sha(_, digest) => formatter.write_str(&hex::encode(digest)),
        }
    }
}

/// Computes a [`Checksum`] over bytes given in order.
#[derive(Clone, Debug)]
pub struct Hasher(HasherState);

#[derive(Clone, Debug)]
enum HasherState {
    None,
    Crc32c(u32),
    Sha224(Sha224),
    Sha256(Sha256),
    Sha384(Sha384),
    Sha512(Sha512),
}

impl Hasher {
    /// Starts with no bytes seen.
    pub fn new(algorithm: Algorithm) -> Self {
        Self(match algorithm {
            Algorithm::None => HasherState::None,
            Algorithm::Crc32c => HasherState::Crc32c(0),
            Algorithm::Sha224 => HasherState::Sha224(Sha224::new()),
            Algorithm::Sha256 => HasherState::Sha256(Sha256::new()),
            Algorithm::Sha384 => HasherState::Sha384(Sha384::new()),
            Algorithm::Sha512 => HasherState::Sha512(Sha512::new()),
        })
    }

    /// Takes the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            HasherState::None => {}
            HasherState::Crc32c(crc) => *crc = crc32c::crc32c_append(*crc, bytes),
            HasherState::Sha224(state) => state.update(bytes),
            HasherState::Sha256(state) => state.update(bytes),
            HasherState::Sha384(state) => state.update(bytes),
            HasherState::Sha512(state) => state.update(bytes),
        }
    }

    /// Returns the checksum, or nothing for [`Algorithm::None`].
    pub fn finish(self) -> Option<Checksum> {
        let sha = |algorithm, digest: &[u8]| Some(Checksum::Sha(algorithm, digest.into()));
        match self.0 {
            HasherState::None => None,
            HasherState::Crc32c(crc) => Some(Checksum::Crc32c(crc)),
            HasherState::Sha224(state) => sha(Algorithm::Sha224, &state.finalize()),
            HasherState::Sha256(state) => sha(Algorithm::Sha256, &state.finalize()),
            HasherState::Sha384(state) => sha(Algorithm::Sha384, &state.finalize()),
            HasherState::Sha512(state) => sha(Algorithm::Sha512, &state.finalize()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_refused;

    fn of(algorithm: Algorithm, bytes: &[u8]) -> Option<Checksum> {
        let mut hasher = Hasher::new(algorithm);
        bytes.chunks(2).for_each(|chunk| hasher.update(chunk));
        hasher.finish()
    }

    #[test]
    fn a_crc_is_written_with_its_low_byte_first() {
        assert_eq!(of(Algorithm::Crc32c, b"18\n"), Some(Checksum::Crc32c(0xE27B_4E99)));
        assert_eq!(Checksum::Crc32c(0xE27B_4E99).to_string(), "994e7be2");
        assert_eq!(of(Algorithm::Crc32c, b"").unwrap().to_string(), "00000000");
    }

    #[test]
    fn digests_match_the_published_vectors() {
        for (name, start) in [
            ("sha224", "23097d22"),
            ("Sha256", "ba7816bf"),
            ("SHA384", "cb00753f"),
            ("sha512", "ddaf35a1"),
        ] {
            let text = of(name.parse().unwrap(), b"abc").unwrap().to_string();
            assert!(text.starts_with(start), "{name}: {text}");
        }
    }

    #[test]
    fn every_algorithm_round_trips() {
        for algorithm in Algorithm::ALL {
            assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
            let checksum = of(algorithm, b"abc");
            let text = checksum.as_ref().map(Checksum::to_string).unwrap_or_default();
            assert_eq!(Checksum::from_hex(algorithm, text.as_bytes()), Ok(checksum));
        }
        assert_refused("md5".parse::<Algorithm>(), "not one of NONE, CRC32C");
    }
}

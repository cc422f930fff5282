//! The one error type of the format modules.

/// Bytes or text that do not follow the format they are meant to have.
///
/// The message says what is wrong; the caller adds where the input came from.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct FormatError(pub(crate) String);

pub(crate) type Result<T, E = FormatError> = std::result::Result<T, E>;

/// Builds a [`FormatError`] from `format!` arguments.
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::error::FormatError(format!($($message)+))
    };
}

/// Returns a [`FormatError`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {invalid, require};

/// Shows input in a message: short, on one line and without control characters.
pub(crate) fn quoted(input: impl AsRef<[u8]>) -> String {
    const SHOWN_BYTES_MAX: usize = 120;
    let input = input.as_ref();
    let shown = &input[..input.len().min(SHOWN_BYTES_MAX)];
    let ellipsis = if shown.len() < input.len() { "..." } else { "" };
    format!("{:?}{ellipsis}", String::from_utf8_lossy(shown))
}

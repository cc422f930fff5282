//! Telling the path of an object from that of a file.

use std::path::Path;

pub const SCHEME: &str = "s3:";

/// Whether `path` names an object or a prefix, rather than a file.
pub fn is_object(path: &Path) -> bool {
    let rest = path.as_os_str().as_encoded_bytes().strip_prefix(SCHEME.as_bytes());
    rest.is_some_and(|rest| rest.starts_with(b"//"))
}

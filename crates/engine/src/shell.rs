//! Words for a shell command.

/// One word for the shell.
pub fn quoted(word: &[u8]) -> Vec<u8> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-:+".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) {
        return word.into();
    }
    let parts: Vec<_> = word.split(|byte| *byte == b'\'').collect();
    [b"'", &parts.join(&b"'\\''"[..])[..], b"'"].concat()
}

/// The same, in a command whose placeholders the server replaces.
pub fn quoted_for_server(word: &[u8]) -> Vec<u8> {
    quoted(word).split(|byte| *byte == b'%').collect::<Vec<_>>().join(&b"%%"[..])
}

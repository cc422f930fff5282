//! `wal-push` and `wal-get`, when they are killed, squeezed, or meet what they do not know.

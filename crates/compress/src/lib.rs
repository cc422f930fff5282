//! Compression in independent frames, for pbackup.

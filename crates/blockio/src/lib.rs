//! File I/O for pbackup: direct writes, shared blocks, checksums and durability.

//! The tar format: the archives of `pg_basebackup -Ft`.

mod archives;
pub mod read;
mod scan;
pub mod write;

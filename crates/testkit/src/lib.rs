//! Real PostgreSQL servers for pbackup's tests.

//! PostgreSQL's backup formats and wire protocol, for pbackup.

//! Fast, parallel physical backups for PostgreSQL.

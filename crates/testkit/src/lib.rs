//! Real PostgreSQL servers for pbackup's tests.
//!
//! A [`Postgres`] is an installation, a [`Cluster`] is a private server made from one, and a
//! [`Scratch`] is a directory that both the test and the server can use. Everything is
//! synchronous and panics on failure, with the server's log where there is one.
//!
//! ```no_run
//! use pbackup_testkit::{Cluster, Postgres};
//!
//! for postgres in Postgres::all() {
//!     let cluster = Cluster::new(&postgres);
//!     cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 1000) AS n; VACUUM t");
//!     assert_eq!(cluster.standby().contents(), cluster.contents());
//! }
//! ```

mod base_backup;
mod builder;
mod cluster;
mod deadline;
mod installation;
mod load;
mod process;
mod scratch;
mod sql;

pub use builder::ClusterBuilder;
pub use cluster::Cluster;
pub use deadline::Deadline;
pub use installation::Postgres;
pub use load::Load;
pub use process::{
    PATIENCE, as_server_user, give_to_server_user, has_fuse, is_root, is_slow_run, run, skip,
    wait_until,
};
pub use scratch::Scratch;

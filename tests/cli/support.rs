//! What the tests share.

mod cache;
#[path = "../parsers/craft.rs"]
pub mod craft;
mod files;
mod fuse;
mod lab;
mod miniature;
mod mount;
mod object_store;
mod proxy;
mod receiver;
mod service;
mod site;
mod stores;
mod stripes;
mod way;

pub use cache::Cache;
pub use files::{Tree, flip, noise, sample_tree};
pub use fuse::{Mounted, mounts_below, with_fuse_for_all};
pub use lab::{Lab, Run, Runner, once};
pub use miniature::{Scenario, unpack, unpack_stored};
pub use mount::Mount;
pub use object_store::{ObjectStore, signed_request};
pub use proxy::{Fault, Proxy};
pub use receiver::Receiver;
pub use service::{Service, free_port, program};
pub use site::{Site, link_program};
pub use stores::{Azurite, Kind, SshServer, Store};
pub use stripes::{dying_after, failing_with, files_like, margin, outputs};
use testkit::Cluster;
pub use testkit::{has_fuse, wait_until};
pub use way::Way;

/// Enough rows for a table of several pieces, with an index and a visibility map.
pub fn fill(cluster: &Cluster) {
    cluster.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int, pad text) WITH (autovacuum_enabled = off);
         INSERT INTO t SELECT g, 0, repeat(md5(g::text), 4) FROM generate_series(1, 40000) g;
         VACUUM (FREEZE) t; CHECKPOINT",
    );
}

/// Changes a few scattered blocks of `fill`'s table, and adds some.
pub fn touch(cluster: &Cluster) {
    cluster.sql(
        "UPDATE t SET n = n + 1 WHERE id % 1000 = (SELECT count(*) % 997 FROM t);
         INSERT INTO t SELECT max + g, 0, 'new' FROM (SELECT max(id) FROM t) m, generate_series(1, 301) g",
    );
}

/// The first file of a table, relative to the data directory.
pub fn file_of(cluster: &Cluster, table: &str) -> String {
    cluster.sql(&format!("SELECT pg_relation_filepath('{table}')"))
}

/// Those of PBACKUP_TEST_SEEDS, or a few.
pub fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("PBACKUP_TEST_SEEDS").unwrap_or("0..4".into());
    let (first, end) = seeds.split_once("..").expect("PBACKUP_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

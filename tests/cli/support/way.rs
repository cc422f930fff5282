//! The two ways to take a backup of a running server.

use blockio::{Call, Hook, Operation};
use testkit::Cluster;

use super::{Lab, once};

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Local,
    Remote,
}

impl Way {
    pub const BOTH: [Self; 2] = [Self::Local, Self::Remote];

    pub fn line(self, cluster: &Cluster, flags: &str) -> String {
        let (socket, port) = (cluster.socket_dir().display(), cluster.port());
        match self {
            Self::Local => Lab::take_line(cluster, flags),
            Self::Remote => format!("take -h {socket} -p {port} -U postgres -w {flags}"),
        }
    }

    /// Runs `action` after the checkpoint, while most files are still to be read.
    pub fn midway(self, action: impl Fn() + Send + Sync) -> impl Hook {
        let is_due = move |call: &Call<'_>| match self {
            Self::Local => {
                call.operation == Operation::Open && call.path.ends_with("base/1/PG_VERSION")
            }
            Self::Remote => call.operation == Operation::Write,
        };
        once(is_due, action)
    }
}

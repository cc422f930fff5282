//! SeaweedFS on loopback, with dummy keys and one bucket, `s3://bucket`.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread::sleep;
use std::time::Duration;

use testkit::Scratch;

const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy-secret")];

pub struct ObjectStore {
    pub port: u16,
    server: Child,
    scratch: Scratch,
}

/// Below the range that the kernel hands out, so that no connection takes it meanwhile. None is
/// given twice, since its server may not be listening yet.
fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..19_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

impl ObjectStore {
    pub fn start() -> Option<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let Some(program) = std::env::split_paths(&path)
            .map(|folder| folder.join("weed"))
            .find(|path| path.exists())
        else {
            testkit::skip("needs SeaweedFS");
            return None;
        };
        let (scratch, port, mut command) = (Scratch::new(), free_port(), Command::new(program));
        command.args("server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0".split(' '));
        command.args("-master.raftHashicorp -master.electionTimeout=1s -master.volumeSizeLimitMB=512 -volume.max=64 -volume.minFreeSpace=0".split(' '));
        for part in ["master", "volume", "filer", "s3"] {
            command.arg(format!("-{part}.port={}", if part == "s3" { port } else { free_port() }));
            command.arg(format!("-{part}.port.grpc={}", free_port()));
        }
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        let log = fs::File::create(scratch.join("log")).unwrap();
        command.env_clear().envs(KEYS).current_dir(&scratch).stdout(Stdio::null()).stderr(log);
        let store = Self { port, server: command.spawn().unwrap(), scratch };
        let is_up = (0..1200).any(|_| {
            sleep(Duration::from_millis(100));
            store.request("PUT", "");
            store.request("PUT", "/ready").is_some()
        });
        assert!(is_up, "{}", fs::read_to_string(store.scratch.join("log")).unwrap());
        Some(store)
    }

    /// What makes pbackup use a store, or a proxy, on `port`.
    pub fn environment(port: u16) -> Vec<(&'static str, String)> {
        let endpoint = ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}"));
        KEYS.map(|(name, value)| (name, value.into())).into_iter().chain([endpoint]).collect()
    }

    /// With a client other than ours. `rest` follows the bucket in the URL.
    pub fn request(&self, method: &str, rest: &str) -> Option<String> {
        let mut curl = Command::new("curl");
        curl.args(["-qsf", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "-X", method]);
        curl.args([
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-u",
            &format!("{}:{}", KEYS[0].1, KEYS[1].1),
        ]);
        let output =
            curl.arg(format!("http://127.0.0.1:{}/bucket{rest}", self.port)).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
    }

    /// The keys that start with `prefix`.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing = self.request("GET", &format!("?list-type=2&prefix={prefix}")).unwrap();
        let keys = listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap());
        keys.filter(|key| !key.ends_with('/')).map(Into::into).collect()
    }

    pub fn open_uploads(&self) -> usize {
        self.request("GET", "?uploads=").unwrap().matches("<UploadId>").count()
    }
}

impl Drop for ObjectStore {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).unwrap();
    }
}

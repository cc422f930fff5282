//! SeaweedFS on loopback, with dummy keys and one bucket, `s3://bucket`.

use std::process::Command;

use testkit::Scratch;

use super::service::{Service, elements, free_port, program, signed_request};

const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy-secret")];

pub struct ObjectStore {
    pub port: u16,
    _service: Service,
}

impl ObjectStore {
    pub fn start() -> Option<Self> {
        let (port, mut command) = (free_port(), Command::new(program("weed")?));
        command.args("server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0".split(' '));
        command.args("-master.raftHashicorp -master.electionTimeout=1s -master.volumeSizeLimitMB=512 -volume.max=64 -volume.minFreeSpace=0".split(' '));
        for part in ["master", "volume", "filer", "s3"] {
            command.arg(format!("-{part}.port={}", if part == "s3" { port } else { free_port() }));
            command.arg(format!("-{part}.port.grpc={}", free_port()));
        }
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        let service = Service::start(Scratch::new(), command.env_clear().envs(KEYS), || {
            signed_request(port, "PUT", "/bucket", &[]);
            signed_request(port, "PUT", "/bucket/ready", &[]).is_some()
        });
        Some(Self { port, _service: service })
    }

    /// What makes pbackup use a store, or a proxy, on `port`.
    pub fn environment(port: u16) -> Vec<(&'static str, String)> {
        let endpoint = ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}"));
        KEYS.map(|(name, value)| (name, value.into())).into_iter().chain([endpoint]).collect()
    }

    /// With a client other than ours. `rest` follows the bucket in the URL.
    pub fn request(&self, method: &str, rest: &str) -> Option<String> {
        signed_request(self.port, method, &format!("/bucket{rest}"), &[])
    }

    /// The keys that start with `prefix`.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing = self.request("GET", &format!("?list-type=2&prefix={prefix}")).unwrap();
        elements(&listing, "Key").into_iter().filter(|key| !key.ends_with('/')).collect()
    }

    pub fn length(&self, key: &str) -> usize {
        let listing =
            self.request("GET", &format!("?list-type=2&prefix={}", key.replace('/', "%2F")));
        elements(&listing.unwrap(), "Size")[0].parse().unwrap()
    }

    pub fn upload(&self, key: &str, file: &std::path::Path) {
        signed_request(
            self.port,
            "PUT",
            &format!("/bucket/{key}"),
            &["-T", file.to_str().unwrap()],
        )
        .unwrap();
    }

    pub fn open_uploads(&self) -> usize {
        self.request("GET", "?uploads=").unwrap().matches("<UploadId>").count()
    }
}

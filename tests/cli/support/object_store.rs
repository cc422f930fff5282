//! MinIO on loopback, with dummy keys that may do all.
//!
//! It has the buckets `bucket`, and `locked` with Object Lock.

use std::process::Command;

use testkit::{Scratch, run};

use super::service::{Service, curl, free_port, program};

const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy-secret")];

pub struct ObjectStore {
    pub port: u16,
    _service: Service,
}

impl ObjectStore {
    pub fn start() -> Option<Self> {
        Self::with_certificates(Scratch::new(), "http")
    }

    /// With `https`, `scratch` has `certs/public.crt` and `certs/private.key`.
    pub fn with_certificates(scratch: Scratch, scheme: &str) -> Option<Self> {
        let (port, mut command) = (free_port(), Command::new(program("minio")?));
        command.args(["server", "data", "--quiet", "--certs-dir", "certs", "--address"]);
        command.arg(format!("127.0.0.1:{port}")).env_clear().env("HOME", scratch.path());
        command.envs([("MINIO_ROOT_USER", "dummy"), ("MINIO_ROOT_PASSWORD", "dummy-secret")]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        command.env("MINIO_SITE_REGION", "us-east-1");
        let create = |bucket: &str, header: &str| {
            let url = format!("{scheme}://127.0.0.1:{port}/{bucket}");
            signed_request("PUT", &url, &["--insecure", "-H", header]).is_some()
        };
        let service = Service::start(scratch, &mut command, || create("bucket", "accept: */*"));
        assert!(create("locked", "x-amz-bucket-object-lock-enabled: true"));
        Some(Self { port, _service: service })
    }

    /// A second opinion on what S3 is. It has only `bucket`.
    pub fn seaweedfs() -> Option<Self> {
        let (port, mut command) = (free_port(), Command::new(program("weed")?));
        command.args("server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0".split(' '));
        command.args("-master.raftHashicorp -master.electionTimeout=1s -master.volumeSizeLimitMB=512 -volume.max=64 -volume.minFreeSpace=0".split(' '));
        for part in ["master", "volume", "filer", "s3"] {
            command.arg(format!("-{part}.port={}", if part == "s3" { port } else { free_port() }));
            command.arg(format!("-{part}.port.grpc={}", free_port()));
        }
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        let service = Service::start(Scratch::new(), command.env_clear().envs(KEYS), || {
            let bucket = format!("http://127.0.0.1:{port}/bucket");
            signed_request("PUT", &bucket, &[]);
            signed_request("PUT", &format!("{bucket}/ready"), &[]).is_some()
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
        self.request_at(method, &format!("/bucket{rest}"), &[])
    }

    /// The same for any `path`, with `more` arguments for curl.
    pub fn request_at(&self, method: &str, path: &str, more: &[&str]) -> Option<String> {
        signed_request(method, &format!("http://127.0.0.1:{}{path}", self.port), more)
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
        self.request_at("PUT", &format!("/bucket/{key}"), &["-T", file.to_str().unwrap()]).unwrap();
    }

    pub fn open_uploads(&self) -> usize {
        self.request("GET", "?uploads=").unwrap().matches("<UploadId>").count()
    }

    /// With the checksum that a request about a lock needs.
    pub fn put(&self, rest: &str, body: &str) {
        let script = "printf %s \"$0\" | openssl md5 -binary | base64";
        let md5 =
            format!("content-md5: {}", run(Command::new("sh").args(["-c", script, body])).trim());
        self.request_at("PUT", rest, &["-H", &md5, "--data-binary", body]).unwrap();
    }

    /// From now on, all that is written to `locked` is locked for a day.
    pub fn lock_by_default(&self) {
        self.put(
            "/locked?object-lock=",
            "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
             <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>",
        );
    }

    /// The environment for temporary keys that have only the rights of `policy`.
    pub fn limited_to(&self, policy: &str) -> Vec<(&'static str, String)> {
        let mut curl = curl();
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:sts", "-u", "dummy:dummy-secret"]);
        curl.args(["-d", "Action=AssumeRole&Version=2011-06-15", "--data-urlencode"]);
        let policy: String = policy.split_whitespace().collect();
        let answer = run(curl
            .arg(format!("Policy={policy}"))
            .arg(format!("http://127.0.0.1:{}/", self.port)));
        let names = [
            ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
            ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
            ("AWS_SESSION_TOKEN", "SessionToken"),
        ];
        let keys = names.map(|(name, element)| (name, elements(&answer, element).remove(0)));
        Self::environment(self.port).into_iter().chain(keys).collect()
    }

    /// The key and the id of each entry of this `kind` in the history of `locked`.
    pub fn versions(&self, kind: &str) -> Vec<(String, String)> {
        let listing = self.request_at("GET", "/locked?versions=", &[]).unwrap();
        assert!(listing.contains("<IsTruncated>false"));
        let entry = |entry: String| {
            (elements(&entry, "Key").remove(0), elements(&entry, "VersionId").remove(0))
        };
        elements(&listing, kind).into_iter().map(entry).collect()
    }

    /// When the retention of an object of `locked` ends, if it has one.
    pub fn locked_until(&self, key: &str) -> Option<jiff::Timestamp> {
        let answer = self.request_at("GET", &format!("/locked/{key}?retention="), &[])?;
        Some(elements(&answer, "RetainUntilDate").first()?.parse().unwrap())
    }
}

/// Gives the answer if the request has succeeded.
pub fn signed_request(method: &str, url: &str, more: &[&str]) -> Option<String> {
    let mut curl = curl();
    curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "dummy:dummy-secret", "-X", method]);
    curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
    let output = curl.args(more).arg(url).output().unwrap();
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

/// The text of each element called `name`.
fn elements(xml: &str, name: &str) -> Vec<String> {
    let (start, end) = (format!("<{name}>"), format!("</{name}>"));
    xml.split(&start).skip(1).map(|rest| rest.split(&end).next().unwrap().into()).collect()
}

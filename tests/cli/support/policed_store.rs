//! MinIO on loopback, for what SeaweedFS does not enforce: policies, regions and Object Lock.
//!
//! It has the buckets `bucket`, and `locked` with Object Lock. The keys of `ObjectStore` may do all.

use std::process::Command;

use testkit::{Scratch, run};

use super::ObjectStore;
use super::service::{Service, elements, free_port, program, signed_request};

pub struct PolicedStore {
    pub port: u16,
    _service: Service,
}

impl PolicedStore {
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
            let mut curl = Command::new("curl");
            curl.args(
                "-qskf --noproxy * --aws-sigv4 aws:amz:us-east-1:s3 -u dummy:dummy-secret -X PUT"
                    .split(' '),
            );
            curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-H", header, &url]);
            curl.output().unwrap().status.success()
        };
        let service = Service::start(scratch, &mut command, || create("bucket", "accept: */*"));
        assert!(create("locked", "x-amz-bucket-object-lock-enabled: true"));
        Some(Self { port, _service: service })
    }

    pub fn request(&self, method: &str, rest: &str, more: &[&str]) -> Option<String> {
        signed_request(self.port, method, rest, more)
    }

    /// With the checksum that a request about a lock needs.
    pub fn put(&self, rest: &str, body: &str) {
        let script = "printf %s \"$0\" | openssl md5 -binary | base64";
        let md5 =
            format!("content-md5: {}", run(Command::new("sh").args(["-c", script, body])).trim());
        self.request("PUT", rest, &["-H", &md5, "--data-binary", body]).unwrap();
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
        let mut curl = Command::new("curl");
        curl.args(
            "-qsf --noproxy * --aws-sigv4 aws:amz:us-east-1:sts -u dummy:dummy-secret".split(' '),
        );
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
        ObjectStore::environment(self.port).into_iter().chain(keys).collect()
    }

    /// The key and the id of each entry of this `kind` in the history of `locked`.
    pub fn versions(&self, kind: &str) -> Vec<(String, String)> {
        let listing = self.request("GET", "/locked?versions=", &[]).unwrap();
        assert!(listing.contains("<IsTruncated>false"));
        let entry = |entry: String| {
            (elements(&entry, "Key").remove(0), elements(&entry, "VersionId").remove(0))
        };
        elements(&listing, kind).into_iter().map(entry).collect()
    }

    /// When the retention of an object of `locked` ends, if it has one.
    pub fn locked_until(&self, key: &str) -> Option<jiff::Timestamp> {
        let answer = self.request("GET", &format!("/locked/{key}?retention="), &[])?;
        Some(elements(&answer, "RetainUntilDate").first()?.parse().unwrap())
    }
}

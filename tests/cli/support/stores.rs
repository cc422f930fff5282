//! Azurite and OpenSSH's server on loopback, and any kind of remote storage behind one face.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::{Scratch, as_server_user, give_to_server_user, run};

use super::ObjectStore;
use super::service::{Service, curl, free_port, program};

/// "dummy-secret".
const AZURE_KEY: &str = "ZHVtbXktc2VjcmV0";
const AZURE_VERSION: &str = "2021-12-02";

/// With the account `account`, and its container `az://container`.
pub struct Azurite {
    pub port: u16,
    _service: Service,
}

/// What the account's key makes of `text`.
fn azure_signature(text: &str) -> String {
    let script = "printf %s \"$0\" | openssl dgst -sha256 -hmac dummy-secret -binary | base64";
    run(Command::new("sh").args(["-c", script, text])).trim().into()
}

impl Azurite {
    pub fn start() -> Option<Self> {
        let (port, mut command) = (free_port(), Command::new(program("azurite-blob")?));
        command.args(
            "--silent --disableTelemetry --location . --blobHost 127.0.0.1 --blobPort".split(' '),
        );
        command.arg(port.to_string()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("AZURITE_ACCOUNTS", format!("account:{AZURE_KEY}"));
        let url = format!(
            "http://127.0.0.1:{port}/account/container?restype=container&{}",
            Self::token("rwdlc")
        );
        let service = Service::start(Scratch::new(), &mut command, || {
            curl().args(["-X", "PUT", &url]).output().unwrap().status.success()
        });
        Some(Self { port, _service: service })
    }

    /// A shared access signature with these rights.
    pub fn token(rights: &str) -> String {
        let end = "2100-01-01T00:00:00Z";
        let signature =
            azure_signature(&format!("account\n{rights}\nb\nco\n\n{end}\n\n\n{AZURE_VERSION}\n\n"));
        let signature = signature.replace('+', "%2B").replace('/', "%2F").replace('=', "%3D");
        format!(
            "sv={AZURE_VERSION}&ss=b&srt=co&sp={rights}&se={}&sig={signature}",
            end.replace(':', "%3A")
        )
    }

    /// For Azurite, or a proxy, on `port`.
    pub fn connection_string(port: u16) -> String {
        format!(
            "DefaultEndpointsProtocol=http;AccountName=account;AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:{port}/account;"
        )
    }
}

/// It runs as the servers' user, and lets only that one in.
pub struct SshServer {
    pub port: u16,
    pub service: Service,
}

impl SshServer {
    /// `flags` are for its `internal-sftp`.
    pub fn start(flags: &str) -> Option<Self> {
        let (sshd, port, scratch) = (program("sshd")?, free_port(), Scratch::new());
        for key in ["host", "user"] {
            run(Command::new("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(scratch.join(key)));
        }
        let home = scratch.path().display();
        let mut config = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\nPidFile none\n\
             StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nMaxStartups 100\n\
             Subsystem sftp internal-sftp {flags}\n"
        );
        // Later versions have their parts beside an unpacked server, and punish a lost connection.
        for (name, more) in [("Session", "PerSourcePenalties no\n"), ("Auth", "")] {
            let part = sshd.with_file_name(format!("../lib/openssh/sshd-{}", name.to_lowercase()));
            config.extend(
                part.exists().then(|| format!("Sshd{name}Path {}\n{more}", part.display())),
            );
        }
        fs::write(scratch.join("config"), config).unwrap();
        fs::write(
            scratch.join("known"),
            format!("server {}", fs::read_to_string(scratch.join("host.pub")).unwrap()),
        )
        .unwrap();
        fs::create_dir(scratch.join("files")).unwrap();
        give_to_server_user(scratch.path());
        let mut command = as_server_user(sshd);
        command.args(["-D", "-e", "-f"]).arg(scratch.join("config"));
        let service = Service::start(scratch, &mut command, || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Some(Self { port, service })
    }

    /// A directory for the test, as this host sees it.
    pub fn directory(&self) -> PathBuf {
        self.service.scratch.join("files")
    }

    pub fn address(directory: &Path) -> String {
        format!("sftp://server{}", directory.display())
    }

    /// A configuration in which `server` is this one, or a proxy, on `port`. `first` wins over the rest.
    pub fn config(&self, port: u16, first: &str) -> PathBuf {
        let (scratch, user) = (&self.service.scratch, run(as_server_user("id").arg("-un")));
        let (path, home) =
            (scratch.join(format!("config-{:x}", fastrand::u32(..))), scratch.path().display());
        let text = format!(
            "{first}\nHostName 127.0.0.1\nPort {port}\nUser {user}\nHostKeyAlias server\nUserKnownHostsFile {home}/known\n\
             GlobalKnownHostsFile none\nIdentitiesOnly yes\nKexAlgorithms curve25519-sha256\n"
        );
        let key = if first.contains("IdentityFile") {
            String::new()
        } else {
            format!("IdentityFile {home}/user\n")
        };
        fs::write(&path, text + &key).unwrap();
        path
    }

    pub fn environment(&self, port: u16, first: &str) -> Vec<(&'static str, String)> {
        let settings = format!("sftp://server,ssh-config={}", self.config(port, first).display());
        vec![("PATH", "/usr/bin:/bin".into()), ("PBACKUP_STORAGE", settings)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    S3,
    Azure,
    Sftp,
}

pub enum Store {
    S3(ObjectStore),
    Azure(Azurite),
    Sftp(SshServer),
}

impl Store {
    pub fn start(kind: Kind) -> Option<Self> {
        match kind {
            Kind::S3 => ObjectStore::start().map(Self::S3),
            Kind::Azure => Azurite::start().map(Self::Azure),
            Kind::Sftp => SshServer::start("").map(Self::Sftp),
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::S3(ObjectStore { port, .. })
            | Self::Azure(Azurite { port, .. })
            | Self::Sftp(SshServer { port, .. }) => *port,
        }
    }

    /// An address below which the test may write.
    pub fn root(&self) -> String {
        match self {
            Self::S3(_) => "s3://bucket".into(),
            Self::Azure(_) => "az://container".into(),
            Self::Sftp(server) => SshServer::address(&server.directory()),
        }
    }

    /// What makes pbackup use it, or a proxy, on `port`.
    pub fn environment(&self, port: u16) -> Vec<(&'static str, String)> {
        match self {
            Self::S3(_) => ObjectStore::environment(port),
            Self::Azure(_) => {
                vec![("AZURE_STORAGE_CONNECTION_STRING", Azurite::connection_string(port))]
            }
            Self::Sftp(server) => server.environment(port, ""),
        }
    }
}

//! Certificates from `openssl`, made the way that PostgreSQL's manual shows.

use std::fs;
use std::process::Command;

use testkit::{Cluster, Scratch, as_server_user, run};

use crate::write_private;

pub const EC: &str = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1";
pub const AUTHORITY: &str = "basicConstraints=critical,CA:TRUE";

/// A directory of `NAME.crt` and `NAME.key`.
pub struct Certificates(Scratch);

impl Certificates {
    pub fn new() -> Option<Self> {
        if Command::new("openssl").arg("version").output().is_err() {
            testkit::skip("needs openssl");
            return None;
        }
        Some(Self(Scratch::new()))
    }

    pub fn path(&self, file: &str) -> String {
        self.0.join(file).display().to_string()
    }

    pub fn openssl(&self, arguments: &str) {
        let mut openssl = as_server_user("openssl");
        openssl.args(arguments.split_whitespace()).current_dir(&self.0);
        run(&mut openssl);
    }

    pub fn self_signed(&self, name: &str, common_name: &str, key: &str) {
        self.openssl(&format!(
            "req -x509 -nodes {key} -subj /CN={common_name} -keyout {name}.key -out {name}.crt"
        ));
    }

    /// Without `extensions`, OpenSSL before 3.2 makes a certificate of version 1.
    /// The file also gets the issuer's chain.
    pub fn issue(&self, name: &str, common_name: &str, issuer: &str, extensions: &str) {
        self.openssl(&format!(
            "req -new -nodes {EC} -subj /CN={common_name} -keyout {name}.key -out csr"
        ));
        write_private(&self.0.join("extensions"), extensions);
        let extra = if extensions.is_empty() { "" } else { "-extfile extensions" };
        self.openssl(&format!(
            "x509 -req -in csr -CA {issuer}.crt -CAkey {issuer}.key -CAcreateserial {extra} -out {name}.crt"
        ));
        let chain = [name, issuer].map(|name| fs::read(self.path(&format!("{name}.crt"))).unwrap());
        write_private(&self.0.join(format!("{name}.crt")), chain.concat());
    }

    /// Runs `openssl ca` as `issuer`, which remembers what has been revoked.
    pub fn as_authority(&self, issuer: &str, arguments: &str) {
        if !self.0.join("index").exists() {
            write_private(&self.0.join("index"), "");
            write_private(&self.0.join("serial"), "01\n");
            let config = "[ca]\ndefault_ca=d\n[d]\ndatabase=index\nserial=serial\nnew_certs_dir=.\n\
                          default_md=sha256\ndefault_crl_days=9\npolicy=p\n[p]\ncommonName=supplied\n";
            write_private(&self.0.join("ca.conf"), config);
        }
        self.openssl(&format!(
            "ca -batch -config ca.conf -cert {issuer}.crt -keyfile {issuer}.key {arguments}"
        ));
    }

    pub fn serve(&self, name: &str, cluster: &Cluster) {
        cluster.set("ssl", "on");
        cluster.set("ssl_cert_file", self.path(&format!("{name}.crt")));
        cluster.set("ssl_key_file", self.path(&format!("{name}.key")));
        cluster.reload();
    }
}

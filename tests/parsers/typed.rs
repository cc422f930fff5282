//! What people type.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use compress::{Encoder, Spec};
use postgres::connection::{Defaults, Options, Settings};

use crate::{Target, accepted, scratch};

/// The input is a connection string, a service file and a password file, with NUL between them.
/// Nothing connects.
pub const SETTINGS: Target = Target {
    name: "settings",
    seeds: || {
        let files =
            "\0# a\r\n[s]\r\nhost=h\nport=1\nsslmode=require\n[t]\0# a\nh:1:*:u:a\\:b\r\n*:*:*:*:c";
        let strings = [
            "service=s user = 'u' options='a \\'b' connect_timeout=3 require_auth=md5,none",
            "postgresql://u:p%40@[::1]:7,b/d?service=s&ssl=true&keepalives_idle=9",
            "hostaddr=::1,127.0.0.1 port=1,2 target_session_attrs=any",
        ];
        strings.map(|string| [string, files].concat().into()).into()
    },
    check: settings,
};

fn settings(input: &[u8]) -> bool {
    // That keyword would have any file on the machine read.
    if input.windows(8).any(|word| word == b"passfile") {
        return false;
    }
    let (home, mut parts) = (scratch(), input.splitn(3, |byte| *byte == 0));
    let dbname = parts.next().map(|text| String::from_utf8_lossy(text).into_owned());
    for (name, contents) in [".pg_service.conf", ".pgpass"].into_iter().zip(parts) {
        fs::write(home.path().join(name), contents).unwrap();
        fs::set_permissions(home.path().join(name), Permissions::from_mode(0o600)).unwrap();
    }
    let environment = |name: &str| match name {
        "HOME" | "PGSYSCONFDIR" => Some(home.path().into()),
        "PGUSER" => Some("u".into()),
        _ => None,
    };
    let options = Options { dbname, ..Options::default() };
    let Some(settings) =
        accepted(Settings::resolve_with(&options, &Defaults::default(), environment))
    else {
        return false;
    };
    let shown = settings.to_string() + &settings.warnings().concat();
    assert!(!shown.is_empty() && !shown.contains(char::is_control), "{shown:?}");
    true
}

/// The input is the value of `--compress`.
pub const SPEC: Target = Target {
    name: "spec",
    seeds: || {
        ["client-zstd:level=-3, workers=2,long=on", "LZ4:9", "gzip:1", "none", "4"]
            .map(Vec::from)
            .into()
    },
    check: spec,
};

fn spec(text: &[u8]) -> bool {
    let Some(spec) = accepted(String::from_utf8_lossy(text).parse::<Spec>()) else { return false };
    let again: Spec = spec.to_string().parse().unwrap();
    // The level of lz4 has no effect, and is not printed.
    assert!(
        again == spec
            || again.codec() == compress::Codec::Lz4 && spec.encoding() == again.encoding()
    );
    Encoder::new(spec).unwrap();
    true
}

//! The rules that need no server. The integration tests compare the file formats with `psql`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use proptest::prelude::*;

use super::*;

fn dbname(text: &str) -> Options {
    Options { dbname: Some(text.into()), ..Options::default() }
}

fn resolve(options: &Options, variables: &[(&str, &str)]) -> Result<Settings, SettingsError> {
    let defaults =
        Defaults { host: Some("/default".into()), port: Some(1), dbname: Some("postgres".into()) };
    let fixed = [("HOME", "/nonexistent"), ("PGSYSCONFDIR", "/nonexistent"), ("PGUSER", "me")];
    Settings::resolve_with(options, &defaults, |name| {
        let found = variables.iter().chain(&fixed).find(|pair| pair.0 == name);
        found.map(|pair| pair.1.into())
    })
}

#[test]
fn each_source_outranks_the_next() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("pg_service.conf"), "[s]\nport=3\n").unwrap();
    let mut variables = vec![("PGSYSCONFDIR", directory.path().to_str().unwrap())];
    let mut options = Options::default();
    let port =
        |options: &Options, variables: &[_]| resolve(options, variables).unwrap().servers[0].port;
    assert_eq!(port(&options, &variables), 1);
    variables.push(("PGPORT", "2"));
    assert_eq!(port(&options, &variables), 2);
    variables.push(("PGSERVICE", "s"));
    assert_eq!(port(&options, &variables), 3);
    options.port = Some("4".into());
    assert_eq!(port(&options, &variables), 4);
    options.dbname = Some("port=9 port=5".into());
    assert_eq!(port(&options, &variables), 5);
    options.dbname = Some("postgresql://h/d".into());
    assert_eq!(port(&options, &variables), 4);
}

#[test]
fn servers_are_named_as_they_will_be_tried() {
    for (text, expected) in [
        ("d", r#"socket "/default/.s.PGSQL.1""#),
        ("host=a,b port=7", "a:7, b:7"),
        ("host=a, port=,7", r#"a:1, socket "/default/.s.PGSQL.7""#),
        ("host=a hostaddr=::1", "[::1]:1"),
        ("host=@name", r#"socket "@name/.s.PGSQL.1""#),
        ("postgres://[::1]:7,b/d", "[::1]:7, b:1"),
        ("postgresql://%2Frun:7", r#"socket "/run/.s.PGSQL.7""#),
        ("postgresql://a/d?host=b&user=x@y&", "b:1"),
        ("postgresql:// a : 7 /d? sslmode = disable ", "a:7"),
        ("postgresql:///d?host=%20a ", " a:1"),
    ] {
        assert_eq!(resolve(&dbname(text), &[]).unwrap().to_string(), expected);
    }
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    for (text, expected) in [
        ("Host=a", "unknown connection setting \"Host\""),
        ("postgres://u:p@h?sslmod=x", "unknown connection setting \"sslmod\""),
        ("sslmode=REQUIRE", "sslmode: expected one of disable, allow"),
        ("sslmode=''", "sslmode: expected one of"),
        ("sslmode=require sslrootcert=system", "sslmode: expected verify-full"),
        ("sslmode=verify-full hostaddr=::1", "no name to verify"),
        ("gssencmode=require", "gssencmode is not supported"),
        ("sslcrldir=/x", "sslcrldir is not supported"),
        ("port=65536", "port: expected a number"),
        ("host=a,b,c port=1,2", "one for each host"),
        ("host=a,b hostaddr=::1", "one address for each host"),
        ("connect_timeout=1s", "connect_timeout: expected a whole number"),
        ("keepalives_count=128", "at most 127"),
        ("require_auth=md5,!none", "require_auth: expected"),
        ("ssl_max_protocol_version=TLSv1.1", "at least TLSv1.2"),
        ("service=absent", "no service file defines \"absent\""),
        ("dbname='a", "setting 1 lacks its closing quote"),
    ] {
        let error = resolve(&dbname(text), &[]).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
    let error = resolve(&dbname("d"), &[("PGPORT", "x")]).unwrap_err();
    assert!(error.to_string().contains("port (from PGPORT)"), "{error}");
    resolve(&dbname("gssencmode=prefer sslcompression=0"), &[]).unwrap();
}

#[test]
fn a_file_without_end_is_refused() {
    let error = resolve(&dbname("service=s"), &[("PGSERVICEFILE", "/dev/zero")]).unwrap_err();
    assert!(error.to_string().contains("more than 16777216 bytes"), "{error}");
}

#[test]
fn no_slip_shows_a_password() {
    for text in [
        "password=SECRET",
        "password=a SECRET",
        "password=a SECRET=b",
        "password='SECRET",
        "password='a'SECRET'",
        "host= password=SECRET",
        "Host=a;Password=SECRET",
        "host=a,password=SECRET",
        "sslpassword=SECRET",
        "postgres://u:SECRET@h",
        "postgres://u:SECRET",
        "postgres://u:a@SECRET@h",
        "postgres://u:a@SECRET/b@h",
        "postgres://u:1/SECRET@h",
        "postgres://u:1/a?SECRET=b@h",
        "postgres://u:SECRET%@h",
        "postgres://u:SECRET@[h",
        "postgres://h?password=SECRET@a",
        "postgres://h?password=a&SECRET",
        "postgres://h?password=a&SECRET=b",
        "postgre://u:SECRET@h/d",
        "postgre://u:SECRET@h/d?sslmode=require",
    ] {
        let options = dbname(text);
        let shown = match resolve(&options, &[]) {
            Ok(settings) => format!("{options:?} {settings} {settings:?}"),
            Err(error) => format!("{options:?} {error} {error:?}"),
        };
        assert!(!shown.contains("SECRET"), "{text}: {shown}");
    }
}

#[test]
fn the_password_file_serves_each_server_if_it_is_private() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".pgpass");
    fs::write(&path, "localhost:1:postgres:me:local\n\\:\\:1:*:*:*:six\n").unwrap();
    let resolve_with_mode = |mode| {
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        let variables = [("HOME", home.path().to_str().unwrap())];
        resolve(&dbname("host=,/other,::1"), &variables).unwrap()
    };
    let private = resolve_with_mode(0o600);
    let found: Vec<_> = private.servers.iter().map(|s| private.password_for(s)).collect();
    assert_eq!(found, [Some(&b"local"[..]), None, Some(b"six")]);
    assert!(private.warnings().is_empty());

    let shared = resolve_with_mode(0o640);
    assert_eq!(shared.password_for(&shared.servers[0]), None);
    assert!(shared.warnings()[0].contains("chmod 600"));
}

proptest! {
    #[test]
    fn any_password_survives_each_way_of_writing_it(password in "[^\0\r\n]{1,20}") {
        let escape = |special| password.replace('\\', r"\\").replace(special, &format!("\\{special}"));
        let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
        for text in [format!("password='{}'", escape('\'')), format!("postgres://u:{encoded}@h")] {
            let settings = resolve(&dbname(&text), &[]).unwrap();
            prop_assert_eq!(settings.password_for(&settings.servers[0]), Some(password.as_bytes()));
        }
        let line = format!("*:*:*:*:{}\r\n", escape(':'));
        prop_assert_eq!(passfile::find(line.as_bytes(), [&[]; 4]), Some(password.into_bytes()));
    }

    #[test]
    fn any_connection_string_gives_a_server_or_an_error_with_no_stray_line(
        text in r"(postgres://)?(host|port|hostaddr|sslmode|[=:@/?&,%' \\\[\]0-9aé\n]|\PC){0,16}",
    ) {
        let shown = match resolve(&dbname(&text), &[]) {
            Ok(settings) => settings.to_string(),
            Err(error) => error.to_string(),
        };
        prop_assert!(!shown.is_empty() && !shown.replace("\nhint: ", "").contains('\n'));
    }

    #[test]
    fn any_file_yields_only_what_it_holds(
        contents in prop::string::bytes_regex(r"(\[s\]|port|\*:|[=:#\\ \r\n]|(?s-u:.)){0,24}").unwrap(),
    ) {
        let password = passfile::find(&contents, [&[""]; 4]).unwrap_or_default();
        prop_assert!(password.iter().all(|byte| contents.contains(byte)));
        let pairs = service::parse(Path::new("file"), &contents, "s").ok().flatten();
        for (keyword, value) in pairs.unwrap_or_default() {
            prop_assert!(String::from_utf8_lossy(&contents).contains(&[keyword, &value].join("=")));
        }
    }
}

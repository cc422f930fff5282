//! `--storage LOCATION,KEY=VALUE,…`. No message quotes a value, which may be a misplaced secret.

use std::path::{Path, PathBuf};

use engine::internal::{RemoteAddress, Scheme};
use engine::{Error, LocationSettings, LockMode, error};

use super::values;

const VARIABLE: &str = "PBACKUP_STORAGE";
/// Object Lock's own limit.
const LOCK_DAYS_MAX: u64 = 36_500;
/// Nothing can be read from these without a wait of hours.
const COLD_CLASSES: [&str; 3] = ["GLACIER", "DEEP_ARCHIVE", "ARCHIVE"];

fn keys(scheme: Scheme) -> &'static [&'static str] {
    match scheme {
        Scheme::S3 => {
            &["profile", "endpoint", "region", "storage-class", "lock-for", "lock-mode", "patience"]
        }
        Scheme::Azure => &["connection-file", "endpoint", "storage-class", "patience"],
        Scheme::Sftp => &["ssh-config", "fsync", "patience"],
    }
}

/// Those of the environment, and then those of the command line, which so win.
pub fn settings(flags: &[String]) -> Result<Vec<LocationSettings>, Error> {
    let variable = std::env::var_os(VARIABLE).unwrap_or_default();
    let variable = variable.to_string_lossy();
    let entries = variable.split([';', '\n']).filter(|entry| !entry.trim().is_empty());
    let all = entries
        .map(|entry| (VARIABLE, entry))
        .chain(flags.iter().map(|flag| ("--storage", &**flag)));
    all.map(|(source, text)| {
        parse(text).map_err(|why| error!(Usage, "{source} is not valid: {why}"))
    })
    .collect()
}

pub(super) fn parse(text: &str) -> Result<LocationSettings, String> {
    let mut parts = text.split(',').map(str::trim);
    let location = Path::new(parts.next().unwrap_or_default());
    if Scheme::of(location).is_none() || !text.contains(',') {
        return Err("it does not start with an address and a comma\nhint: Write it like s3://BUCKET/PREFIX,profile=NAME,region=NAME.".into());
    }
    let address = RemoteAddress::parse(location).map_err(|why| why.to_string())?;
    let (mut settings, known) = (LocationSettings::new(address.path()), keys(address.scheme));
    for part in parts.filter(|part| !part.is_empty()) {
        let pair = part
            .split_once('=')
            .map(|(key, it)| (key.trim().to_ascii_lowercase().replace('_', "-"), it.trim()));
        let Some((key, value)) = pair.filter(|(key, _)| known.contains(&key.as_str())) else {
            return Err(format!(
                "{:?} has a setting that is unknown or lacks its value\nhint: Give KEY=VALUE, with one of these keys: {}.",
                settings.location,
                known.join(", ")
            ));
        };
        set(&mut settings, &key, value)
            .map_err(|why| format!("{key} for {:?}: {why}", settings.location))?;
    }
    Ok(settings)
}

fn set(settings: &mut LocationSettings, key: &str, value: &str) -> Result<(), &'static str> {
    let word = value.to_ascii_lowercase();
    match key {
        _ if value.is_empty() => return Err("it is empty"),
        "patience" => settings.patience = Some(values::duration(value)?),
        "endpoint" if value.contains(['@', '?']) => {
            return Err("give it without a user or a query");
        }
        "endpoint" => settings.endpoint = Some(value.into()),
        "profile" => settings.profile = Some(value.into()),
        "region" => settings.region = Some(value.into()),
        "storage-class" if COLD_CLASSES.iter().any(|cold| cold.eq_ignore_ascii_case(value)) => {
            return Err(
                "pbackup could not read from that class\nhint: Choose one that can be read at once, such as GLACIER_IR or Cold.",
            );
        }
        "storage-class" => settings.storage_class = Some(value.into()),
        "lock-for" => match values::duration(value)? {
            time if time.as_secs() > LOCK_DAYS_MAX * 86_400 => {
                return Err("a lock lasts at most 36500d");
            }
            time => settings.lock_for = Some(time),
        },
        "lock-mode" if word == "compliance" => settings.lock_mode = Some(LockMode::Compliance),
        "lock-mode" if word == "governance" => settings.lock_mode = Some(LockMode::Governance),
        "lock-mode" => return Err("give compliance or governance"),
        "connection-file" => settings.connection_file = Some(file(value)?),
        "ssh-config" => settings.ssh_config = Some(file(value)?),
        _ if ["on", "true", "yes", "1"].contains(&&*word) => settings.fsync = Some(true),
        _ if ["off", "false", "no", "0"].contains(&&*word) => settings.fsync = Some(false),
        _ => return Err("give on or off"),
    }
    Ok(())
}

/// It is made absolute, for `restore_command`. No shell expands a tilde in the middle of a word.
fn file(value: &str) -> Result<PathBuf, &'static str> {
    if value.contains([';', '=']) {
        return Err("give the name of a file, not its content");
    }
    let in_home =
        value.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    std::path::absolute(in_home.unwrap_or(value.into()))
        .map_err(|_| "the current directory is gone")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_in_their_usual_spellings_and_as_they_are_written_back() {
        let plain = "s3://b/pg,patience=500ms,endpoint=host:9000,storage-class=STANDARD_IA,profile=far,region=r,lock-for=86400s,lock-mode=governance";
        let loose = " s3://b//pg/, Profile = far,REGION=r,lock_for=1d,lock-mode=GOVERNANCE,storage_class=STANDARD_IA,endpoint=host:9000,patience=0.5s,\r";
        assert_eq!(parse(loose).unwrap().to_string(), plain);
        for text in [plain, "az://c,connection-file=/a b", "sftp://u@h/x,ssh-config=/c,fsync=off"] {
            assert_eq!(parse(text).unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_wrong_setting_is_refused_without_quoting_it() {
        for text in [
            "/mnt/a,profile=sesame",
            "s3://b/pg?profile=sesame",
            "s3://b/pg profile=sesame",
            "s3://b,secret=sesame",
            "s3://b,sesame",
            "s3://b,endpoint=https://a:sesame@h",
            "s3://b,lock-for=sesame",
            "s3://b,lock-for=40000d",
            "s3://b,storage-class=deep_archive",
            "az://c,lock-for=1d",
            "az://c,connection-file=AccountName=a;AccountKey=sesame",
            "sftp://u:sesame@h,fsync=on",
        ] {
            assert!(!parse(text).expect_err(text).contains("sesame"), "{text}");
        }
    }
}

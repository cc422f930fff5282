//! The three things that `-d` can be: a name, `keyword=value` pairs, or a URI.

use percent_encoding::percent_decode_str;

use super::SettingsProblem;
use super::keywords::{self, Pairs};

/// Returns the settings in the order of their mention.
pub(super) fn parse(text: &str) -> Result<Pairs, SettingsProblem> {
    let after_scheme = text.strip_prefix("postgresql://");
    match after_scheme.or_else(|| text.strip_prefix("postgres://")) {
        Some(rest) => parse_uri(rest),
        None if text.contains('=') => parse_pairs(text),
        None => Ok(vec![("dbname", text.to_owned())]),
    }
}

/// C's `isspace`, which unlike Rust's includes the vertical tab.
pub(super) fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

fn parse_pairs(text: &str) -> Result<Pairs, SettingsProblem> {
    let mut pairs = Pairs::new();
    let mut rest = text.trim_start_matches(is_space);
    while !rest.is_empty() {
        let position = pairs.len() + 1;
        let malformed = |problem| SettingsProblem::String { position, problem };
        let name_end = rest.find(|c| c == '=' || is_space(c));
        let (name, tail) = rest.split_at(name_end.unwrap_or(rest.len()));
        let Some(tail) = tail.trim_start_matches(is_space).strip_prefix('=') else {
            return Err(malformed("has no \"=\"\nhint: Put values with spaces in single quotes."));
        };
        let (value, tail) = take_value(tail.trim_start_matches(is_space))
            .ok_or_else(|| malformed("lacks its closing quote"))?;
        if !push(&mut pairs, name, value) {
            return Err(unknown(&pairs, name).unwrap_or_else(|| {
                malformed("has an unknown keyword\nhint: Put values with spaces in single quotes.")
            }));
        }
        rest = tail.trim_start_matches(is_space);
    }
    Ok(pairs)
}

/// Splits off one value, or returns `None` if its quote is never closed.
fn take_value(text: &str) -> Option<(String, &str)> {
    let quoted = text.strip_prefix('\'');
    let mut characters = quoted.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            Some('\\') => value.extend(characters.next()),
            Some('\'') if quoted.is_some() => break,
            Some(c) if quoted.is_some() || !is_space(c) => value.push(c),
            None if quoted.is_some() => return None,
            _ => break,
        }
    }
    Some((value, characters.as_str()))
}

/// Parses `[user[:password]@][host][:port][,...][/dbname][?keyword=value[&...]]`.
fn parse_uri(text: &str) -> Result<Pairs, SettingsProblem> {
    let (credentials, rest) = match text.split_once('@') {
        Some((credentials, rest)) if !credentials.contains('/') => (credentials, rest),
        _ => ("", text),
    };
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    // libpq would take the pieces of such a password for a host, a port and a database.
    if servers.contains('@') || (dbname.contains('@') && text.contains(':')) {
        return Err(SettingsProblem::Uri(
            "an \"@\" is out of place\
             \nhint: In a name or a password, write \"@\" as %40 and \"/\" as %2F.",
        ));
    }
    let (hosts, ports) = split_servers(servers)?;
    let mut pairs = Pairs::new();
    for (keyword, text) in [
        ("password", password),
        ("user", user),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", dbname),
    ] {
        if !text.is_empty() {
            pairs.push((keyword, decode(text)?));
        }
    }
    for parameter in query.split_terminator('&') {
        let (name, value) = parameter
            .split_once('=')
            .filter(|(_, value)| !value.contains('='))
            .ok_or(SettingsProblem::Uri(
                "each parameter needs one \"=\"\
                 \nhint: In values, write \"=\" as %3D and \"&\" as %26.",
            ))?;
        let (name, value) = (decode(name)?, decode(value)?);
        if name == "ssl" && value == "true" {
            pairs.push(("sslmode", "require".into()));
        } else if !push(&mut pairs, &name, value) {
            return Err(unknown(&pairs, &name).filter(|_| !query.contains('@')).unwrap_or(
                SettingsProblem::Uri("unknown parameter\nhint: In values, write \"&\" as %26."),
            ));
        }
    }
    Ok(pairs)
}

/// Turns `a:1,[::1]:2` into `a,::1` and `1,2`.
fn split_servers(servers: &str) -> Result<(String, String), SettingsProblem> {
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for server in servers.split(',') {
        let (host, port) = match server.strip_prefix('[') {
            None => server.split_once(':').unwrap_or((server, "")),
            Some(bracketed) => bracketed
                .split_once(']')
                .filter(|(host, _)| !host.is_empty())
                .and_then(|(host, tail)| match tail {
                    "" => Some((host, "")),
                    _ => Some((host, tail.strip_prefix(':')?)),
                })
                .ok_or(SettingsProblem::Uri(
                    "a host in brackets is malformed\
                     \nhint: Write an IPv6 host as [address] or [address]:port.",
                ))?,
        };
        hosts.push(host);
        ports.push(port);
    }
    Ok((hosts.join(","), ports.join(",")))
}

fn decode(text: &str) -> Result<String, SettingsProblem> {
    // As libpq does from version 18 on. A space that is meant is written %20.
    let text = text.trim_matches(' ');
    let is_escape = |after: &str| matches!(after.as_bytes(), [a, b, ..] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
    if !text.split('%').skip(1).all(is_escape) {
        return Err(SettingsProblem::Uri(
            "\"%\" needs two hexadecimal digits\nhint: Write \"%\" itself as %25.",
        ));
    }
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if !decoded.contains('\0') => Ok(decoded.into_owned()),
        _ => Err(SettingsProblem::Uri("escapes must spell UTF-8 text without %00")),
    }
}

/// Returns false if `name` is not a keyword.
fn push(pairs: &mut Pairs, name: &str, value: String) -> bool {
    match keywords::find(name) {
        Some(keyword) => pairs.push((keyword, value)),
        None if name == "requiressl" => {
            let mode = if value.starts_with('1') { "require" } else { "prefer" };
            pairs.push(("sslmode", mode.into()));
        }
        None => return false,
    }
    true
}

/// An error that names the keyword, unless that could be a piece of a password.
fn unknown(before: &Pairs, name: &str) -> Option<SettingsProblem> {
    let follows_password = before.last().is_some_and(|pair| pair.0.ends_with("password"));
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_word && !follows_password).then(|| SettingsProblem::Unknown(name.to_owned()))
}

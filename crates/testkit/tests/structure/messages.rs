//! Every error and warning can be read in one place, and has PostgreSQL's style.

mod collector;

use std::{env, fs};

use self::collector::{DETAIL, HINT, Template, collect};
use crate::source::{self, Crate};

const SNAPSHOT: &str = "docs/messages.txt";
const BLESS: &str = "PBACKUP_TEST_BLESS";

/// May start a message, as may any word in capitals, such as WAL or S3.
const NAMES: &[&str] = &["PostgreSQL", "PgBouncer", "Linux", "TLSv1"];
/// May start a detail or a hint, as may any name with `_`, such as pg_ctl.
const COMMANDS: &[&str] = &["pbackup", "psql", "initdb", "chmod", "chown", "systemctl"];

fn render(crates: &[Crate]) -> String {
    let mut page = format!(
        "The errors and warnings of pbackup, by source file. Braces stand for values, and brackets\n\
         hold an error's kind. Some entries are parts of a longer message.\n\
         A test writes this file: {BLESS}=1 cargo test -p pbackup-testkit --test structure\n"
    );
    for (file, templates) in collect(crates) {
        page += &format!("\n== {file}\n");
        for Template { kind, text } in templates {
            let (message, rest) = text.split_at(text.find('\n').unwrap_or(text.len()));
            let kind = kind.map(|kind| format!(" [{kind}]")).unwrap_or_default();
            let message = if message.is_empty() { "{}" } else { message };
            page += &format!("\n{message}{kind}{rest}\n");
        }
    }
    page
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// The first rule that `text` breaks.
fn fault(text: &str) -> Option<&'static str> {
    let mut parts = text.split(DETAIL).flat_map(|part| part.split(HINT));
    let message = parts.next().unwrap_or_default();
    let word = first_word(message);
    let is_name = NAMES.contains(&word) || word.len() > 1 && !word.contains(char::is_lowercase);
    let starts_well = |part: &str| {
        let word = first_word(part);
        part.trim_start_matches('"').starts_with(|c: char| c.is_uppercase() || "{-`".contains(c))
            || COMMANDS.contains(&word)
            || word.contains('_')
    };
    if message.starts_with(char::is_uppercase) && !is_name {
        Some("the message starts with a capital")
    } else if message.ends_with('.') {
        Some("the message ends with a full stop")
    } else if text.contains("; ") {
        Some("it has a semicolon")
    } else if !parts.all(starts_well) {
        Some("a detail or a hint starts with no capital, placeholder, flag or command")
    } else {
        None
    }
}

#[test]
fn the_snapshot_holds_every_message() {
    let (path, current) = (source::workspace_path(SNAPSHOT), render(&source::crates()));
    if env::var_os(BLESS).is_some_and(|value| value == "1") {
        return fs::write(path, current).unwrap();
    }
    let saved = fs::read_to_string(path).unwrap_or_default();
    let only_in = |one: &str, other: &str, sign: char| -> String {
        let lines = one.lines().filter(|line| !other.lines().any(|it| it == *line));
        lines.map(|line| format!("{sign} {line}\n")).collect()
    };
    assert!(
        saved == current,
        "{}{}{SNAPSHOT} is out of date. Run this test with {BLESS}=1, and read the difference.",
        only_in(&saved, &current, '-'),
        only_in(&current, &saved, '+'),
    );
}

#[test]
fn every_message_has_the_style_of_postgresql() {
    let mut faults = String::new();
    for (file, templates) in collect(&source::crates()) {
        for Template { text, .. } in templates {
            faults.extend(fault(&text).map(|fault| format!("{file}: {fault}: {text:?}\n")));
        }
    }
    assert!(faults.is_empty(), "{faults}");
}

#[test]
fn messages_are_found_in_every_form_and_only_there() {
    let text = r#"
        /// No message\nhint: in a comment.
        enum E { #[error("one {0}\nhint: Do.")] A(u8), #[error(transparent)] B, #[error("{0}")] C }
        fn f() {
            fail!(Usage, "two {}\ndetail: Why.", if x { "one" } else { "other" });
            vec![crate::message!("three")];
            let _ = (format!("four\ndetail: Why."), "SELECT a from b", text.split("\nhint: "));
            Err(format!("some reason {x}")).expect("no message");
            task.step("no message"); tracing::error!("no message"); let advice = "Do this once more.";
        }
        #[cfg(test)] fn test() { fail!(Usage, "in a test"); }"#;
    let page = render(&[Crate::made_up("x", text)]);
    let expected = "one {0}\nhint: Do.\n\ntwo {} [Usage]\ndetail: Why.\n\nthree\n\n\
        four\ndetail: Why.\n\nsome reason {x}\n\n{}\nhint: Do this once more.\n";
    assert_eq!(page.split_once("== crates/x/src/lib.rs\n\n").unwrap().1, expected);
}

#[test]
fn each_rule_of_style_can_be_broken() {
    for good in [
        "WAL is missing\ndetail: {path} is empty.\nhint: --force goes on.",
        "PostgreSQL's log is full\nhint: pbackup check REPO",
        "{path} is empty\ndetail: archive_mode is off.\nhint: Turn it on.",
    ] {
        assert_eq!(fault(good), None, "{good}");
    }
    for bad in [
        "A file is missing",
        "Files are missing",
        "it failed.\nhint: Try again.",
        "it failed; try again",
        "it failed\ndetail: the disk is full.",
        "it failed\ndetail: The disk is full.\nhint: free some space.",
        "it failed\nhint: Wait; then try again.",
    ] {
        assert!(fault(bad).is_some(), "{bad}");
    }
}

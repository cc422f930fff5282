//! The help, or what is wrong with a command line.

use std::ffi::OsString;
use std::io::{self, Write};

use console::Style;
use engine::Message;

use super::json::failure_as_json;
use super::{Screens, Status, printable};
use crate::args::Rejection;

pub fn show_rejection(
    rejection: &Rejection,
    words: &[OsString],
    screens: Screens,
    out: &mut dyn Write,
    log: &mut dyn Write,
) -> Status {
    if !rejection.0.use_stderr() {
        let help = rejection.0.render();
        let help = if screens.out.has_colour { help.ansi().to_string() } else { help.to_string() };
        return match out.write_all(help.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Status::Failed,
            _ => Status::Done,
        };
    }
    let text = rejection
        .advice(words)
        .map_or_else(|| rejection.0.to_string(), |advice| format!("error: {advice}"));
    let text = text.replace("try '-?'", "try '--help'");
    let text = printable(&Message::of(text.trim_end()).to_string());
    let message =
        text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").trim();
    tracing::error!("{message}");
    let _ = match text.strip_prefix("error: ") {
        Some(rest) => writeln!(
            log,
            "pbackup: {}{rest}",
            screens.log.paint("error: ", Style::new().red().bold())
        ),
        None => writeln!(log, "{text}"),
    };
    if words.iter().any(|word| word == "--json") {
        let _ = writeln!(out, "{}", failure_as_json(message));
    }
    Status::WrongUsage
}

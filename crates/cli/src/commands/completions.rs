//! `pbackup completions`: a shell's script, from the definitions that the parser uses.

use clap::CommandFactory;

use crate::args::{Arguments, Completions};
use crate::ui::Report;

pub fn run(completions: &Completions) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(completions.shell, &mut Arguments::command(), "pbackup", &mut script);
    Report::verbatim(&String::from_utf8_lossy(&script))
}

//! `pbackup completions`: a shell's script, from the definitions that the parser uses.

use clap::{Arg, CommandFactory, ValueHint};

use crate::args::{Arguments, CompletionsArgs};
use crate::ui::Report;

pub fn run(completions: &CompletionsArgs) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(
        completions.shell,
        &mut Arguments::command().mut_subcommands(|command| command.mut_args(hinted)),
        "pbackup",
        &mut script,
    );
    Report::verbatim(&String::from_utf8_lossy(&script))
}

/// What our own parsers take, which clap cannot see.
fn hinted(flag: Arg) -> Arg {
    let name = flag.get_value_names().and_then(<[_]>::first).map(ToString::to_string);
    match name.as_deref().unwrap_or_default() {
        "DIR" | "DATADIR" | "REPO" | "MEMBER" | "BACKUP" | "PARENT" => {
            flag.value_hint(ValueHint::DirPath)
        }
        "FORMAT" => flag.value_parser(["striped", "plain", "tar"]),
        "SPEC" => flag.value_parser(["none", "zstd", "lz4", "gzip"]),
        "ALGORITHM" => {
            flag.value_parser(["NONE", "CRC32C", "SHA224", "SHA256", "SHA384", "SHA512"])
        }
        _ => flag,
    }
}

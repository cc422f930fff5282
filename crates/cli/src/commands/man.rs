//! `pbackup man`: manual pages, from the definitions that the parser uses.

use std::io::{self, Write};

use clap::builder::StyledStr;
use clap::{Command, CommandFactory};
use clap_mangen::roff::{Roff, roman};
use engine::{Result, error, fail};

use crate::args::{Arguments, ManArgs};
use crate::ui::{Report, units};

pub fn run(man: &ManArgs) -> Result<Report> {
    let mut top = Arguments::command().disable_help_subcommand(true);
    top.build();
    if let Some(directory) = &man.output {
        // Unlike all else that we write, these are for everybody to read.
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
        std::fs::create_dir_all(directory)
            .map_err(|why| error!(Io, "could not create {directory:?}: {why}"))?;
        let commands: Vec<_> = top.get_subcommands().chain([&top]).collect();
        for command in &commands {
            let path =
                directory.join(format!("{}.1", command.get_display_name().unwrap_or("pbackup")));
            std::fs::write(&path, page(command)?)
                .map_err(|why| error!(Io, "could not write {path:?}: {why}"))?;
        }
        let pages = units::count(commands.len() as u64, "page");
        return Ok(Report::saying(format!("Wrote {pages} into {}.", units::path(directory))));
    }
    let Some(command) = man.command.as_ref().map_or(Some(&top), |name| top.find_subcommand(name))
    else {
        fail!(Usage, "there is no such command\nhint: `pbackup --help` lists them.");
    };
    Ok(Report::verbatim(&String::from_utf8_lossy(&page(command)?)))
}

/// The library would run examples together as prose, so those are set here.
fn page(command: &Command) -> io::Result<Vec<u8>> {
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    let (summary, first_steps) = about.split_once(". Start with:\n").unwrap_or((&about, ""));
    let source = format!("pbackup {}", env!("CARGO_PKG_VERSION"));
    let man = clap_mangen::Man::new(command.clone().about(summary.to_owned()))
        .source(source)
        .manual("pbackup");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    section("First steps", first_steps, &mut page)?;
    sections(command.get_before_help(), &mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    sections(command.get_after_help(), &mut page)?;
    Ok(page)
}

/// One for each paragraph of `help` that has a title.
fn sections(help: Option<&StyledStr>, page: &mut dyn Write) -> io::Result<()> {
    let help = help.map(ToString::to_string).unwrap_or_default();
    let mut titled = help.split("\n\n").filter_map(|part| part.split_once(":\n"));
    titled.try_for_each(|(title, text)| section(title, text, page))
}

fn section(title: &str, text: &str, page: &mut dyn Write) -> io::Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let mut roff = Roff::new();
    roff.control("SH", [title.to_uppercase().as_str()]).control("nf", []);
    for line in text.lines().filter(|line| !line.is_empty()) {
        roff.text([roman(line.trim_start())]);
    }
    roff.control("fi", []).to_writer(page)
}

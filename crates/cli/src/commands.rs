//! One module for each command.

mod combine;
mod damage;
mod info;
mod probe;
mod take;
mod verify;

use anyhow::Result;

use crate::args::Command;
use crate::context::Context;
use crate::ui::Report;

pub fn run(command: &Command, context: &Context) -> Result<Report> {
    match command {
        Command::Take(take) => take::run(take, context),
        Command::Verify(verify) => verify::run(verify, context),
        Command::Combine(combine) => combine::run(combine, context),
        Command::Info(info) => info::run(info, context),
        Command::Probe(probe) => probe::run(probe, context),
    }
}

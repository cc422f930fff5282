//! One module for each command: its arguments become options, and its result a [`Report`].

mod check;
mod combine;
mod completions;
mod copy;
mod drill;
mod expire;
mod find;
mod hold;
mod info;
mod init;
mod list;
mod man;
mod mount;
mod open;
mod prefetch;
mod probe;
mod repair;
mod restore;
mod setup;
mod take;
mod verify;
mod wal_get;
mod wal_push;
mod wal_receive;

use std::fs::File;

use engine::{Context, Result};

use crate::args::{Arguments, Command};
use crate::ui::Report;

/// A command that goes on after its result gives that to `announce`, with a file for later messages.
pub fn run(
    arguments: &Arguments,
    context: &Context,
    announce: impl FnOnce(Report, Option<File>),
) -> Result<Report> {
    match &arguments.command {
        Command::Take(take) => take::run(take, context),
        Command::Verify(verify) => verify::run(verify, context),
        Command::Combine(combine) => combine::run(combine, context),
        Command::Info(info) => info::run(info, context),
        Command::Setup(setup) => setup::run(setup, arguments, context),
        Command::Init(init) => init::run(init, context),
        Command::List(list) => list::run(list, context),
        Command::Find(find) => find::run(find, context),
        Command::Check(check) => check::run(check, arguments, context),
        Command::Repair(repair) => repair::run(repair, context),
        Command::Expire(expire) => expire::run(expire, context),
        Command::Hold(hold) => hold::run(hold, context),
        Command::Copy(copy) => copy::run(copy, context),
        Command::Restore(restore) => restore::run(restore, context),
        Command::Mount(mount) => mount::run(mount, context, announce),
        Command::Open(open) => open::run(open, context),
        Command::Drill(drill) => drill::run(drill, context),
        Command::WalPush(push) => wal_push::run(push, context),
        Command::WalReceive(receive) => wal_receive::run(receive, context),
        Command::WalGet(get) => wal_get::run(get, context),
        Command::Prefetch(prefetch) => prefetch::run(prefetch, context),
        Command::Probe(probe) => probe::run(probe, context),
        Command::Completions(completions) => Ok(completions::run(completions)),
        Command::Man(man) => man::run(man),
    }
}

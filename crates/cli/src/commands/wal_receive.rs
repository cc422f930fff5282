//! `pbackup wal-receive`

use engine::internal::wal_receive::{Received, WalReceiveOptions, wal_receive};
use engine::{Context, Result};
use serde_json::json;

use crate::args::WalReceiveArgs;
use crate::ui::{Report, units};

pub fn run(args: &WalReceiveArgs, context: &Context) -> Result<Report> {
    let WalReceiveArgs {
        directory,
        repo,
        slot,
        synchronous,
        no_loop,
        compress,
        encryption,
        connect,
        ..
    } = args.clone();
    let (repository, connection, recipients) =
        (repo.options(), connect.options(), encryption.recipients);
    let options = WalReceiveOptions {
        repository,
        directory,
        connection,
        slot,
        synchronous,
        no_loop,
        compress,
        recipients,
    };
    let Received { end, segments } = wal_receive(&options, context)?;

    let mut report =
        Report::saying(format!("Stopped, after {}.", units::count(segments, "whole segment")));
    end.iter().for_each(|end| report.row("durable", format!("all WAL before {end}")));
    report.extend(json!({"end_lsn": end, "wal_segments": segments}));
    Ok(report)
}

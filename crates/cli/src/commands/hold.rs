//! `pbackup hold`

use engine::internal::hold::{HoldOptions, hold};
use engine::{Context, Result};
use serde_json::json;

use crate::args::HoldArgs;
use crate::ui::{Report, units};

pub fn run(args: &HoldArgs, context: &Context) -> Result<Report> {
    let HoldArgs { backup, repo, until, release } = args.clone();
    let options = HoldOptions { repository: repo.options(), backup, until, release };
    let (id, was_held) = hold(&options, context)?;
    let mut report = Report::saying(match until {
        _ if release && was_held => format!("{id} is no longer held."),
        _ if release => format!("{id} was not held."),
        Some(until) => format!("{id} is held until {}.", units::time(until)),
        None => format!("{id} is held until it is released."),
    });
    report.extend(json!({"id": id, "held": !release, "held_until": until}));
    Ok(report)
}

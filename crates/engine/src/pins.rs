//! Telling of the pins by which mounts keep backups from `expire`.

use std::time::Duration;

use jiff::Timestamp;
use store::internal::Pin;
use store::repository::Repository;

use crate::{Message, Task, WarningCode};

/// Longer than any filling should take.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// With a hint, unless the mount is known to run.
pub fn why_pinned(pin: &Pin) -> String {
    let Pin { id, holder, .. } = pin;
    match pin.is_mounted() {
        Some(true) => format!("the mount for {holder} reads it"),
        Some(false) => format!(
            "the mount for {holder} needs it, and is not running\nhint: If that directory was given up, run `pbackup expire --unpin {id}`."
        ),
        None => format!(
            "the mount for {holder} needs it\nhint: Look on that host. Only if that directory was given up, run `pbackup expire --unpin {id}`."
        ),
    }
}

pub fn describe(pin: &Pin) -> Message {
    message!("{} stays, with its parents and its WAL: {}", pin.backup, why_pinned(pin))
}

/// For `list` and `check`. A pin that was forgotten keeps all later WAL for ever.
pub fn tell(repository: &Repository, task: &Task) {
    let (now, pins) = (Timestamp::now(), Pin::read(repository, &[]));
    // Trouble with a member shows by itself.
    if let Some(damage) = pins.as_ref().err().filter(|why| !why.is_trouble()) {
        task.alarm(WarningCode::OldPin, Message::of(damage));
    }
    for pin in pins.iter().flatten().filter(|pin| pin.is_in_use(now)) {
        match pin.age(now) > FORGOTTEN_AFTER && pin.is_mounted() != Some(true) {
            true => task.alarm(WarningCode::OldPin, describe(pin)),
            false => task.notice(describe(pin)),
        }
    }
}

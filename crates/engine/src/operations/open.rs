//! `pbackup open`: a private server on a backup, for as long as one command runs.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use store::BackupId;

use super::{Leftovers, Needs, perform};
use crate::options::RestoreOptions;
use crate::private_copy::{PrivateCopy, Workplace};
use crate::private_server::{Installation, PORT, PrivateServer, ServerUse, client};
use crate::restoration::Restoration;
use crate::{Context, Message, Result, Task, units};

pub struct OpenOptions {
    /// What to recover, and how far. Its `output` is not used.
    pub restore: RestoreOptions,
    pub bindir: Option<PathBuf>,
    /// A program and its arguments; by default psql.
    pub command: Vec<OsString>,
}

pub struct Opened {
    pub id: Option<BackupId>,
    /// Whether the backup was mounted, and not restored.
    pub was_mounted: bool,
    /// Until the command was started.
    pub ready_time: Duration,
    /// The command's, as a shell would give it.
    pub status: u8,
}

pub fn open(options: &OpenOptions, context: &Context) -> Result<Opened> {
    let needs = Needs { leaves: Leftovers::Nothing, ..Needs::default() };
    perform(context, needs, |task| run(options, task))
}

fn run(open: &OpenOptions, task: &Task) -> Result<Opened> {
    let mut place = Workplace::new("open", task)?;
    if let Err(why) = place.use_mount(task) {
        let Message { text, hint, .. } = why.message();
        let hint = hint.as_deref().unwrap_or_default();
        task.notice(message!("restoring all of the backup first, because {text}\nhint: {hint}"));
    }
    let options = place.options(open.restore.clone());
    let restoration = Restoration::choose(&options, task)?;
    let (backup, id) = (restoration.chain.newest(), restoration.id().cloned());
    let Some(cluster) = backup.cluster() else {
        fail!(
            Usage,
            "the backup is of an ordinary directory, which has no server\nhint: Use `pbackup mount`."
        )
    };
    let installation = Installation::find(
        open.bindir.as_deref(),
        cluster.major,
        ServerUse::Open,
        &options.settings,
    )?;
    let mut command = client::command(&open.command, &installation)?;
    place.give_to_server_user(backup, task)?;
    let prepared = restoration.prepare(&options, task)?;
    restoration.announce(&options, &prepared, task)?;
    let copy = PrivateCopy::make(place, restoration, &options, prepared, |_, _| Ok(()), task)?;

    let mut server = PrivateServer::start(&installation, &copy, task)?;
    let (user, database, session) = server.enter()?;
    server.roll_back_prepared(&user, &session)?;
    drop(session);
    if std::env::var_os("PGDATABASE").is_none_or(|name| name.is_empty()) {
        command.env("PGDATABASE", options.databases.first().map_or(database, String::as_str));
    }
    command.env("PGHOST", server.socket()).env("PGPORT", PORT.to_string()).env("PGUSER", user);
    let ready_time = task.began.elapsed();
    task.step(format!("the server is ready after {}", units::duration(ready_time.as_secs_f64())));
    // In psql, Ctrl-C cancels only the query.
    task.context.host.iter().for_each(|host| host.share_terminal());
    let status = client::attend(&mut command, task)?;

    drop(server);
    let was_mounted = copy.is_mounted();
    copy.remove()?;
    let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
    Ok(Opened { id, was_mounted, ready_time, status })
}

//! `pbackup wal-receive`: streaming WAL into a repository, until it is told to stop.
//!
//! Each connection is a task of its own, and so is each file that it archives. So each finds the
//! members as they are then, and does without one that hangs, as `wal-push` does.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use compress::Spec;
use jiff::Timestamp;
use postgres::connection::{Defaults, Settings};
use postgres::internal::session::for_receiving;
use postgres::wal::FileName;
use postgres::{Lsn, Timeline};
use store::Recipient;
use store::internal::{adopt, push_received, remove_logs, require_fit};
use store::repository::{Packing, Repository};

use super::{Needs, perform};
use crate::error::During;
use crate::options::{
    ConnectOptions, PasswordPrompt, RepositoryOptions, check_recipients, check_wal_codec,
};
use crate::receiving::{Reception, StreamPlan, WalReceiver, WalSender, usual_slot};
use crate::session::{Session, address};
use crate::survey::Survey;
use crate::{
    Context, Error, ErrorKind, Event, Message, Result, Task, WarningCode, patience, repository,
};

/// For `synchronous_standby_names`.
const APPLICATION_NAME: &str = "pbackup_wal_receive";
const CONNECTED_WITHIN: Duration = Duration::from_secs(10);
/// How often it says that it still fails.
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);
/// For the server's `wal-push` to bring a history file, which it does with the true time.
const HISTORY_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct WalReceiveOptions {
    pub repository: RepositoryOptions,
    /// Its `postmaster.pid` tells what `connection` does not.
    pub directory: Option<PathBuf>,
    pub connection: ConnectOptions,
    /// By default one that is named after the repository.
    pub slot: Option<String>,
    pub synchronous: bool,
    /// Whether a lost connection is final.
    pub no_loop: bool,
    pub compress: Spec,
    pub recipients: Vec<Recipient>,
}

pub struct Received {
    /// All before it is durable.
    pub end: Option<Lsn>,
    pub segments: u64,
}

/// A cancellation is its usual end. It fails if it cannot begin, or if the WAL does not fit the repository.
pub fn wal_receive(options: &WalReceiveOptions, context: &Context) -> Result<Received> {
    check_wal_codec(options.compress)?;
    check_recipients(&options.recipients)?;
    let (mut reception, mut settings, mut last_said) = (Reception::default(), None, None);
    loop {
        let (needs, before) =
            (Needs { looks_up_hosts: true, ..Needs::default() }, reception.durable);
        let error =
            perform(context, needs, |task| connect(options, &mut settings, &mut reception, task))
                .expect_err("a stream has no end");
        let may_pass = matches!(error.kind(), ErrorKind::Server | ErrorKind::Io | ErrorKind::Busy);
        if context.cancellation().is_some() {
            return Ok(Received { end: reception.durable, segments: reception.segments });
        } else if !may_pass || settings.is_none() || options.no_loop {
            return Err(error);
        }
        let is_due = |(kind, time): (ErrorKind, Instant)| {
            kind != error.kind() || time.elapsed() > REMINDER_INTERVAL
        };
        if last_said.is_none_or(is_due) || before != reception.durable {
            last_said = Some((error.kind(), Instant::now()));
            context.emit(Event::Stalled(message!("trying again: {error}")));
        }
        std::thread::sleep(PAUSE);
    }
}

/// `known` gets the settings once all has been found fit. They have the password that was typed.
fn connect(
    options: &WalReceiveOptions,
    known: &mut Option<Settings>,
    reception: &mut Reception,
    task: &Task,
) -> Result<()> {
    let repository = repository::open_to_receive(&options.repository, task)?;
    if options.compress.filter_name().is_some() && !repository.has_version_2() {
        return Err(repository::needs_upgrade("filtered WAL", &repository));
    }
    let slot = options.slot.clone().unwrap_or_else(|| usual_slot(&repository));
    let sender = WalSender::ask(open(options, known.as_ref(), task)?, slot)?;
    let (source, is_encrypted) = (sender.identity(), !options.recipients.is_empty());
    require_fit(&repository, &source, is_encrypted)?;
    await_history(&sender, &repository, task)?;
    let inventory = repository.inventory()?;
    let plan =
        StreamPlan::new(Survey::gather(&repository, &inventory, task)?, &sender, known.is_some())?;
    adopt(&repository, &source, Some(is_encrypted), || Ok::<_, Error>(()))?;
    for absence in repository.absences() {
        task.warn(WarningCode::MemberAbsent, Message::of(absence));
    }
    let is_again = known.replace(sender.session.settings().clone()).is_some();
    if is_again {
        task.step("connected again");
    } else if sender.waits_for_us && !options.synchronous {
        task.notice(message!(
            "synchronous_standby_names names this command, so it acts as with --synchronous"
        ));
    } else if sender.waits_for_any && !options.synchronous {
        task.warn(WarningCode::Connection, message!(
            "with * in synchronous_standby_names, this command confirms commits in place of a standby\ndetail: A failover can then leave confirmed commits behind.\nhint: Name the standbys in that setting, or give --synchronous if you mean it."
        ));
    }
    let repository = RefCell::new(repository);
    let archive = |name: &FileName, content: Vec<u8>, finished: Timestamp| {
        let members = store_file(options, &sender, name, content, finished, task)
            .during(|| message!("could not archive {name}"))?;
        // The next log has to reach a member that was added, or has come back.
        if members.iter().any(|member| repository.borrow().present().all(|it| it != member)) {
            repository.replace(repository::open_to_receive(&options.repository, task)?);
        }
        Ok(())
    };
    let receiver = WalReceiver {
        sender: &sender,
        repository: &repository,
        recipients: &options.recipients,
        archive: &archive,
        is_synchronous: options.synchronous || sender.waits_for_us || sender.waits_for_any,
        task,
    };
    receiver.receive(plan, reception)
}

fn open<'a>(
    options: &WalReceiveOptions,
    known: Option<&Settings>,
    task: &'a Task,
) -> Result<Session<'a>> {
    if let Some(settings) = known {
        let flags = ConnectOptions { prompt: PasswordPrompt::Never, ..ConnectOptions::default() };
        return Session::open(settings.clone(), &flags, task);
    }
    let directory = options.directory.as_ref().filter(|_| options.connection.host.is_none());
    let own = directory.map(|root| address::of_running_server(root, task)).transpose()?;
    // That is the name under which the password file has it.
    let defaults = Defaults { dbname: Some("replication".into()), ..own.unwrap_or_default() };
    let settings = Settings::resolve(&options.connection.options(), &defaults)?;
    Session::open(
        for_receiving(&settings, APPLICATION_NAME, CONNECTED_WITHIN),
        &options.connection,
        task,
    )
}

fn await_history(sender: &WalSender<'_>, repository: &Repository, task: &Task) -> Result<()> {
    let (timeline, began) = (sender.history.timeline(), Instant::now());
    let is_coming = sender.pushes && timeline != Timeline(1);
    while is_coming
        && began.elapsed() < HISTORY_PATIENCE
        && !repository.archive().has(&FileName::of_history(timeline))?
    {
        task.stop.sleep(Duration::from_millis(50))?;
    }
    Ok(())
}

/// Gives the members that it has found.
fn store_file(
    options: &WalReceiveOptions,
    sender: &WalSender<'_>,
    name: &FileName,
    content: Vec<u8>,
    finished: Timestamp,
    outer: &Task,
) -> Result<Vec<PathBuf>> {
    let (options, name, content) = (options.clone(), name.clone(), Arc::new(content));
    let (source, size) = (sender.identity(), sender.size);
    let push = move |task: &Task| {
        let repository = repository::open_with(&options.repository, task)?;
        let packing = Packing {
            spec: options.compress,
            recipients: &options.recipients,
            threads: task.jobs(),
        };
        push_received(repository.archive(), &name, content.to_vec(), &source, finished, packing)?;
        // With keys that cannot delete, they stay for `expire`.
        let _ = remove_logs(
            &repository,
            size,
            |segment, _| name.segment(size) == Some(segment),
            &task.stop,
        );
        task.step(format!("archived {name}"));
        Ok(repository.present().map(Into::into).collect())
    };
    let needs = Needs { spares_cache: true, is_brief: true, ..Needs::default() };
    perform(&outer.context, needs, |task| patience::persevere_for_server(task, push))
}

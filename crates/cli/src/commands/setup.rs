//! `pbackup setup`: all is planned first, and each step is one that a second run finds done.
//!
//! - `entry` writes the configuration, and `timers` systemd's units.
//! - `account` is the server's user, as whom root connects, takes the backup and checks.

mod account;
mod entry;
mod timers;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::CommandFactory;
use engine::internal::setup::{
    Archiving, RepositoryPlan, ServerPlan, SettingChange, SettingsPlan, SetupOptions,
    change_settings, excuse_earlier_wal, finish_segment, make_repository, plan_repository,
    plan_server,
};
use engine::internal::{is_object, quoted};
use engine::{Context, Event, Message, Result, Warning, WarningCode, fail, message};
use serde_json::json;

use self::account::Account;
use self::entry::EntryPlan;
use self::timers::TimerPlan;
use crate::args::config::Configuration;
use crate::args::{Arguments, SetupArgs};
use crate::ui::{Report, units};

const USUAL_NAME: &str = "main";

struct SetupPlan<'a> {
    args: &'a SetupArgs,
    arguments: &'a Arguments,
    context: Context,
    options: SetupOptions,
    account: Account,
    /// What names the cluster on a command line.
    flags: Vec<OsString>,
    server: ServerPlan,
    repository: RepositoryPlan,
    entry: EntryPlan,
    timers: TimerPlan,
}

pub fn run(args: &SetupArgs, arguments: &Arguments, context: &Context) -> Result<Report> {
    let setup = SetupPlan::plan(args, arguments, context)?;
    let (changes, steps) = (setup.changes(), setup.next_steps());
    let name = arguments.cluster.as_deref().unwrap_or(USUAL_NAME);
    let mut report = Report::default().answering_if(args.dry_run || !steps.is_empty());
    if args.dry_run {
        report.say(if changes.is_empty() { "Would change nothing." } else { "Would:" });
        changes.iter().for_each(|change| report.cells([format!("  {change}")]));
    } else {
        changes
            .iter()
            .for_each(|change| context.emit(Event::Notice(message!("going to {change}"))));
        setup.apply()?;
        report.say(match setup.server.settings.archiving {
            Archiving::Works if changes.is_empty() => {
                format!("The cluster {name} is set up, and nothing had to change.")
            }
            Archiving::Works => format!("The cluster {name} is set up."),
            _ => format!("The cluster {name} is not fully set up yet."),
        });
    }
    for (text, commands) in &steps {
        report.say("");
        report.say(text);
        commands.iter().for_each(|command| report.cells([format!("  {command}")]));
    }
    let steps = steps
        .iter()
        .map(|(text, commands)| [std::slice::from_ref(text), commands].concat().join("\n"));
    report.extend(json!({
        "name": name, "path": units::absolute(&setup.entry.path), "dry_run": args.dry_run,
        "actions": changes, "next_steps": Vec::from_iter(steps),
    }));
    Ok(report)
}

impl<'a> SetupPlan<'a> {
    fn plan(args: &'a SetupArgs, arguments: &'a Arguments, context: &Context) -> Result<Self> {
        let name = arguments.cluster.as_deref().unwrap_or(USUAL_NAME);
        timers::check_name(name)?;
        let file = Configuration::read(arguments.config.as_deref(), true, &Arguments::command())?;
        let (mut context, cluster) = (context.clone(), file.name(name));
        let mut flags =
            Vec::from_iter(cluster.file.iter().flat_map(|path| ["--config".into(), path.into()]));
        flags.extend(["--cluster", name].map(OsString::from));
        context.cluster = Some(cluster);
        let whole = |path: &PathBuf| {
            if is_object(path) {
                Ok(path.clone())
            } else {
                std::path::absolute(path).map(|it| it.components().collect())
            }
        };
        let is_keyed = |entry: &crate::args::config::ClusterEntry| {
            entry.get("encrypt-to").is_some_and(|keys| !keys.is_empty())
        };
        let options = SetupOptions {
            directory: whole(&args.directory)?,
            members: args.repo.iter().map(whole).collect::<Result<_, _>>()?,
            connection: args.connect.options(),
            is_encrypted: !args.encryption.recipients.is_empty()
                || is_keyed(&file.defaults)
                || file.find(name).is_some_and(is_keyed),
            replaces_archive_command: args.replace_archive_command,
        };
        let account = Account::owning(&options.directory, &context)?;
        let server = account.act(|| plan_server(&options, &context))?;
        let repository = plan_repository(&options, &context)?;

        if repository.is_new
            && args.parity.or(args.copies.map(|it| it - 1)) >= Some(options.members.len())
        {
            fail!(Usage, "--copies or --parity needs more members than --repo names");
        }
        let entry = EntryPlan::new(
            &file,
            name,
            (args, arguments),
            &options,
            (&server, &repository),
            &account,
        )?;
        let SettingsPlan { is_ours, is_off, .. } = server.settings;
        if repository.is_new && is_ours && !is_off {
            fail!(
                Refused,
                "the server archives into {:?} already, and no repository is there\nhint: Mount it. To begin a new one, run `pbackup init`.",
                options.members[0]
            );
        }
        if is_off
            && repository.production_archives
            && !server.is_standby
            && !args.replace_archive_command
        {
            fail!(
                Refused,
                "this server may be a restored copy\ndetail: It has archive_mode = off, unlike the server that the repository's backups are of.\nhint: Give a copy a repository of its own. If this is production now, give --replace-archive-command."
            );
        }
        let timers = TimerPlan::new(name, &flags, args.unit_dir.as_deref(), &account, &context)?;
        Ok(Self {
            args,
            arguments,
            context,
            options,
            account,
            flags,
            server,
            repository,
            entry,
            timers,
        })
    }

    fn takes_backup(&self) -> bool {
        let (settings, repository) = (&self.server.settings, &self.repository);
        let is_due = !repository.has_backups
            || settings.archiving == Archiving::Works && !repository.has_archived_backup;
        is_due && !settings.has_minimal_wal
    }

    fn own_changes(&self) -> &[SettingChange] {
        let settings = &self.server.settings;
        if settings.is_ours_to_apply() { &settings.changes } else { &[] }
    }

    /// Each follows "would".
    fn changes(&self) -> Vec<String> {
        let members =
            Vec::from_iter(self.repository.new_members.iter().map(|it| units::path(it))).join(", ");
        let mut changes = match self.repository.is_new {
            true => vec![format!("make a repository on {members}, which release 1 cannot use")],
            false => Vec::from_iter(
                (!members.is_empty()).then(|| format!("add {members} to the repository")),
            ),
        };
        changes.extend(
            self.repository
                .needs_upgrade
                .then(|| "upgrade the empty repository, so that release 1 cannot use it".into()),
        );
        changes.extend(self.entry.changes());
        changes.extend(self.own_changes().iter().map(|it| format!("set {}", setting_line(it))));
        changes.extend(self.takes_backup().then(|| "take a backup".into()));
        changes.extend(self.timers.changes());
        changes
    }

    fn command_line(&self, command: &str) -> String {
        let flags = self
            .flags
            .iter()
            .map(|word| String::from_utf8_lossy(&quoted(word.as_encoded_bytes())).into_owned());
        format!("pbackup {command} {}", Vec::from_iter(flags).join(" "))
    }

    /// Each with the lines to type.
    fn next_steps(&self) -> Vec<(String, Vec<String>)> {
        let (settings, again) = (&self.server.settings, self.command_line("setup"));
        let for_patroni = |it: &SettingChange| {
            let pair = format!("{}={}", it.name, serde_json::Value::from(&*it.value));
            format!(
                "patronictl edit-config --force -p {}",
                String::from_utf8_lossy(&quoted(pair.as_bytes()))
            )
        };
        let (text, mut lines) = match settings.archiving {
            Archiving::Works => (String::new(), Vec::new()),
            Archiving::NeedsRestart => ("Next, restart the server when it suits you, so that it archives. Then run:".into(), Vec::new()),
            Archiving::OtherTool(name) => (
                format!("Another tool has {name}, so WAL is not archived here. To end that tool's archiving, run:"),
                vec![format!("{again} --replace-archive-command")],
            ),
            Archiving::ByPatroni => (
                "Patroni has this server's settings. Change them there, restart the members if archive_mode changes, and run setup on each:".into(),
                settings.changes.iter().map(for_patroni).collect(),
            ),
            Archiving::ByHand => (
                "ALTER SYSTEM cannot change this server. Give it these settings, restart it if archive_mode changes, and run setup again:".into(),
                settings.changes.iter().map(setting_line).collect(),
            ),
        };
        lines.extend((!matches!(settings.archiving, Archiving::OtherTool(_))).then_some(again));
        let mut steps = Vec::from_iter((!text.is_empty()).then_some((text, lines)));
        steps.extend(self.entry.next_step());
        steps.extend(self.timers.next_step());
        steps
    }

    fn apply(&self) -> Result<()> {
        let Self { context, options, account, server, .. } = self;
        if !self.repository.new_members.is_empty() || self.repository.needs_upgrade {
            make_repository(options, &self.repository, context)?;
        }
        self.entry.write()?;
        self.try_as_server()?;
        if !self.own_changes().is_empty() {
            account.act(|| change_settings(options, self.own_changes(), context))?;
        }
        if self.takes_backup() {
            self.run("take", &[])?;
        }
        self.timers.install()?;
        if server.settings.archiving != Archiving::Works {
            let text: Message = message!(
                "the server does not archive its WAL here yet\nhint: Take the next step that setup prints."
            );
            context.emit(Event::Warning(Warning::new(WarningCode::NotArchiving, text)));
            return Ok(());
        }
        let awaits_wal =
            self.repository.has_backups && !self.repository.has_wal && !server.is_standby;
        let awaited = awaits_wal.then(|| account.act(|| finish_segment(options, context)));
        excuse_earlier_wal(options, awaited.transpose()?, context)?;
        // A database makes it try the archiving.
        let tries = !server.is_standby && self.args.connect.dbname.is_none();
        self.run("check", &Vec::from_iter(tries.then(|| "--dbname=postgres".into())))
    }

    /// An archive_command that fails fills the server's disk, and it will not have our variables.
    fn try_as_server(&self) -> Result<()> {
        let words = [&["list".into(), "-q".into()], &self.flags[..]].concat();
        let variables = account::server_variables(&self.options.directory);
        match self.account.run(&words, variables.as_deref(), false, &self.context)? {
            Some(0 | 3) => Ok(()),
            _ => fail!(
                Refused,
                "the server could not use the repository, as the user {} and with its own environment\nhint: Mend what the error above says, and run setup again. Keep credentials in that user's files.",
                self.account.name
            ),
        }
    }

    /// Runs `command` for the cluster, as its timer would.
    fn run(&self, command: &str, more: &[OsString]) -> Result<()> {
        let reporting = &self.arguments.reporting;
        let quiet = Vec::from_iter(reporting.quiet.then(|| "-q".into()));
        let words = [&[command.into()], &self.flags[..], more, &quiet].concat();
        match self.account.run(&words, None, !reporting.json, &self.context)? {
            Some(0) => Ok(()),
            Some(3) => {
                let text = message!(
                    "`{}` has given a warning that needs a person",
                    self.command_line(command)
                );
                self.context.emit(Event::Warning(Warning::new(WarningCode::SetupUnfinished, text)));
                Ok(())
            }
            _ => fail!(
                Refused,
                "`{}` has failed, as the user {}\nhint: Mend what it says, and run setup again.",
                self.command_line(command),
                self.account.name
            ),
        }
    }
}

fn setting_line(SettingChange { name, value }: &SettingChange) -> String {
    format!("{name} = '{}'", value.replace('\\', "\\\\").replace('\'', "''"))
}

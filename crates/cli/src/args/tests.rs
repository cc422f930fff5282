use std::collections::HashMap;

use clap::CommandFactory;

use super::*;

/// As a shell would split it, up to a comment, a pipe or a redirection.
fn words(line: &str) -> Vec<OsString> {
    let line = line.split(['#', '|', '>']).next().unwrap().replace("%f", &"1".repeat(24));
    let parts = line.split('\'').enumerate();
    let words = parts.flat_map(|(index, part)| match index % 2 {
        0 => part.split_whitespace().collect(),
        _ => vec![part],
    });
    words.map(OsString::from).collect()
}

const CONFIGURATION: &str =
    "[cluster.main]\nsource = '/srv/main'\nrepo = ['/mnt/a/pg']\nkeep-full = 2";

#[test]
fn every_help_leads_with_two_or_three_examples_and_the_parser_takes_them() {
    let mut definition = Arguments::command();
    let file = config::Configuration::parse("/file".into(), CONFIGURATION.into(), &definition);
    let file = file.unwrap();
    definition.build();
    let helps =
        definition.get_subcommands_mut().filter(|it| it.get_name() != "help").map(|command| {
            (format!("pbackup {} ", command.get_name()), command.render_help().to_string())
        });
    for (start, help) in helps.chain([("pbackup ".into(), format!("{OPENING}\nUsage:"))]) {
        let opening = help.split_once("Usage:").unwrap().0.replace("\\\n", "");
        let lines =
            opening.lines().filter(|line| line.starts_with("  ") && !line.starts_with("  #"));
        let examples = Vec::from_iter(lines.map(|line| &line[line.find(&start).expect(line)..]));
        assert!((2..=3).contains(&examples.len()), "{help}");
        for line in examples {
            let line = line.strip_suffix("%p'").map_or(line.into(), |rest| format!("{rest}%p"));
            Arguments::parse_words(&words(&line), Some(&file))
                .unwrap_or_else(|error| panic!("{line}: {}", error.0));
        }
    }
}

#[test]
fn no_group_of_flags_is_longer_than_eight() {
    let mut definition = Arguments::command();
    definition.build();
    for command in definition.get_subcommands() {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for flag in command.get_arguments().filter(|flag| !flag.is_hide_set()) {
            groups.entry(flag.get_help_heading()).or_default().extend(flag.get_long());
        }
        assert!(groups.values().all(|flags| flags.len() <= 8), "{command}: {groups:?}");
    }
}

#[test]
fn a_flag_is_spelt_and_meant_alike_in_every_command() {
    let (mut longs, mut shorts) = (HashMap::new(), HashMap::new());
    let mut definition = Arguments::command();
    definition.build();
    for flag in definition.get_subcommands().flat_map(clap::Command::get_arguments) {
        assert!(flag.get_help().is_some(), "{flag} has no help");
        let Some(long) = flag.get_long() else { continue };
        let spelling =
            (flag.get_short(), flag.get_value_names().filter(|_| flag.get_action().takes_values()));
        assert_eq!(*longs.entry(long).or_insert(spelling), spelling, "--{long}");
        // As in PostgreSQL's tools, -d is pg_combinebackup's --debug, and elsewhere the database.
        // So too with pg_verifybackup's -n and -w.
        let is_stock = ["debug", "no-parse-wal", "wal-directory"].contains(&long);
        if let Some(short) = flag.get_short().filter(|_| !is_stock) {
            assert_eq!(*shorts.entry(short).or_insert(long), long);
        }
    }
}

#[test]
fn all_help_fits_95_columns() {
    let mut definition = Arguments::command().term_width(95);
    definition.build();
    let mut helps = vec![definition.render_long_help()];
    helps.extend(definition.get_subcommands_mut().map(clap::Command::render_long_help));
    let examples = definition.get_subcommands().filter_map(clap::Command::get_before_help);
    // An example that is wrapped cannot be copied.
    for help in helps.iter().chain(examples).map(ToString::to_string) {
        let long: Vec<_> = help.lines().filter(|line| line.chars().count() > 95).collect();
        assert!(long.is_empty(), "{long:#?}");
    }
}

//! The README, the help, and what is generated from it.

use std::fs;
use std::process::Command;

use testkit::{Postgres, run};

use crate::support::{Lab, Runner, Site, Tree, fill};

/// The names under "Commands:".
pub fn commands(lab: &Lab) -> Vec<String> {
    let help = lab.ok("--help").out;
    let listed = help.split_once("Commands:\n").unwrap().1.split("\n\n").next().unwrap().lines();
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(Into::into).collect()
}

#[test]
fn the_commands_of_the_readme_work() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    fill(&site.source);
    site.lab.copy(concat!(env!("CARGO_MANIFEST_DIR"), "/.."), "crates");
    testkit::give_to_server_user(site.lab.path("crates"));
    let blocks = include_str!("../../README.md").split("```sh\n").skip(1);
    let lines = blocks.flat_map(|block| block.split("```").next().unwrap().lines());
    // tests/install runs the one, and the other is running.
    let lines =
        lines.filter(|line| !line.starts_with("cargo install ") && !line.starts_with("tests/run"));
    let script = lines.collect::<Vec<_>>().join("\n").replace("cargo run --release --", "pbackup");
    site.shell(&script.replace("/tmp/", "/mnt/"));

    site.ok("restore first-backup/a -o again");
    Tree::of(site.lab.path("again"))
        .assert_equals(&Tree::of(site.lab.path("crates")), "the crates");
    site.lab.verify_with_stock(&postgres, "a/full");
    for name in ["restored", "a/full"] {
        assert_eq!(site.start(name).contents(), site.source.contents());
    }
}

#[test]
fn the_commands_for_users_of_other_tools_work() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let site = Site::without_repository(&postgres);
    site.source.set("summarize_wal", "on");
    site.source.reload();
    let mut script = String::new();
    for row in include_str!("../../docs/migrating.md").lines() {
        let Some(ours) = row.split(" | `pbackup ").nth(1) else { continue };
        let ours = ours.split('`').next().unwrap();
        script += &match ours.split(' ').next().unwrap() {
            "wal-push" => format!(
                "psql -c \"ALTER SYSTEM SET archive_command = '/usr/local/bin/pbackup {ours}'\" -c 'SELECT pg_reload_conf()'\n"
            ),
            "restore" if ours.contains("--target-time") => format!(
                "T=$(psql -Atc 'SELECT now()'); psql -c \"INSERT INTO log (note) VALUES ('late')\"
                 pbackup check --repo /mnt/a/pg -d postgres; pbackup {}\n",
                ours.replace(" T", " \"$T\"")
            ),
            _ => format!("pbackup {}\n", ours.replace("-h db", "-h $PGHOST")),
        };
    }
    site.source.sql("INSERT INTO log (note) VALUES ('early')");
    site.shell(&script);
    assert_eq!(Site::notes(&site.start("joined")), "early");
    assert_eq!(Site::notes(&site.start("past")), "early");
}

#[test]
fn the_help_opens_with_three_commands() {
    let help = Lab::new().ok("--help").out;
    let opening = help.split("Usage:").next().unwrap().lines();
    let named = opening.filter_map(|line| line.trim().strip_prefix("pbackup ")?.split(' ').next());
    assert_eq!(named.collect::<Vec<_>>(), ["take", "verify", "restore"]);
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let lab = Lab::new();
    fs::write(lab.path("script"), lab.ok("completions bash").out).unwrap();
    for (typed, offered) in [
        ("wal-p", "wal-push"),
        ("restore --target-im", "--target-immediate"),
        ("take -F p", "plain"),
    ] {
        let script = format!(
            "source ./script; COMP_WORDS=(pbackup {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _pbackup pbackup ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        assert_eq!(
            run(Command::new("bash").args(["-c", &script]).current_dir(lab.path(""))).trim(),
            offered
        );
    }
    lab.ok("completions zsh").says("#compdef pbackup");
}

#[test]
fn each_command_has_a_manual_page_with_all_that_its_help_has() {
    let lab = Lab::new();
    lab.ok("man -o man1");
    assert_eq!((lab.mode("man1"), lab.mode("man1/pbackup.1")), (0o755, 0o644));
    let (commands, index) = (commands(&lab), lab.ok("man").out.replace("\\-", "-"));
    assert_eq!(fs::read_dir(lab.path("man1")).unwrap().count(), commands.len() + 1);
    for command in commands {
        assert!(index.contains(&format!("pbackup-{command}(1)")), "{index}");
        let page = fs::read_to_string(lab.path(format!("man1/pbackup-{command}.1"))).unwrap();
        let (page, help) = (
            page.replace("\\-", "-").replace("\\*(Aq", "'").replace("\\\\", "\\"),
            lab.ok(&format!("{command} --help")).out,
        );
        let flags = help.split_whitespace().filter(|word| word.starts_with("--"));
        let examples =
            help.split_once("Examples:\n").unwrap().1.lines().take_while(|line| !line.is_empty());
        for text in flags.map(|flag| flag.trim_end_matches([',', ';'])).chain(examples) {
            assert!(page.contains(text.trim()), "the page of {command} lacks {text:?}:\n{page}");
        }
    }
}

#[test]
fn the_manual_lists_exactly_the_warning_codes() {
    let rows = include_str!("../../docs/reference/warnings.md").lines();
    let mut listed: Vec<_> =
        rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    listed.sort_unstable();
    let codes = engine::WarningCode::ALL.iter().map(ToString::to_string);
    assert_eq!(listed, codes.collect::<Vec<_>>());
}

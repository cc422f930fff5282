//! What a terminal, a log and a closed pipe get.

use std::fs::File;
use std::io::Read;
use std::process::Command;

use crate::reporting::slow_source;
use crate::support::{Lab, Runner, sample_tree};

/// What `command` shows on a terminal of that width, with both its streams there.
fn shown(mut command: Command, columns: u16) -> String {
    let size = nix::pty::Winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut child =
        command.stdout(terminal.slave.try_clone().unwrap()).stderr(terminal.slave).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal ends with an error, not with an end of file.
    let _ = File::from(terminal.master).read_to_end(&mut shown);
    child.wait().unwrap();
    String::from_utf8(shown).unwrap().replace("\r\n", "\n")
}

fn lab_with(environment: &[(&'static str, &str)]) -> Lab {
    let mut lab = Lab::new();
    lab.environment.extend(environment.iter().map(|(name, value)| (*name, (*value).into())));
    lab
}

#[test]
fn progress_is_a_bar_that_fits_a_terminal_and_lines_elsewhere() {
    let mut lab = lab_with(&[("TERM", "xterm"), ("NO_COLOR", "1")]);
    slow_source(&lab);
    let log = lab.ok("take source -o lines -P -r 10M").says(" left\n").says("100 %").log;
    assert!(!log.contains(['\r', '\x1b']), "{log:?}");

    for (columns, detail) in [(100, "of 24.0 MiB"), (40, " left")] {
        let shown = shown(lab.command(&format!("take source -o bar{columns} -r 20M")), columns);
        let (progress, _) = shown.split_once("Full backup").unwrap();
        assert!(progress.contains(detail) && progress.contains('█'), "{shown:?}");
        let frames = progress.split('\r').map(console::measure_text_width);
        assert_eq!(frames.max(), Some(columns.into()), "{shown:?}");
    }
    lab.environment = vec![("TERM", "dumb".into())];
    let shown = shown(lab.command("take source -o dumb -P"), 80);
    assert!(shown.contains("100 %") && !shown.contains('\x1b'), "{shown:?}");
}

#[test]
fn colour_needs_a_terminal_and_no_no_color() {
    let colourful = [("TERM", "xterm")];
    for line in ["--help", "info nowhere", "take --nonsense"] {
        assert!(shown(lab_with(&colourful).command(line), 80).contains('\x1b'), "{line}");
        let plain = shown(lab_with(&[colourful[0], ("NO_COLOR", "1")]).command(line), 80);
        let piped = lab_with(&colourful).run(line);
        assert!(!format!("{plain}{}{}", piped.out, piped.log).contains('\x1b'), "{line}");
    }
}

#[test]
fn shares_are_bars_chains_are_trees_and_both_fit_a_narrow_terminal() {
    let lab = lab_with(&[("PBACKUP_REPO", "a")]);
    sample_tree(&lab.path("source"));
    lab.ok("init a b");
    let take =
        |flags| lab.json(&format!("take source -N {flags}"))["id"].as_str().unwrap().to_owned();
    let ids = ["--copies 2", "-i latest", "-i latest", "-i latest-full"].map(take);
    let info = lab.ok("info latest-full").out;
    assert_eq!(info.matches("█████░░░░░  50 %").count(), 2, "{info}");
    let list = lab.ok("list").out;
    let tree: Vec<_> =
        list.lines().filter_map(|line| line.split_once("Z-")).map(|(lead, _)| lead).collect();
    let leads = ["", "├ ", "│ ", "└ "].iter().zip(&ids);
    assert_eq!(tree, leads.map(|(lead, id)| format!("{lead}{}", &id[..15])).collect::<Vec<_>>());

    for (line, piped) in [("info latest-full", info), ("list", list)] {
        assert_eq!(shown(lab.command(line), 300), piped);
        let narrow = shown(lab.command(line), 50);
        assert!(narrow.split_whitespace().eq(piped.split_whitespace()), "{narrow}");
        let fits = |line: &str| line.chars().count() <= 50 || !line.trim().contains(' ');
        assert!(narrow.lines().all(fits), "{narrow}");
    }
}

#[test]
fn a_closed_pipe_is_no_failure_and_a_full_one_is() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    for line in [
        "--help",
        "take source -o out -v -P",
        "info out",
        "info out --json",
        "completions bash",
        "man",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = lab.command(line).stdout(writer.try_clone().unwrap()).stderr(writer).status();
        assert_eq!(status.unwrap().code(), Some(0), "{line}");
    }
    lab.ok("verify out");
    for (line, status) in [("--help", 1), ("info out", 1), ("take source -o kept", 3)] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        assert_eq!(
            lab.command(line).stdout(full).output().unwrap().status.code(),
            Some(status),
            "{line}"
        );
    }
    lab.ok("verify kept");
}

#[test]
fn a_long_message_breaks_between_its_words() {
    let lab = lab_with(&[("NO_COLOR", "1")]);
    let (piped, narrow) =
        (lab.run("list --repo nowhere").log, shown(lab.command("list --repo nowhere"), 40));
    assert_eq!(piped.lines().filter(|line| line.len() > 40).count(), 2, "{piped}");
    assert!(narrow.split_whitespace().eq(piped.split_whitespace()), "{narrow}");
    assert!(narrow.lines().all(|line| line.len() <= 40 || !line.trim().contains(' ')), "{narrow}");
}

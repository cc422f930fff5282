//! Every command of the manual's procedures, on Debian's layout, with what the manual says it prints.

mod bad_days;
mod host;
mod page;
mod tasks;

use std::fs;
use std::path::Path;

use testkit::{Postgres, as_server_user};

use self::host::DebianHost;
use self::page::{Page, manual};

/// What `find` prints in the manual.
const FOUND: &str = "20261223T020000Z-5f0c2a91c3d8 --target-xid 8812 --target-exclusive";

/// The arguments that `find` gives in `output` for its last transaction.
fn found(output: &str) -> &str {
    output.lines().rev().find_map(|line| line.strip_prefix("  restore   ")).unwrap()
}

#[test]
fn the_tutorial_gets_its_table_back() {
    let Some(postgres) = Postgres::newest() else { return };
    let host = DebianHost::bare();
    let mut page = Page::open(&host, "tutorial.md");
    page.run_as(|| as_server_user("bash"));
    page.put("/usr/lib/postgresql/17/bin", postgres.bindir().to_str().unwrap());
    page.run_until("## 5.");
    let output = page.run();
    page.put(FOUND, found(&output));
    assert!(page.run().ends_with("\n3000\n"));
    page.finish();
    assert!(!host.path("home/practice").exists());
}

#[test]
fn a_repository_of_release_1_is_taken_over() {
    let Some(host) = DebianHost::with_shop() else { return };
    Page::open(&host, "tasks/set-up-by-hand.md").finish();
    Page::open(&host, "upgrading.md").finish();
    host.ok("sudo -u postgres pbackup expire --cluster main");
    host.assert_restores_orders();
}

#[test]
fn every_procedure_has_a_test() {
    let tests =
        [include_str!("procedures/tasks.rs"), include_str!("procedures/bad_days.rs")].concat();
    for folder in ["tasks", "bad-days"] {
        for page in fs::read_dir(manual().join(folder)).unwrap() {
            let name = format!("{folder}/{}", page.unwrap().file_name().display());
            assert!(tests.contains(&format!("\"{name}\"")), "no test opens {name}");
            assert!(include_str!("../../docs/README.md").contains(&name), "{name} is not listed");
        }
    }
}

#[test]
fn every_link_of_the_manual_leads_to_a_page_and_a_heading() {
    let anchors = |page: &Path| -> Vec<String> {
        let text = fs::read_to_string(page).unwrap().to_lowercase();
        let headings = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
        let is_kept = |it: &char| it.is_alphanumeric() || " -_".contains(*it);
        headings
            .map(|(_, it)| String::from_iter(it.chars().filter(is_kept)).replace(' ', "-"))
            .collect()
    };
    let folders = ["..", ".", "tasks", "bad-days", "reference"].map(|it| manual().join(it));
    let files =
        folders.iter().flat_map(|it| fs::read_dir(it).unwrap()).map(|it| it.unwrap().path());
    let mut broken = Vec::new();
    for page in files.filter(|it| it.extension().is_some_and(|end| end == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists()
                || !anchor.is_empty() && !anchors(&target).iter().any(|it| it == anchor)
            {
                broken.push(format!("{}: {link}", page.file_name().unwrap().display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

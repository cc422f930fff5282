//! Remote storage: S3 as it really behaves, Azure and SFTP.

mod accounts;
mod azure;
mod conformance;
mod everywhere;
mod object_lock;
mod requests;
mod s3_faults;
mod sftp;

use std::fs;

use crate::support::{Lab, Runner, Site, Tree, noise, sample_tree};

pub type Environment = Vec<(&'static str, String)>;

/// With a source that compresses to three parts on S3.
pub fn lab_with(environment: Environment) -> Lab {
    let mut lab = Lab::new();
    lab.environment = environment;
    sample_tree(&lab.path("source"));
    fs::write(lab.path("source/large"), noise(7, 40 << 20)).unwrap();
    lab
}

#[track_caller]
pub fn assert_restores(lab: &Lab, backup: &str) {
    lab.ok(&format!("combine {backup} -N -o restored"));
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), backup);
    lab.remove("restored");
}

/// The start of a command that a server of `site` can run with `environment`.
fn for_server(site: &Site, environment: &Environment) -> String {
    let variables: String = environment
        .iter()
        .map(|(name, it)| format!("{name}=\"{}\" ", it.replace('%', "%%")))
        .collect();
    format!("TMPDIR={} {variables}{}", site.lab.path("").display(), site.program().display())
}

/// A policy of the manual, by the name of its job, for `s3://locked/pg`.
fn policy(job: &str) -> String {
    let manual = include_str!("../../docs/reference/storage.md");
    let row = manual.lines().find(|line| line.starts_with(&format!("| {job} |"))).unwrap();
    let actions: Vec<_> =
        row.split('`').filter(|it| it.starts_with("s3:")).map(|it| format!("{it:?}")).collect();
    let frame = manual.split_once("```json\n").unwrap().1.split_once("```").unwrap().0;
    frame.replace("ACTIONS", &actions.join(",")).replace("backups", "locked")
}

//! The engine knows no command line or terminal, and its errors have types.

use crate::source;

const NOT_FOR_THE_ENGINE: [&str; 4] = ["clap", "console", "indicatif", "anyhow"];

fn forbidden_in(manifest: &str) -> Vec<&'static str> {
    let words: Vec<&str> = (manifest.lines())
        .filter(|line| !line.starts_with('#') && !line.starts_with("description"))
        .flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric()))
        .collect();
    (NOT_FOR_THE_ENGINE.into_iter()).filter(|name| words.contains(name)).collect()
}

#[test]
fn the_engine_depends_on_nothing_of_the_command_line() {
    let found = forbidden_in(&source::read("crates/engine/Cargo.toml"));
    assert!(found.is_empty(), "the engine's Cargo.toml names {found:?}");
}

#[test]
fn a_forbidden_dependency_is_found_under_any_name() {
    let manifest = "# Not console.\nclap.workspace = true\nerrors = { package = \"anyhow\" }";
    assert_eq!(forbidden_in(manifest), ["clap", "anyhow"]);
}

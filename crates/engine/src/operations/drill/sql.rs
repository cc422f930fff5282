//! The user's own checks, which psql runs. One fails by an error, or by a row of booleans that is not all true.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::During;
use crate::private_server::{Installation, PORT, PrivateServer, client};
use crate::{Message, Result, Task};

const FILE_BYTES_MAX: usize = 64 << 20;
/// How psql shows a boolean.
const TRUE: &str = "t";
const FALSE: &str = "f";
/// A check of an empty table often gives that.
const NULL: &str = "(null)";
/// After these, psql shows a `false` in a way that would pass.
const RESTYLING: [&str; 6] = [r"\x", r"\gx", r"\a", r"\f", r"\H", r"\pset"];
const LINES_SHOWN: usize = 20;

pub struct SqlChecks(Vec<(PathBuf, Command)>);

/// What one file has given.
pub struct SqlOutcome {
    pub file: PathBuf,
    /// The first of its rows.
    pub rows: Vec<String>,
    pub problem: Option<Message>,
}

impl SqlChecks {
    /// Before the restore, which may take long.
    pub fn prepare(files: &[PathBuf], installation: &Installation, task: &Task) -> Result<Self> {
        let prepare = |file: &PathBuf| {
            let text =
                task.disk.read(file, FILE_BYTES_MAX).map_err(|why| error!(Usage, "{why}"))?;
            if text.trim_ascii().is_empty() {
                fail!(Usage, "{file:?} is empty, and so would check nothing");
            }
            // psql would drop the rest of each line, and pass.
            if text.contains(&0) {
                fail!(
                    Usage,
                    "{file:?} is not text in UTF-8\nhint: Save it as UTF-8, and not as UTF-16."
                );
            }
            if let Some(command) = restyling(&String::from_utf8_lossy(&text)) {
                fail!(
                    Usage,
                    "{file:?} changes how psql shows rows, so a false would go unnoticed\nhint: Remove {command} from it."
                );
            }
            let flags = [
                "psql",
                "-XAtqw",
                "-v",
                "ON_ERROR_STOP=1",
                "-P",
                "pager=off",
                "-P",
                &format!("null={NULL}"),
                "-f",
            ]
            .map(OsString::from);
            let words = [&flags[..], &[std::path::absolute(file)?.into()]].concat();
            Ok((file.clone(), client::command(&words, installation)?))
        };
        files.iter().map(prepare).collect::<Result<_>>().map(Self)
    }

    /// Each starts in the first of `databases`, or in the server's usual one.
    pub fn run(
        self,
        server: &mut PrivateServer<'_>,
        databases: &[String],
        task: &Task,
    ) -> Result<Vec<SqlOutcome>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let (user, usual, _) = server.enter()?;
        let run = |(file, mut command): (PathBuf, Command)| {
            task.step(format!("running {file:?}"));
            let [out, log] = ["sql-out", "sql-log"].map(|name| server.socket().join(name));
            let create = |path: &Path| {
                std::fs::File::create(path).during(|| message!("could not create {path:?}"))
            };
            command
                .stdin(Stdio::null())
                .stdout(create(&out)?)
                .stderr(create(&log)?)
                .env_remove("PGOPTIONS");
            command
                .env("PGHOST", server.socket())
                .env("PGPORT", PORT.to_string())
                .env("PGUSER", &user);
            command
                .env("PGDATABASE", databases.first().map_or(usual, String::as_str))
                .env("PGCLIENTENCODING", "UTF8");
            let status = client::attend(&mut command, task)?;
            let read = |path| {
                task.disk
                    .read(path, FILE_BYTES_MAX)
                    .map(|it| String::from_utf8_lossy(&it).into_owned())
            };
            let (out, log) = (read(&out)?, read(&log)?);
            let problem =
                match out.lines().enumerate().find_map(|(at, row)| Some((at, untrue(row)?))) {
                    _ if !status.success() => {
                        let said = log
                            .lines()
                            .rfind(|line| line.starts_with("psql:"))
                            .or(log.lines().next_back());
                        Some(message!("{file:?} has failed: {}", said.unwrap_or_default()))
                    }
                    Some((at, value)) => Some(message!(
                        "{file:?} has given {value}, in row {} of its output",
                        at + 1
                    )),
                    None => None,
                };
            Ok(SqlOutcome {
                rows: out.lines().take(LINES_SHOWN).map(Into::into).collect(),
                file,
                problem,
            })
        };
        self.0.into_iter().map(run).collect()
    }
}

/// The first of psql's commands in `text` that changes how rows are shown.
fn restyling(text: &str) -> Option<&str> {
    let lines = text
        .lines()
        .filter(|line| !line.trim_start_matches(['\u{FEFF}', ' ', '\t']).starts_with("--"));
    let mut commands = lines.flat_map(|line| {
        // A quote may also stand in a name or a comment, or end a string of several lines.
        let (quotes, mut before) = (line.matches('\'').count(), 0);
        line.char_indices().filter_map(move |(at, it)| {
            before += usize::from(it == '\'');
            let is_quoted = before % 2 == 1 && (quotes - before) % 2 == 1;
            (it == '\\' && !is_quoted).then(|| &line[at..])
        })
    });
    commands.find_map(|rest| {
        let end = rest[1..].find(|it: char| it.is_whitespace() || r";\".contains(it));
        let (command, arguments) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
        let has_options = command == r"\g" && arguments.trim_start().starts_with('(');
        (has_options || RESTYLING.contains(&command)).then_some(command)
    })
}

/// Names the first value that is not true, in a row of nothing but booleans.
fn untrue(row: &str) -> Option<&'static str> {
    let values = || row.split('|');
    if !values().all(|value| [TRUE, FALSE, NULL].contains(&value)) {
        return None;
    }
    values().find(|value| *value != TRUE).map(|value| if value == NULL { "null" } else { "false" })
}

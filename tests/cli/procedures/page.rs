//! Following a page of the manual, one block at a time.
//!
//! A `sh` or `cron` block is run, and a `toml` block is merged into the configuration. A `text`
//! block is what the one before it prints, apart from numbers, ids and what `…` leaves out.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use regex::Regex;
use testkit::PATIENCE;

use super::host::DebianHost;
use crate::support::Run;

pub struct Page<'a> {
    host: &'a DebianHost,
    steps: VecDeque<Step>,
    /// The reader's own values, for those of the manual.
    values: Vec<(String, String)>,
    bash: fn() -> Command,
}

struct Step {
    /// All between the step before and this one.
    prose: String,
    language: String,
    text: String,
    prints: String,
}

pub fn manual() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

impl<'a> Page<'a> {
    pub fn open(host: &'a DebianHost, name: &str) -> Self {
        let text = fs::read_to_string(manual().join(name)).unwrap();
        let (mut parts, mut steps) = (text.split("```"), VecDeque::<Step>::new());
        while let Some((prose, block)) = parts.next().zip(parts.next()) {
            match block.split_once('\n').unwrap() {
                ("text", prints) => steps.back_mut().unwrap().prints = prints.into(),
                (language, text) => steps.push_back(Step {
                    prose: prose.into(),
                    language: language.into(),
                    text: text.into(),
                    prints: String::new(),
                }),
            }
        }
        Self { host, steps, values: Vec::new(), bash: || Command::new("bash") }
    }

    pub fn run_as(&mut self, bash: fn() -> Command) {
        self.bash = bash;
    }

    /// From now on, `value` is typed in place of `example`.
    pub fn put(&mut self, example: &str, value: &str) {
        assert!(self.steps.iter().any(|step| step.text.contains(example)), "no step has {example}");
        self.values.push((example.into(), value.into()));
    }

    /// Takes the next step, and gives its output.
    #[track_caller]
    pub fn run(&mut self) -> String {
        self.run_exiting(0)
    }

    #[track_caller]
    pub fn run_exiting(&mut self, status: i32) -> String {
        let step = self.steps.pop_front().expect("the page has ended");
        let output = self.attempt(&step).exits(status).out;
        if let Some(line) = self.first_missing(&step, &output) {
            panic!("{}does not print {line:?}:\n{output}", step.text);
        }
        output
    }

    /// For a step that the reader repeats until it prints what the manual says.
    #[track_caller]
    pub fn repeat(&mut self) -> String {
        let (step, began) = (self.steps.pop_front().expect("the page has ended"), Instant::now());
        loop {
            let Run { status, out, .. } = self.attempt(&step);
            if status == 0 && self.first_missing(&step, &out).is_none() {
                return out;
            }
            assert!(
                began.elapsed() < PATIENCE,
                "{}keeps printing:
{out}",
                step.text
            );
            thread::sleep(Duration::from_millis(200));
        }
    }

    /// Takes the steps before the one whose prose has `words`.
    #[track_caller]
    pub fn run_until(&mut self, words: &str) {
        while !self.steps.front().expect(words).prose.contains(words) {
            self.run();
        }
    }

    /// Passes over the steps before the one whose prose has `words`.
    pub fn skip_to(&mut self, words: &str) {
        while !self.steps.front().expect(words).prose.contains(words) {
            self.steps.pop_front();
        }
    }

    /// Takes all other steps.
    #[track_caller]
    pub fn finish(mut self) {
        while !self.steps.is_empty() {
            self.run();
        }
    }

    fn attempt(&self, step: &Step) -> Run {
        let put =
            |text: String, (it, value): &(String, String)| text.replace(&self.host.real(it), value);
        let text = self.values.iter().fold(self.host.real(&step.text), put);
        let script = match &*step.language {
            "sh" => text,
            "cron" => (text.lines().map(|line| line.splitn(6, ' ').last().unwrap()))
                .map(|job| format!("sudo -u postgres sh -c '{job}'\n"))
                .collect(),
            "toml" => {
                self.configure(&text);
                String::new()
            }
            other => panic!("the test does not run {other:?}"),
        };
        self.host.shell((self.bash)(), &script)
    }

    /// Each of `lines` replaces the line with its key, or goes to the end of the file.
    fn configure(&self, lines: &str) {
        let path = self.host.path("etc/pbackup.toml");
        let key = |line: &str| line.split(' ').next().unwrap().to_owned();
        let old = fs::read_to_string(&path).unwrap();
        let kept = old.lines().filter(|old| lines.lines().all(|new| key(new) != key(old)));
        fs::write(path, Vec::from_iter(kept.chain([lines])).join("\n")).unwrap();
    }

    fn first_missing<'s>(&self, step: &'s Step, output: &str) -> Option<&'s str> {
        let output = blurred(&self.host.as_in_manual(output));
        let mut rest = &*output;
        step.prints.lines().find(|line| {
            // A line has to be whole, but for what it leaves out.
            let parts = Vec::from_iter(blurred(line).split('…').map(|it| regex::escape(it.trim())));
            let whole = Regex::new(&format!("(?m)^{}$", parts.join(".*"))).unwrap();
            *line != "…"
                && !line.is_empty()
                && whole.find(rest).map(|it| rest = &rest[it.end()..]).is_none()
        })
    }
}

/// Without what differs from run to run: numbers with their units, ids, keys, plurals and padding.
fn blurred(text: &str) -> String {
    let rules = [
        (r"[0-9A-Za-z]*[0-9][0-9A-Za-z]*(\.[0-9]+)?( ([KMGT]iB|B|s|min|h)(?-u:\b))?", "0"),
        (r"s(?-u:\b)", ""),
        (" +", " "),
        ("(?m)^ | $", ""),
    ];
    let blur =
        |text: String, (pattern, by)| Regex::new(pattern).unwrap().replace_all(&text, by).into();
    rules.into_iter().fold(text.into(), blur)
}

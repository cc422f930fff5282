//! What is said to a person, in the three parts that PostgreSQL gives it.

use std::fmt;
use std::sync::LazyLock;

use regex::Regex;

/// A secret that was typed in the wrong place comes back as a path or a name. The groups keep what
/// tells its kind: a password in a connection string, one in a URI, a signed URL, and an age key.
static SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let kinds = [
        r#"((?i-u:password) *=)(?:\\.|[^"\n])*"#,
        r#"(://[^ "/:@]*:)[^ "\n]*@[^ "\n]*"#,
        r#"((?:^|[ "'])[[:word:].-]+:)[^/ "\n]+@[^ "\n]*"#,
        r#"([?&](?i-u:sig|x-amz-signature|x-amz-security-token)=)[^ "\n]*"#,
        "((?i-u:AGE-SECRET-KEY-))[[:alnum:]-]+",
    ];
    Regex::new(&kinds.join("|")).expect("it is a constant")
});

/// Like `format!`. A line that starts with `detail: ` or `hint: ` begins that part.
#[doc(hidden)]
#[macro_export]
macro_rules! message {
    ($($text:tt)*) => { $crate::Message::of(format_args!($($text)*)) };
}

/// The text of an error, a warning, a notice or a problem. It displays a line for each part.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Message {
    /// What has happened.
    pub text: String,
    /// The facts behind that, in whole sentences.
    pub detail: Option<String>,
    /// What to do about it.
    pub hint: Option<String>,
}

impl Message {
    /// Sorts the lines of `shown` into their parts. That is the form in which the errors of all
    /// our crates display, so one that is put into another's text keeps its detail and its hint.
    #[doc(hidden)]
    pub fn of(shown: impl fmt::Display) -> Self {
        let (mut parts, mut current) = ([const { String::new() }; 3], 0);
        for line in SECRET.replace_all(&shown.to_string(), "$1$2$3$4$5***").split('\n') {
            let labelled = [(1, "detail: "), (2, "hint: ")]
                .into_iter()
                .find_map(|(part, label)| Some((part, ' ', line.strip_prefix(label)?)));
            let (part, separator, line) = labelled.unwrap_or((current, '\n', line));
            current = part;
            let part = &mut parts[current];
            part.extend((!part.is_empty()).then_some(separator));
            part.push_str(line);
        }
        let [text, detail, hint] = parts;
        let [detail, hint] = [detail, hint].map(|part| Some(part).filter(|it| !it.is_empty()));
        Self { text, detail, hint }
    }

    /// All the parts in a row, for a table or a status field.
    pub fn one_line(&self) -> String {
        let join = |line: String, part: &String| match line.ends_with(['.', '?']) {
            true => format!("{line} {part}"),
            false => format!("{line}. {part}"),
        };
        self.detail.iter().chain(&self.hint).fold(self.text.clone(), join)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)?;
        self.detail.iter().try_for_each(|detail| write!(out, "\ndetail: {detail}"))?;
        self.hint.iter().try_for_each(|hint| write!(out, "\nhint: {hint}"))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_inner_message_keeps_its_parts_inside_an_outer_one() {
        let inner = message!("it is full\ndetail: These are:\n  a\n  b\nhint: Free some space.");
        let outer = message!("could not write: {inner}\nhint: Then try again.");
        assert_eq!(outer.text, "could not write: it is full");
        assert_eq!(outer.detail.as_deref(), Some("These are:\n  a\n  b"));
        assert_eq!(outer.hint.as_deref(), Some("Free some space. Then try again."));
        assert_eq!(message!("{outer}"), outer);
        assert_eq!(message!("gone\nhint: Look.").one_line(), "gone. Look.");
    }

    #[test]
    fn a_secret_is_hidden_and_an_ordinary_name_is_not() {
        for (typed, shown) in [
            (r#"host=a password = 'se"same' port=1"#, "host=a password =***"),
            ("s3://AKIA:/se/same@bucket/pg", "s3://AKIA:***"),
            ("az://c/x?sv=1&sig=sesame", "az://c/x?sv=1&sig=***"),
            ("postgres:sesame@db/postgres", "postgres:***"),
            ("AGE-SECRET-KEY-PQ-1SESAME", "AGE-SECRET-KEY-***"),
            ("postgresql://backup@db:5432/postgres", "postgresql://backup@db:5432/postgres"),
            ("/mnt/02:00/postgresql@17/a=b", "/mnt/02:00/postgresql@17/a=b"),
            ("/mnt/nfs:pg@02:00/full", "/mnt/nfs:pg@02:00/full"),
        ] {
            assert_eq!(message!("{typed:?} is gone").text, format!("{shown:?} is gone"));
        }
    }
}

//! What a stream leads to, and text that is safe to show there.

use console::{Style, Term};

/// A stream's terminal. The default is a file or a pipe.
#[derive(Clone, Copy, Default)]
pub struct Screen {
    pub columns: Option<usize>,
    pub has_colour: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Screens {
    pub out: Screen,
    pub log: Screen,
}

impl Screens {
    /// Those of this process. NO_COLOR and TERM=dumb turn colour off.
    pub fn detect() -> Self {
        let screen = |term: Term| Screen {
            columns: term.is_term().then(|| term.size().1.into()),
            has_colour: term.features().colors_supported(),
        };
        Self { out: screen(Term::stdout()), log: screen(Term::stderr()) }
    }
}

impl Screen {
    pub fn paint(self, text: &str, style: Style) -> String {
        style.force_styling(self.has_colour).apply_to(text).to_string()
    }
}

/// Names and labels come from outside, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter != '\n' && is_unsafe(letter) {
            safe.extend(letter.escape_default());
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Control codes, and the marks that turn the direction of text.
pub fn is_unsafe(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

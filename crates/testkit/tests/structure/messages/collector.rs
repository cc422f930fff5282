//! Finding the template of each message in the source.

use std::collections::BTreeMap;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;

use crate::source::Crate;

pub const DETAIL: &str = "\ndetail: ";
pub const HINT: &str = "\nhint: ";

/// The engine's macros. They take a message, after a kind if it is an error's.
const MACROS: [&str; 3] = ["message", "fail", "error"];

/// Any phrase in the source counts as a message or a part of one, so that none can be missed,
/// unless it is an argument of one of these: for a bug, a step, the log or a row of a result.
const OTHER_CALLS: &[&str] = &[
    "expect",
    "assert!",
    "assert_eq!",
    "debug_assert!",
    "unreachable!",
    "step",
    "phase",
    "info!",
    "debug!",
    "tracing::error!",
    "row",
    "say",
    "saying",
    "headline",
    "cells",
    "contains",
    "ends_with",
];
/// Or it lies in one of these files, which have results, help or shell commands.
const OTHER_FILES: &[&str] = &[
    "cli/src/commands/",
    "cli/src/ui/",
    "engine/src/bottleneck.rs",
    "engine/src/operations/probe.rs",
    "engine/src/preparation/recovery.rs",
    "engine/src/units.rs",
];

#[derive(Debug, PartialEq)]
pub struct Template {
    /// The kind of an error.
    pub kind: Option<String>,
    /// The message, with any detail and hint on lines of their own.
    pub text: String,
}

/// For each file that has any, its templates in the order of the source.
pub fn collect(crates: &[Crate]) -> BTreeMap<&str, Vec<Template>> {
    let mut files = BTreeMap::<&str, Collector>::new();
    for module in crates.iter().flat_map(|krate| &krate.modules) {
        let collector = files.entry(&module.file).or_default();
        let counts = !OTHER_FILES.iter().any(|it| module.file.contains(it));
        module.items.iter().for_each(|item| collector.scan(&trees(item.to_token_stream()), counts));
    }
    files.retain(|_, collector| !collector.0.is_empty());
    files.into_iter().map(|(file, collector)| (file, collector.0)).collect()
}

fn trees(tokens: TokenStream) -> Vec<TokenTree> {
    tokens.into_iter().collect()
}

fn string(token: &TokenTree) -> Option<String> {
    syn::parse2::<syn::LitStr>(token.clone().into()).ok().map(|literal| literal.value())
}

/// Two words in a row, in a text that is no SQL and no heading.
fn is_phrase(text: &str) -> bool {
    let is_word = |word: &&str| {
        word.len() > 1 && word.trim_end_matches([',', ':']).chars().all(char::is_lowercase)
    };
    let words: Vec<_> = text.split(' ').collect();
    (text.ends_with('.') || !text.trim_start().starts_with(char::is_uppercase))
        && words.windows(2).any(|pair| pair.iter().all(is_word))
}

fn is_mark(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(mark) if mark.as_char() == wanted)
}

/// The path that `tokens` end in, with `::` before each name and with the `!` of a macro.
fn callee(mut tokens: &[TokenTree]) -> String {
    let mut path = String::new();
    if let [rest @ .., last] = tokens
        && is_mark(last, '!')
    {
        (tokens, path) = (rest, "!".into());
    }
    while let [rest @ .., TokenTree::Ident(name)] = tokens {
        path = format!("::{name}{path}");
        match rest {
            [rest @ .., a, b] if is_mark(a, ':') && is_mark(b, ':') => tokens = rest,
            [rest @ .., dot] if is_mark(dot, '.') => tokens = rest,
            _ => break,
        }
    }
    path
}

#[derive(Default)]
struct Collector(Vec<Template>);

impl Collector {
    fn add(&mut self, kind: Option<String>, text: String) {
        // Labels and placeholders alone only pass another message on.
        let bare = text.replace(DETAIL, "").replace(HINT, "");
        let mut outside = bare.split('{').map(|it| it.split_once('}').map_or(it, |it| it.1));
        let has_words = outside.any(|part| part.contains(char::is_alphabetic));
        let template = Template { kind, text };
        if has_words && !self.0.contains(&template) {
            self.0.push(template);
        }
    }

    /// With `counts`, phrases outside the macros are collected too.
    fn scan(&mut self, tokens: &[TokenTree], counts: bool) {
        for (index, token) in tokens.iter().enumerate() {
            let TokenTree::Group(group) = token else {
                let is_message = |text: &String| {
                    text.contains(DETAIL) || text.contains(HINT) || counts && is_phrase(text)
                };
                string(token).into_iter().filter(is_message).for_each(|text| {
                    // A whole sentence by itself is a hint that several messages share.
                    let is_hint = text.ends_with('.') && !text.contains('\n');
                    self.add(None, if is_hint { format!("{HINT}{text}") } else { text })
                });
                continue;
            };
            let (inner, callee) = (trees(group.stream()), callee(&tokens[..index]));
            let is_attribute = group.delimiter() == Delimiter::Bracket
                && tokens[..index].last().is_some_and(|last| is_mark(last, '#'));
            match &inner[..] {
                [TokenTree::Ident(name), TokenTree::Group(arguments)]
                    if is_attribute && name == "error" =>
                {
                    self.scan_arguments(&trees(arguments.stream()));
                }
                _ if is_attribute
                    || OTHER_CALLS.iter().any(|name| callee.ends_with(&format!("::{name}"))) => {}
                _ if MACROS.iter().any(|name| callee.ends_with(&format!("::{name}!"))) => {
                    self.scan_arguments(&inner);
                }
                _ => self.scan(&inner, counts),
            }
        }
    }

    /// Takes the arguments of one of the engine's macros, or of `#[error]`.
    fn scan_arguments(&mut self, tokens: &[TokenTree]) {
        let (mut kind, mut text, mut others) = (None, None::<String>, Vec::new());
        for argument in tokens.split(|token| is_mark(token, ',')) {
            match (argument, argument.last().and_then(string), &text) {
                ([_], Some(message), None) => text = Some(message),
                ([.., last], _, None) => {
                    kind = Some(last.to_string()).filter(|it| it.starts_with(char::is_uppercase));
                    others.push(argument);
                }
                _ => others.push(argument),
            }
        }
        if let Some(text) = text {
            self.add(kind, text);
        }
        others.into_iter().for_each(|argument| self.scan(argument, true));
    }
}

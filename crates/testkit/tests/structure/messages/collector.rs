//! Finding the template of each message in the source.

use std::collections::BTreeMap;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;

use crate::source::Crate;

pub const DETAIL: &str = "\ndetail: ";
pub const HINT: &str = "\nhint: ";

/// The engine's macros. They take a message, `detail:` and `hint:`, after a kind or a code.
const MACROS: [&str; 5] = ["message", "fail", "error", "ensure", "warning"];

/// Functions, variants and macros whose arguments are messages, or parts of one. Each is the end
/// of a path, and every string of several words in its arguments is collected.
const RECEIVERS: &[&str] = &[
    "Error::limit",
    "Error::new",
    "Self::limit",
    "Self::Protocol",
    "Error::other",
    "Failure::Authentication",
    "Failure::Protocol",
    "Failure::unexpected",
    "BadCertificate::Invalid",
    "SettingsProblem::Uri",
    "Attempt::Unsupported",
    "bad_column",
    "bad_key",
    "fail",
    "invalid",
    "invalid!",
    "malformed",
    "require!",
    "unusable",
    "warnings.push",
];

/// Variables that hold a message, or a part of one, on its way to such a receiver.
const VARIABLES: &[&str] = &["cause", "problem", "expected"];

#[derive(Debug, PartialEq)]
pub struct Template {
    /// The kind of an error, or the code of a warning.
    pub kind: Option<String>,
    /// The message, with any detail and hint on lines of their own.
    pub text: String,
}

/// For each file that has any, its templates in the order of the source.
pub fn collect(crates: &[Crate]) -> BTreeMap<&str, Vec<Template>> {
    let mut files = BTreeMap::<&str, Collector>::new();
    for module in crates.iter().flat_map(|krate| &krate.modules) {
        let collector = files.entry(&module.file).or_default();
        module.items.iter().for_each(|item| collector.scan(&trees(item.to_token_stream()), false));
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

    fn scan(&mut self, tokens: &[TokenTree], is_received: bool) {
        let mut is_assigned = false;
        for (index, token) in tokens.iter().enumerate() {
            if let [.., TokenTree::Ident(keyword), TokenTree::Ident(name)] = &tokens[..index] {
                is_assigned |= keyword == "let" && VARIABLES.iter().any(|it| name == it);
            }
            is_assigned &= !is_mark(token, ';');
            let is_received = is_received || is_assigned;
            let TokenTree::Group(group) = token else {
                let is_message = |text: &String| {
                    text.contains(DETAIL)
                        || text.contains(HINT)
                        || is_received && text.contains(' ')
                };
                string(token).into_iter().filter(is_message).for_each(|text| self.add(None, text));
                continue;
            };
            let (inner, callee) = (trees(group.stream()), callee(&tokens[..index]));
            let is_attribute = group.delimiter() == Delimiter::Bracket
                && tokens[..index].last().is_some_and(|last| is_mark(last, '#'));
            match &inner[..] {
                [TokenTree::Ident(name), ..] if is_attribute && name == "doc" => {}
                [TokenTree::Ident(name), TokenTree::Group(arguments)]
                    if is_attribute && name == "error" =>
                {
                    self.scan_arguments(&trees(arguments.stream()));
                }
                _ if MACROS.iter().any(|name| callee.ends_with(&format!("::{name}!"))) => {
                    self.scan_arguments(&inner);
                }
                _ => {
                    let receives = group.delimiter() == Delimiter::Parenthesis
                        && RECEIVERS.iter().any(|name| {
                            callee.ends_with(&format!("::{}", name.replace('.', "::")))
                        });
                    self.scan(&inner, is_received || receives);
                }
            }
        }
    }

    /// Takes the arguments of one of the engine's macros, or of `#[error]`.
    fn scan_arguments(&mut self, tokens: &[TokenTree]) {
        let (mut kind, mut text, mut others) = (None, None::<String>, Vec::new());
        for argument in tokens.split(|token| is_mark(token, ',')) {
            match (argument, argument.last().and_then(string), &mut text) {
                ([_], Some(message), None) => text = Some(message),
                ([TokenTree::Ident(label), colon, _], Some(part), Some(text))
                    if is_mark(colon, ':') =>
                {
                    *text += &format!("\n{label}: {part}");
                }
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
        others.into_iter().for_each(|argument| self.scan(argument, false));
    }
}

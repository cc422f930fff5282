//! Inside a crate, imports run one way.
//!
//! Of two sibling modules, each taken with all that is below it, only one may use the other,
//! directly or through further siblings. A parent and its children may use each other freely.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, UseTree, Visibility};

use crate::source::{self, Crate, Module, is_compat};

type Names = Vec<String>;

/// The names that a module has, and the paths that it mentions.
#[derive(Default)]
struct Scope {
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Names>,
    globs: Vec<Names>,
    mentioned: BTreeSet<Names>,
}

impl Scope {
    fn of(module: &Module) -> Self {
        let mut scope = Self::default();
        for item in &module.items {
            scope.visit_item(item);
            let name = match item {
                Item::Const(item) => Some(&item.ident),
                Item::Enum(item) => Some(&item.ident),
                Item::Fn(item) => Some(&item.sig.ident),
                Item::Macro(item) => item.ident.as_ref(),
                Item::Static(item) => Some(&item.ident),
                Item::Struct(item) => Some(&item.ident),
                Item::Trait(item) => Some(&item.ident),
                Item::Type(item) => Some(&item.ident),
                _ => None,
            };
            scope.defined.extend(name.map(ToString::to_string));
        }
        scope
    }

    fn import(&mut self, mut path: Names, tree: &UseTree, is_public: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_public);
            }
            UseTree::Group(group) => {
                let trees = group.items.iter();
                return trees.for_each(|tree| self.import(path.clone(), tree, is_public));
            }
            UseTree::Glob(_) => (None, None),
            UseTree::Name(last) => (Some(&last.ident), None),
            UseTree::Rename(last) => (Some(&last.ident), Some(last.rename.to_string())),
        };
        path.extend(name.filter(|name| *name != "self").map(ToString::to_string));
        if name.is_none() {
            self.globs.push(path.clone());
        } else if let Some(alias) = alias.or_else(|| path.last().cloned()) {
            self.imported.insert(alias, path.clone());
        }
        // A module that shows an old name at its old path does not depend on it.
        if !(is_public && is_compat(&path)) {
            self.mentioned.insert(path);
        }
    }
}

impl Visit<'_> for Scope {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_public = matches!(item.vis, Visibility::Public(_));
        self.import(Vec::new(), &item.tree, is_public);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names = path.segments.iter().map(|step| step.ident.to_string());
        self.mentioned.insert(names.collect());
        visit::visit_path(self, path);
    }

    /// Finds the paths in the arguments of macros and attributes.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut path, mut colons) = (Names::new(), 0);
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(name) if colons == 2 => path.push(name.to_string()),
                TokenTree::Ident(name) => {
                    let ended = std::mem::replace(&mut path, vec![name.to_string()]);
                    self.mentioned.insert(ended);
                }
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                _ => drop(self.mentioned.insert(std::mem::take(&mut path))),
            }
            colons = 0;
        }
        self.mentioned.insert(path);
    }
}

struct Scopes(BTreeMap<Names, Scope>);

/// What a path leads to.
struct Found {
    /// The module itself, or the one that defines the item.
    module: Names,
    is_module: bool,
}

impl Scopes {
    /// Follows `path` from the module `from`. `None` if it leads outside the crate.
    ///
    /// `pending` has the look-ups that are under way, since globs may import each other.
    fn resolve(&self, from: &Names, path: &[String], pending: &[(&Names, &str)]) -> Option<Found> {
        let (module, is_module) = (from.clone(), true);
        let mut found = Found { module, is_module };
        for name in path {
            match name.as_str() {
                _ if !found.is_module => break,
                "crate" => found.module.clear(),
                "super" => drop(found.module.pop()),
                "self" => {}
                _ => found = self.look_up(&found.module, name, pending)?,
            }
        }
        Some(found)
    }

    fn look_up(&self, within: &Names, name: &str, pending: &[(&Names, &str)]) -> Option<Found> {
        if pending.contains(&(within, name)) {
            return None;
        }
        let pending = &[pending, &[(within, name)]].concat();
        let scope = &self.0[within];
        let child = [&within[..], &[name.to_owned()]].concat();
        let is_module = self.0.contains_key(&child);
        if is_module || scope.defined.contains(name) {
            let module = if is_module { child } else { within.clone() };
            return Some(Found { module, is_module });
        }
        if let Some(path) = scope.imported.get(name) {
            return self.resolve(within, path, pending);
        }
        scope.globs.iter().find_map(|glob| {
            let found = self.resolve(within, glob, pending)?;
            (found.is_module).then(|| self.look_up(&found.module, name, pending))?
        })
    }
}

/// For each module, the siblings that it uses, each with one place where it does.
type Uses = BTreeMap<Names, BTreeMap<Names, String>>;

fn uses(krate: &Crate) -> Uses {
    let scopes = (krate.modules.iter()).map(|module| (module.path.clone(), Scope::of(module)));
    let scopes = Scopes(scopes.collect());
    let mut uses = Uses::new();
    for Module { path, file, .. } in &krate.modules {
        for mentioned in &scopes.0[path].mentioned {
            // A path uses each module on its way, also one that only passes the name on.
            for length in 1..=mentioned.len() {
                let Some(found) = scopes.resolve(path, &mentioned[..length], &[]) else {
                    break;
                };
                // A lone word is a variable, even if a module has the same name.
                if mentioned.len() == 1 && found.is_module {
                    break;
                }
                let mut pairs = path.iter().zip(&found.module);
                if let Some(fork) = pairs.position(|(ours, theirs)| ours != theirs) {
                    let used = uses.entry(path[..=fork].to_vec()).or_default();
                    (used.entry(found.module[..=fork].to_vec()))
                        .or_insert_with(|| format!("{} in {file}", mentioned.join("::")));
                }
            }
        }
    }
    uses
}

/// The modules of a shortest way from `start` back to it.
fn shortest_circle<'a>(uses: &'a Uses, start: &'a Names) -> Option<Vec<&'a Names>> {
    let mut seen = BTreeSet::new();
    let mut ways = VecDeque::from([vec![start]]);
    while let Some(way) = ways.pop_front() {
        for next in uses.get(*way.last()?).into_iter().flat_map(BTreeMap::keys) {
            if next == start {
                return Some(way);
            }
            if seen.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

/// Describes circles, so that each module that is in any is in one of them.
fn circles(krate: &Crate) -> Vec<String> {
    let uses = uses(krate);
    let mut found = BTreeSet::new();
    for mut circle in uses.keys().filter_map(|from| shortest_circle(&uses, from)) {
        let first = (0..circle.len()).min_by_key(|&index| circle[index]);
        circle.rotate_left(first.unwrap());
        let mut text = format!("a circle in {}:", krate.name);
        for (from, to) in circle.iter().zip(circle.iter().cycle().skip(1)) {
            let place = &uses[*from][*to];
            text += &format!("\n  {} -> {} ({place})", from.join("::"), to.join("::"));
        }
        found.insert(text);
    }
    found.into_iter().collect()
}

#[test]
fn no_crate_has_an_import_circle() {
    let found: Vec<String> = source::crates().iter().flat_map(circles).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn a_circle_is_reported_with_the_imports_that_make_it() {
    let text = "mod a { use crate::b::B; pub struct A; } mod b { pub struct B(super::a::A); }";
    let expected = "a circle in x:\n  a -> b (crate::b::B in crates/x/src/lib.rs)\
        \n  b -> a (super::a::A in crates/x/src/lib.rs)";
    assert_eq!(circles(&Crate::made_up("x", text)), [expected]);
}

/// Counts the circles when `a` uses `b`, and `rest` defines `b`.
fn circles_with(rest: &str) -> usize {
    let text = format!("mod a {{ use crate::b; pub struct A; }} pub use a::A as Renamed; {rest}");
    let nested = format!("mod top {{ {} }}", text.replace("crate::", "crate::top::"));
    let counts = [text, nested].map(|text| circles(&Crate::made_up("x", &text)).len());
    assert_eq!(counts[0], counts[1], "the level matters for {rest}");
    counts[0]
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    for rest in [
        "mod b { use crate::{Renamed as R}; }",
        "mod b { mod deep { fn f() { super::super::a::A::new(); } } }",
        "mod b { fn f() { println!(\"{}\", crate::Renamed::NAME); } }",
        "mod b { use super::*; fn f(_: Renamed) {} }",
        "mod b { use crate::c::A; } mod c { pub use crate::a::A; }",
        "mod b { use crate::c; } mod c { use crate::a::*; }",
    ] {
        assert_ne!(circles_with(rest), 0, "{rest}");
    }
}

#[test]
fn parents_tests_and_old_names_make_no_circle() {
    for rest in [
        "mod b { use crate::Top; } struct Top(a::A);",
        "mod b { struct B(child::C); mod child { pub struct C(super::B); } }",
        "mod b { use super::*; fn f(a: u8) -> u8 { a } }",
        "mod b { #[cfg(test)] mod tests { use crate::a::A; } }",
        "mod b { impl B { #[cfg(test)] fn f(_: crate::a::A) {} } }",
        "mod b { pub use crate::compat::Old; } mod compat { pub type Old = crate::a::A; }",
    ] {
        assert_eq!(circles_with(rest), 0, "{rest}");
    }
}

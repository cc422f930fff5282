//! The source of the product's crates, without the code that only tests use.

use std::fs;
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, ImplItem, Item, Meta, Stmt, Token};

const CRATES: [&str; 6] = ["blockio", "postgres", "compress", "store", "engine", "cli"];

pub struct Crate {
    pub name: &'static str,
    pub modules: Vec<Module>,
}

pub struct Module {
    /// The names from the crate's root down to it.
    pub path: Vec<String>,
    /// Where it is written, from the root of the workspace.
    pub file: String,
    /// Its items, without its child modules.
    pub items: Vec<Item>,
}

pub fn workspace_path(relative: &str) -> PathBuf {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    crates.with_file_name(relative)
}

pub fn read(relative: &str) -> String {
    fs::read_to_string(workspace_path(relative))
        .unwrap_or_else(|error| panic!("could not read {relative}: {error}"))
}

pub fn crates() -> Vec<Crate> {
    CRATES.into_iter().map(Crate::read).collect()
}

fn parse(file: &str, text: &str) -> Vec<Item> {
    let mut parsed =
        syn::parse_file(text).unwrap_or_else(|error| panic!("could not parse {file}: {error}"));
    if is_for_tests(&parsed.attrs) {
        return Vec::new();
    }
    WithoutTests.visit_file_mut(&mut parsed);
    parsed.items
}

impl Crate {
    fn read(name: &'static str) -> Self {
        let mut read = Self::made_up(name, &read(&format!("crates/{name}/src/lib.rs")));
        let main = format!("crates/{name}/src/main.rs");
        if workspace_path(&main).exists() {
            read.add(vec!["main".into()], &main, parse(&main, &self::read(&main)));
        }
        read
    }

    /// The crate whose lib.rs is `text`.
    pub fn made_up(name: &'static str, text: &str) -> Self {
        let modules = Vec::new();
        let mut made = Self { name, modules };
        let file = format!("crates/{name}/src/lib.rs");
        made.add(Vec::new(), &file, parse(&file, text));
        made
    }

    fn add(&mut self, path: Vec<String>, file: &str, all_items: Vec<Item>) {
        let mut items = Vec::new();
        for item in all_items {
            let Item::Mod(child) = item else {
                items.push(item);
                continue;
            };
            let path = [&path[..], &[child.ident.to_string()]].concat();
            if let Some((_, inline)) = child.content {
                self.add(path, file, inline);
                continue;
            }
            let stem = format!("crates/{}/src/{}", self.name, path.join("/"));
            let mut file = format!("{stem}/mod.rs");
            if !workspace_path(&file).exists() {
                file = format!("{stem}.rs");
            }
            self.add(path, &file, parse(&file, &read(&file)));
        }
        let file = file.to_owned();
        self.modules.push(Module { path, file, items });
    }
}

/// Whether the module at `path` only keeps what release 1 made public.
pub fn is_compat(path: &[String]) -> bool {
    path.iter().any(|name| name == "compat")
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        match condition {
            Meta::Path(path) => path.is_ident("test"),
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
                .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
                .is_ok_and(|conditions| conditions.iter().any(needs_test)),
            _ => false,
        }
    }
    (attributes.iter()).any(|attribute| needs_test(&attribute.meta))
}

fn is_test_item(item: &Item) -> bool {
    is_for_tests(match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => return false,
    })
}

struct WithoutTests;

impl VisitMut for WithoutTests {
    fn visit_file_mut(&mut self, file: &mut syn::File) {
        file.items.retain(|item| !is_test_item(item));
        visit_mut::visit_file_mut(self, file);
    }

    fn visit_item_mod_mut(&mut self, module: &mut syn::ItemMod) {
        if let Some((_, items)) = &mut module.content {
            items.retain(|item| !is_test_item(item));
        }
        visit_mut::visit_item_mod_mut(self, module);
    }

    fn visit_item_impl_mut(&mut self, block: &mut syn::ItemImpl) {
        block.items.retain(|item| match item {
            ImplItem::Const(item) => !is_for_tests(&item.attrs),
            ImplItem::Fn(item) => !is_for_tests(&item.attrs),
            _ => true,
        });
        visit_mut::visit_item_impl_mut(self, block);
    }

    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        block.stmts.retain(|statement| match statement {
            Stmt::Item(item) => !is_test_item(item),
            Stmt::Local(local) => !is_for_tests(&local.attrs),
            Stmt::Macro(call) => !is_for_tests(&call.attrs),
            Stmt::Expr(..) => true,
        });
        visit_mut::visit_block_mut(self, block);
    }
}

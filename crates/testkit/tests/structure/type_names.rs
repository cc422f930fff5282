//! A type's name means one thing in the whole workspace.

use std::collections::BTreeMap;

use syn::Item;
use syn::visit::{self, Visit};

use crate::source::{self, Crate, is_compat};

const ONCE_A_CRATE: [&str; 2] = ["Error", "Result"];

#[derive(Default)]
struct TypeNames(Vec<String>);

impl Visit<'_> for TypeNames {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Enum(item) => self.0.push(item.ident.to_string()),
            Item::Struct(item) => self.0.push(item.ident.to_string()),
            Item::Trait(item) => self.0.push(item.ident.to_string()),
            Item::Type(item) => self.0.push(item.ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }
}

/// A line for each name that is defined twice, with the files that define it.
fn clashes(crates: &[Crate]) -> Vec<String> {
    let mut files = BTreeMap::<String, Vec<&str>>::new();
    for krate in crates {
        for module in (krate.modules.iter()).filter(|module| !is_compat(&module.path)) {
            let mut names = TypeNames::default();
            module.items.iter().for_each(|item| names.visit_item(item));
            for mut name in names.0 {
                if ONCE_A_CRATE.contains(&name.as_str()) {
                    name = format!("{name} in {}", krate.name);
                }
                files.entry(name).or_default().push(&module.file);
            }
        }
    }
    (files.iter())
        .filter(|(_, files)| files.len() > 1)
        .map(|(name, files)| format!("{name}: {}", files.join(" ")))
        .collect()
}

#[test]
fn no_type_name_is_defined_twice() {
    let found = clashes(&source::crates()).join("\n");
    assert!(found.is_empty(), "these names are defined twice:\n{found}");
}

#[test]
fn a_name_clashes_across_crates_and_kinds_of_type() {
    let one = Crate::made_up("one", "struct A; trait B {} enum Error {}");
    let two = Crate::made_up("two", "fn f() { enum A {} } mod m { type B = u8; }");
    let files = "crates/one/src/lib.rs crates/two/src/lib.rs";
    let expected = [format!("A: {files}"), format!("B: {files}")];
    assert_eq!(clashes(&[one, two]), expected);
}

#[test]
fn errors_tests_and_old_names_do_not_clash() {
    let one = Crate::made_up("one", "struct A; enum Error {} type Result = ();");
    let two = "enum Error {} type Result = (); mod compat { type A = (); }
        #[cfg(test)] mod tests { struct A; } #[cfg(all(test, unix))] struct A;";
    assert_eq!(clashes(&[one, Crate::made_up("two", two)]), [""; 0]);
}

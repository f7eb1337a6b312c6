//! What CONTRIBUTING.md says about the shape of `src/`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::visit::Visit;

use crate::support::source;

/// A path from the crate's root, such as `["proxy", "upstream", "pool"]`.
type ItemPath = Vec<String>;

/// A file's module. Its tests are left out.
#[derive(Default)]
struct Module {
    path: ItemPath,
    children: Vec<String>,
    /// Every path that it imports or spells out.
    named: Vec<ItemPath>,
    reexports: Vec<ItemPath>,
}

impl Module {
    fn read(file: &Path, path: ItemPath) -> Self {
        let syntax = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap();
        let mut module = Self { path, ..Self::default() };
        for item in &syntax.items {
            if let syn::Item::Mod(child) = item {
                module.children.push(child.ident.to_string());
            }
        }
        module.children.retain(|child| child != "tests");
        module.visit_file(&syntax);
        module
    }

    /// `None` if the path leads to another crate, or to a name that is in scope already.
    fn absolute(&self, segments: &[String]) -> Option<ItemPath> {
        let levels_up = segments.iter().take_while(|segment| *segment == "super").count();
        match segments.first()?.as_str() {
            "crate" => Some(segments[1..].into()),
            "self" => Some([&self.path, &segments[1..]].concat()),
            "super" => Some([&self.path[..self.path.len() - levels_up], &segments[levels_up..]].concat()),
            first if segments.len() > 1 && self.children.iter().any(|child| child == first) => {
                Some([&self.path, segments].concat())
            }
            _ => None,
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        for segments in flatten(&item.tree) {
            let Some(path) = self.absolute(&segments) else { continue };
            if !matches!(item.vis, syn::Visibility::Inherited) {
                self.reexports.push(path.clone());
            }
            self.named.push(path);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments: Vec<_> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if segments.len() > 1 {
            self.named.extend(self.absolute(&segments));
        }
        syn::visit::visit_path(self, path);
    }
}

fn flatten(tree: &syn::UseTree) -> Vec<Vec<String>> {
    match tree {
        syn::UseTree::Path(step) => {
            flatten(&step.tree).into_iter().map(|rest| [vec![step.ident.to_string()], rest].concat()).collect()
        }
        syn::UseTree::Group(group) => group.items.iter().flat_map(flatten).collect(),
        syn::UseTree::Name(name) => vec![vec![name.ident.to_string()]],
        syn::UseTree::Rename(rename) => vec![vec![rename.ident.to_string()]],
        syn::UseTree::Glob(_) => vec![vec!["*".into()]],
    }
}

struct Crate {
    /// The first is the root, and each comes before its children.
    modules: Vec<Module>,
}

impl Crate {
    fn read() -> Self {
        let mut modules = vec![Module::read(&source("src/lib.rs"), Vec::new())];
        let mut next = 0;
        while let Some(parent) = modules.get(next) {
            let paths: Vec<_> =
                parent.children.iter().map(|child| [&parent.path[..], std::slice::from_ref(child)].concat()).collect();
            for path in paths {
                modules.push(Module::read(&source(&format!("src/{}.rs", path.join("/"))), path));
            }
            next += 1;
        }
        assert!(modules.len() > 100);
        Self { modules }
    }

    /// The file that defines an item, as its path without `src/` and `.rs`.
    fn home_of(&self, path: &[String]) -> String {
        let around = self.modules.iter().filter(|module| path.starts_with(&module.path));
        let module = around.max_by_key(|module| module.path.len()).unwrap();
        match module.reexports.iter().find(|reexport| reexport.last() == path.get(module.path.len())) {
            Some(reexport) => self.home_of(reexport),
            None => module.path.join("/"),
        }
    }

    /// For each file, the others whose items it names.
    fn imports(&self) -> BTreeMap<String, BTreeSet<String>> {
        let of = |module: &Module| {
            let file = module.path.join("/");
            let others = module.named.iter().map(|path| self.home_of(path)).filter(|other| *other != file).collect();
            (file, others)
        };
        self.modules.iter().map(of).collect()
    }
}

fn top_level(file: &str) -> &str {
    file.split('/').next().unwrap()
}

#[test]
fn each_module_uses_only_those_declared_above_it() {
    let library = Crate::read();
    let position = |file: &str| library.modules[0].children.iter().position(|name| name == top_level(file)).unwrap();
    for (file, imports) in library.imports().iter().filter(|(file, _)| !file.is_empty()) {
        for import in imports {
            assert!(position(import) <= position(file), "{file} uses {import}");
        }
    }
}

#[test]
fn the_files_of_the_limiter_and_the_proxy_import_in_no_circle() {
    let mut left = Crate::read().imports();
    left.retain(|file, _| ["limiter", "proxy"].contains(&top_level(file)));
    assert!(left["proxy/exchange"].contains("limiter/ticket"), "imports are followed through re-exports");
    // Files that import none of those that are left go, one by one. Only a circle stops that.
    while let Some(leaf) = left.keys().find(|file| !left[*file].iter().any(|import| left.contains_key(import))) {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "these are in a circle, or import one: {:?}", left.keys());
}

#[test]
fn only_the_exchange_sees_both_sides_of_the_proxy() {
    let mut imports = Crate::read().imports();
    // The parent only re-exports.
    imports.remove("proxy");
    let sees =
        |file: &str, side: &str| file.starts_with(side) || imports[file].iter().any(|import| import.starts_with(side));
    let in_proxy = imports.keys().filter(|file| top_level(file) == "proxy");
    let see_both: Vec<_> =
        in_proxy.filter(|file| sees(file, "proxy/downstream") && sees(file, "proxy/upstream")).collect();
    assert_eq!(see_both, ["proxy/exchange"]);

    // Nor does either reach the other through a third file.
    for (side, other) in [("proxy/downstream", "proxy/upstream"), ("proxy/upstream", "proxy/downstream")] {
        let mut reached: Vec<&String> = imports.keys().filter(|file| file.starts_with(side)).collect();
        let mut next = 0;
        while let Some(&file) = reached.get(next) {
            assert!(!file.starts_with(other), "{side} reaches {file}");
            let new: Vec<_> = imports[file].iter().filter(|import| !reached.contains(import)).collect();
            reached.extend(new);
            next += 1;
        }
    }
}

#[test]
fn only_request_and_config_know_the_kinds_of_key() {
    let library = Crate::read();
    let knows = |module: &&Module| module.named.iter().any(|path| path.iter().any(|name| name == "KeyPart"));
    let knowing: BTreeSet<_> = library.modules.iter().filter(knows).map(|module| module.path[0].as_str()).collect();
    assert_eq!(knowing, BTreeSet::from(["config", "request"]));
}

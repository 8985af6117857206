//! Prints the public API of the `flatmul` crate, one item a line, from the folder of rustdoc's JSON that is named.
//!
//! `public-api` lists one crate, and shows an item of another as a bare `pub use`. Nearly all of flatmul's items are
//! such. So each crate that defines some is made to look like `flatmul`, with only those at its root, and is listed too.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustdoc_types::{Crate, Id, ItemEnum};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The names that `flatmul` gives to items, by the paths at which they are defined.
type Exports = HashMap<Vec<String>, String>;

/// Auto traits that no program on stable Rust can name.
const UNSTABLE_TRAITS: [&str; 2] = ["core::marker::Freeze for", "core::marker::UnsafeUnpin for"];

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("name the folder of rustdoc's JSON")?);
    let read = |name: &str| -> Result<Crate> {
        Ok(serde_json::from_slice(&fs::read(folder.join(name).with_extension("json"))?)?)
    };
    let facade = read("flatmul")?;
    let exports = exports(&facade);
    let mut lines = list(&facade, &folder)?;
    for name in ["flatmul_core", "flatmul_runtime"] {
        lines.extend(list(&as_flatmul(read(name)?, &exports), &folder)?);
    }
    lines.iter().for_each(|line| println!("{line}"));
    Ok(())
}

fn exports(facade: &Crate) -> Exports {
    let exports = facade.index.values().filter_map(|item| match &item.inner {
        ItemEnum::Use(export) => Some((facade.paths.get(&export.id?)?.path.clone(), export.name.clone())),
        _ => None,
    });
    exports.collect()
}

/// Signatures get flatmul's names too, so that moving an item between modules changes no line.
fn as_flatmul(mut source: Crate, exports: &Exports) -> Crate {
    let mut exported: Vec<Id> = Vec::new();
    for (id, summary) in &mut source.paths {
        let Some(name) = exports.get(&summary.path) else { continue };
        summary.path = vec!["flatmul".to_owned(), name.clone()];
        if let Some(item) = source.index.get_mut(id) {
            item.name = Some(name.clone());
            exported.push(*id);
        }
    }
    let root = source.index.get_mut(&source.root).expect("a crate has a root");
    let ItemEnum::Module(module) = &mut root.inner else { unreachable!("a crate's root is a module") };
    (root.name, module.items) = (Some("flatmul".to_owned()), exported);
    source
}

fn list(source: &Crate, folder: &Path) -> Result<BTreeSet<String>> {
    let path = folder.join("listed.json");
    fs::write(&path, serde_json::to_vec(source)?)?;
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    let lines = api.items().map(ToString::to_string);
    Ok(lines.filter(|line| !UNSTABLE_TRAITS.iter().any(|name| line.contains(name))).collect())
}

//! The crate's modules form layers, in the order in which `lib.rs` declares them.

use std::fs;
use std::path::{Path, PathBuf};

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|each: char| !each.is_alphanumeric() && each != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows a `crate::`.
fn roots(code: &str) -> Vec<&str> {
    let of_use = |rest| match str::strip_prefix(rest, '{') {
        Some(list) => {
            list.split(';').next().unwrap().split(',').filter_map(|path| words(path).next()).collect()
        }
        None => Vec::from_iter(words(rest).next()),
    };
    code.split("crate::").skip(1).flat_map(of_use).collect()
}

#[test]
fn no_module_uses_one_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let layers: Vec<_> =
        root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let exports: Vec<Vec<_>> =
        root.split("pub use ").skip(1).map(|item| words(item.split(';').next().unwrap()).collect()).collect();
    let layer_of = |name: &str| {
        let module = exports.iter().find(|export| export.contains(&name)).map_or(name, |export| export[0]);
        layers.iter().position(|&layer| layer == module)
    };
    assert!(layer_of("Session") > layer_of("ir") && layer_of("ir").is_some());

    let mut faults = Vec::new();
    for (own, layer) in layers.iter().enumerate() {
        for file in files(&source.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            let code = Vec::from_iter(
                text.lines()
                    .take_while(|&line| line != "#[cfg(test)]")
                    .filter(|line| !line.trim().starts_with("//")),
            )
            .join("\n");
            let upward = roots(&code).into_iter().filter(|name| layer_of(name) > Some(own));
            faults.extend(upward.map(|name| format!("{} uses {name}", file.display())));
        }
    }
    assert_eq!(faults, [""; 0]);
}

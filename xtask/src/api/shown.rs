//! Decides which items a release's docs and examples show.
//!
//! It goes by names alone, so it protects somewhat more than programs use. A type is shown if it is named, or is in a
//! shown signature, as `Profile` is through `engine.profile()`. A member must be named and belong to a shown type.

use std::collections::BTreeSet;

use super::items::{Item, Kind};

/// `words` are all the identifiers in the docs' and examples' code.
pub(super) fn select<'a>(items: &'a [Item], words: &BTreeSet<String>) -> Vec<&'a Item> {
    let declared_type = |item: &'a Item| match &item.kind {
        Kind::Type(name) => Some(name),
        _ => None,
    };
    let mut unshown_types: BTreeSet<_> =
        items.iter().filter_map(declared_type).filter(|name| !words.contains(*name)).collect();
    loop {
        let shown: Vec<_> = items.iter().filter(|item| is_shown(item, words, &unshown_types)).collect();
        let mut has_grown = false;
        for name in shown.iter().flat_map(|item| &item.mentions) {
            has_grown |= unshown_types.remove(name);
        }
        if !has_grown {
            return shown;
        }
    }
}

fn is_shown(item: &Item, words: &BTreeSet<String>, unshown_types: &BTreeSet<&String>) -> bool {
    let is_shown_type = |name| !unshown_types.contains(name);
    match &item.kind {
        Kind::Type(name) => is_shown_type(name),
        Kind::Free { name, .. } => words.contains(name),
        Kind::Member { owner, names } => {
            is_shown_type(owner) && names.iter().all(|name| words.contains(name))
        }
        Kind::Implementation { types, .. } => types.iter().all(is_shown_type),
    }
}

#[cfg(test)]
mod tests {
    use super::super::items::item;
    use super::super::manual::words_in;
    use super::*;

    const API: [&str; 16] = [
        "pub struct sim::Engine",
        "pub fn sim::Engine::new() -> Self",
        "pub fn sim::Engine::profile(&self) -> sim::Profile",
        "pub fn sim::Engine::grid(&self) -> sim::Grid",
        "impl Send for sim::Engine",
        "impl From<sim::Grid> for sim::Engine",
        "pub struct sim::Profile",
        "pub sim::Profile::cycles: sim::Cycles",
        "pub struct sim::Cycles",
        "pub sim::Cycles::total: u64",
        "pub sim::Cycles::link: u64",
        "pub struct sim::Grid",
        "pub fn sim::Grid::new() -> Self",
        "impl Send for sim::Grid",
        "pub fn ops::split(sim::Grid)",
        "pub fn ops::zero()",
    ];

    fn shown_by(code: &str) -> Vec<String> {
        let items = API.map(item);
        select(&items, &words_in(code).collect()).iter().map(|item| item.name()).collect()
    }

    #[test]
    fn a_common_method_counts_only_for_a_shown_type() {
        assert_eq!(shown_by("Vec::new()"), [""; 0]);
        assert_eq!(shown_by("Engine::new()"), ["Engine", "Engine::new", "Engine"]);
    }

    #[test]
    fn types_are_followed_through_a_chain_that_does_not_name_them() {
        let shown = shown_by("fn f(engine: Engine) { engine.profile().cycles.total }");
        let chain = ["Profile", "Profile::cycles", "Cycles", "Cycles::total"];
        assert_eq!(shown, [&["Engine", "Engine::profile", "Engine"], &chain[..]].concat());
    }

    #[test]
    fn a_function_shows_the_types_of_its_arguments() {
        assert_eq!(shown_by("split(x)"), ["Grid", "Grid", "ops::split"]);
    }

    #[test]
    fn an_implementation_counts_once_all_its_types_are_shown() {
        let items = API.map(item);
        let has_conversion = |code| {
            select(&items, &words_in(code).collect()).iter().any(|item| item.signature.contains("From"))
        };
        assert!(!has_conversion("Engine"));
        assert!(has_conversion("Engine, Grid"));
    }
}

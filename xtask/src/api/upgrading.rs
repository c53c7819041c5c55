//! The breaks that are meant: those whose items the changelog's upgrade steps name.

use pulldown_cmark::{Event, HeadingLevel, Parser, Tag};

use super::items::{Item, Kind};
use super::manual::words_in;
use super::programs::Failure;

pub(super) const ADVICE: &str = "Keep them working. If users gain from the break, give its upgrade step in CHANGELOG.md, \
    under `### Upgrading` in `## Unreleased`, with each item in backticks: `Type`, `Type::member` or `crate::function`.";

pub(super) struct Upgrading {
    /// What stands between backticks, without arguments.
    paths: Vec<String>,
}

impl Upgrading {
    /// A step that the release's own changelog already had was for an earlier break.
    pub(super) fn parse(changelog: &str, released_changelog: &str) -> Self {
        let mut paths = spans_in_steps(changelog);
        for earlier in spans_in_steps(released_changelog) {
            if let Some(index) = paths.iter().position(|span| *span == earlier) {
                paths.remove(index);
            }
        }
        Self { paths: paths.into_iter().map(|span| span.path).collect() }
    }

    fn names(&self, name: &str) -> bool {
        self.paths.iter().any(|path| path == name || path.ends_with(&format!("::{name}")))
    }

    /// Whether a lost item has its step. A type's name stands for its members only if the type itself is gone.
    pub(super) fn covers(&self, lost: &Item, current: &[Item]) -> bool {
        let is_named_and_gone = |name: &String| {
            self.names(name)
                && !current.iter().any(|item| matches!(&item.kind, Kind::Type(kept) if kept == name))
        };
        self.names(&lost.name())
            || match &lost.kind {
                Kind::Member { owner, .. } => is_named_and_gone(owner),
                Kind::Implementation { types, .. } => types.iter().any(is_named_and_gone),
                Kind::Type(_) | Kind::Free { .. } => false,
            }
    }

    /// Whether a program has a step: it uses one of the `lost` items, which all have theirs, or its errors speak of an
    /// item that a step names.
    pub(super) fn explains<'a>(
        &self,
        failure: &Failure<'_>,
        lost: &[&Item],
        mut all: impl Iterator<Item = &'a Item>,
    ) -> bool {
        let is_in = |item: &Item, text| {
            let last_name = words_in(&item.name()).last();
            words_in(text).any(|word| Some(word) == last_name)
        };
        lost.iter().any(|item| is_in(item, &failure.program.source))
            || all.any(|item| self.names(&item.name()) && is_in(item, &failure.errors))
    }
}

#[derive(PartialEq)]
struct Span<'a> {
    path: String,
    /// The line of the changelog on which it starts.
    line: &'a str,
}

fn spans_in_steps(changelog: &str) -> Vec<Span<'_>> {
    let mut spans = Vec::new();
    let mut is_unreleased = false;
    let mut is_in_steps = false;
    for (event, range) in Parser::new(changelog).into_offset_iter() {
        match event {
            Event::Start(Tag::Heading { level, .. }) if level <= HeadingLevel::H3 => {
                let title = changelog[range].trim_matches(['#', ' ', '\r', '\n']);
                if level < HeadingLevel::H3 {
                    is_unreleased = title == "Unreleased";
                }
                is_in_steps = is_unreleased && title == "Upgrading";
            }
            Event::Code(code) if is_in_steps => {
                let path = code.split(['(', '<', '!', ' ']).next().unwrap_or_default().into();
                let line_start = changelog[..range.start].rfind('\n').map_or(0, |end| end + 1);
                spans.push(Span { path, line: changelog[line_start..].lines().next().unwrap_or_default() });
            }
            _ => {}
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::super::items::item;
    use super::super::manual::Program;
    use super::*;

    fn with_steps(steps: &str) -> String {
        format!("# Changelog\n\n## Unreleased\n\n### Upgrading\n\n{steps}\n")
    }

    fn upgrading(steps: &str) -> Upgrading {
        Upgrading::parse(&with_steps(steps), "")
    }

    #[test]
    fn only_new_steps_of_the_unreleased_section_count() {
        let released = with_steps("- `Old::step` is gone.");
        let later = "### Fixed\n\n`Bug::fix`\n\n## 0.1\n\n### Upgrading\n\n`Past::step`";
        let changelog = with_steps(&format!("- `Old::step` is gone.\n- Call `New::step(x)`.\n\n{later}"));
        assert_eq!(Upgrading::parse(&changelog, &released).paths, ["New::step"]);
        assert!(Upgrading::parse("", "").paths.is_empty());
    }

    #[test]
    fn a_step_must_name_the_item_with_its_type_or_crate() {
        let current = [item("pub struct sim::Graph")];
        let method = item("pub fn sim::Graph::new()");
        let function = item("pub fn ops::map()");
        for (steps, lost, is_covered) in [
            ("`Graph::new`", &method, true),
            ("`sim::Graph::new(target)`", &method, true),
            ("`new`, `Graph`, `SubGraph::new` and Graph::new", &method, false),
            ("`ops::map`", &function, true),
            ("`map`", &function, false),
        ] {
            assert_eq!(upgrading(steps).covers(lost, &current), is_covered, "{steps}");
        }
    }

    #[test]
    fn a_type_that_is_gone_takes_its_members_and_implementations_along() {
        for line in ["pub fn sim::Graph::new()", "impl From<sim::Graph> for sim::Engine"] {
            assert!(upgrading("`Graph`").covers(&item(line), &[]), "{line}");
        }
    }

    #[test]
    fn a_program_may_fail_only_over_an_item_with_a_step() {
        let program =
            Program { origin: String::new(), source: "impl Codelet for Scale {} Graph::new()".into() };
        let failure = Failure { program: &program, errors: "missing `name` in implementation".into() };
        let all = ["pub fn sim::Codelet::name()", "pub fn sim::Graph::new()", "pub fn ops::map()"].map(item);
        let [_, used, unused] = &all;
        assert!(upgrading("`Codelet::name`").explains(&failure, &[], all.iter()));
        assert!(upgrading("`Graph::new`").explains(&failure, &[used], all.iter()));
        assert!(!upgrading("`Graph::new` and `name`").explains(&failure, &[], all.iter()));
        assert!(!upgrading("`ops::map`").explains(&failure, &[unused], all.iter()));
    }
}

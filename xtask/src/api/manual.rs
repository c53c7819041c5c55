//! The Rust that a release puts before its users: in the README, the user pages, the examples and rustdoc's examples.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

use super::CRATES;

const CONTRIBUTOR_PAGES: [&str; 3] =
    ["docs/adding-a-pattern.md", "docs/adding-an-operator.md", "docs/architecture.md"];

#[derive(Default)]
pub(super) struct Manual {
    /// Every identifier in the programs, and between backticks on the pages.
    pub words: BTreeSet<String>,
    pub programs: Vec<Program>,
}

pub(super) struct Program {
    /// The file that holds it.
    pub origin: String,
    pub source: String,
}

impl Manual {
    pub(super) fn read(workspace: &Path) -> Result<Self> {
        let mut manual = Self::default();
        for pattern in ["README.md", "docs/**/*.md", "crates/**/*.rs"] {
            let root = glob::Pattern::escape(&workspace.to_string_lossy());
            for path in glob::glob(&format!("{root}/{pattern}"))? {
                let path = path?;
                let parts: Vec<_> =
                    path.strip_prefix(workspace)?.iter().map(|part| part.to_string_lossy()).collect();
                manual.add_file(&parts.join("/"), &fs::read_to_string(&path)?);
            }
        }
        Ok(manual)
    }

    fn add_file(&mut self, path: &str, text: &str) {
        match path.split('/').collect::<Vec<_>>()[..] {
            _ if CONTRIBUTOR_PAGES.contains(&path) => {}
            ["README.md"] | ["docs", ..] => {
                self.add_blocks(path, text);
                for event in Parser::new(text) {
                    if let Event::Code(code) = event {
                        self.words.extend(words_in(&code));
                    }
                }
            }
            ["crates", _, "examples", ..] => self.add_program(path, text.into()),
            // Rustdoc's prose mentions nearly everything, so only its examples count.
            ["crates", name, "src", ..] if CRATES.contains(&name) => {
                self.add_blocks(path, &doc_comments(text))
            }
            _ => {}
        }
    }

    fn add_blocks(&mut self, path: &str, markdown: &str) {
        let mut block: Option<Block> = None;
        for event in Parser::new(markdown) {
            match (event, &mut block) {
                (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))), _) => block = Block::start(&info),
                (Event::Text(text), Some(block)) => block.code += &text,
                (Event::End(TagEnd::CodeBlock), _) => match block.take() {
                    Some(Block { code, is_fragment: true }) => self.words.extend(words_in(&code)),
                    Some(Block { code, .. }) => self.add_program(path, whole_program(&code)),
                    None => {}
                },
                _ => {}
            }
        }
    }

    fn add_program(&mut self, path: &str, source: String) {
        self.words.extend(words_in(&source));
        self.programs.push(Program { origin: path.into(), source });
    }
}

/// A fenced block of Rust.
struct Block {
    code: String,
    /// It is marked as one that does not compile.
    is_fragment: bool,
}

impl Block {
    /// As for rustdoc, a block that names no language is Rust.
    fn start(info: &str) -> Option<Self> {
        let tags: Vec<_> = info.split(',').map(str::trim).collect();
        let is_fragment = tags.contains(&"ignore") || tags.contains(&"compile_fail");
        let is_rust = matches!(tags[0], "" | "rust" | "no_run" | "should_panic" | "ignore" | "compile_fail");
        is_rust.then(|| Self { code: String::new(), is_fragment })
    }
}

pub(super) fn words_in(code: &str) -> impl Iterator<Item = String> {
    code.split(|each: char| !each.is_alphanumeric() && each != '_')
        .filter(|word| !word.is_empty())
        .map(Into::into)
}

/// The Markdown in a source file, with an empty line for each line of code.
fn doc_comments(source: &str) -> String {
    let markdown = |line: &str| {
        let line = line.trim_start();
        let comment = line.strip_prefix("///").or(line.strip_prefix("//!")).unwrap_or_default();
        format!("{}\n", comment.strip_prefix(' ').unwrap_or(comment))
    };
    source.lines().map(markdown).collect()
}

/// Reveals a block's hidden lines and gives it a `main`, as rustdoc does.
fn whole_program(block: &str) -> String {
    let revealed = |line| match str::trim_start(line) {
        "#" => "",
        trimmed => trimmed.strip_prefix("# ").unwrap_or(line),
    };
    let code = block.lines().map(revealed).collect::<Vec<_>>().join("\n");
    if code.contains("fn main(") { code } else { format!("fn main() {{ let _ = || {{\n{code}\n}}; }}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manual_of(path: &str, text: &str) -> Manual {
        let mut manual = Manual::default();
        manual.add_file(path, text);
        manual
    }

    #[test]
    fn a_user_page_shows_its_rust_and_not_its_prose_or_other_languages() {
        let page = "Prose and `Graph::new`.\n\n```python\nSession()\n```\n\n```rust,ignore\nEngine\n```\n";
        for path in ["README.md", "docs/training.md"] {
            let manual = manual_of(path, page);
            assert_eq!(Vec::from_iter(manual.words), ["Engine", "Graph", "new"]);
            assert!(manual.programs.is_empty());
        }
        assert!(manual_of("docs/architecture.md", page).words.is_empty());
    }

    #[test]
    fn a_source_file_shows_only_its_doc_examples() {
        let source =
            "/// See `Grid`.\n/// ```\n/// Graph::new()?;\n/// # Ok::<(), Error>(())\n/// ```\nstruct Cx;";
        let manual = manual_of("crates/popops/src/lib.rs", source);
        assert!(["Graph", "Error"].iter().all(|word| manual.words.contains(*word)));
        assert!(!["Grid", "Cx"].iter().any(|word| manual.words.contains(*word)));
        assert_eq!(
            manual.programs[0].source,
            "fn main() { let _ = || {\nGraph::new()?;\nOk::<(), Error>(())\n}; }"
        );

        for path in ["crates/popsim-inputs/src/lib.rs", "crates/popops/tests/map.rs"] {
            assert!(manual_of(path, source).words.is_empty());
        }
        assert!(manual_of("crates/popops/examples/sum.rs", source).words.contains("Cx"));
    }
}

//! The manual's commands give the output that it shows, and its links lead somewhere.
//!
//! A block of `sh` runs if it calls `popsim`, downloads nothing and is not marked `sh no_run`. One marked `sh fails` must end
//! with an error. A block of `text` straight after it is a part of its output, in which `…` stands for anything.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::{Folder, Outcome};

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let entries = [root.join("docs"), root].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

#[derive(Default)]
struct Page {
    /// Each block's kind and text. Any prose between two is a block of no kind.
    blocks: Vec<(String, String)>,
    links: Vec<String>,
    headings: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let mut page = Self::default();
        let mut text = String::new();
        for event in Parser::new_ext(&fs::read_to_string(path).unwrap(), Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(kind))) => {
                    page.blocks.push((kind.to_string(), String::new()));
                    text.clear();
                }
                Event::End(TagEnd::CodeBlock) => page.blocks.last_mut().unwrap().1 = text.clone(),
                Event::Start(Tag::Paragraph) => page.blocks.push(Default::default()),
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.headings.push(anchor(&text)),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string())
                }
                Event::Text(words) | Event::Code(words) => text += &words,
                _ => {}
            }
        }
        page
    }
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    heading
        .to_lowercase()
        .replace(|each: char| !each.is_alphanumeric() && !" -_".contains(each), "")
        .replace(' ', "-")
}

#[test]
fn every_link_within_the_project_leads_somewhere() {
    let mut broken = Vec::new();
    let mut checked = 0;
    for path in pages() {
        for link in Page::read(&path).links.iter().filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            if !target.exists()
                || !(heading.is_empty() || Page::read(&target).headings.iter().any(|own| own == heading))
            {
                broken.push(format!("{}: {link}", path.display()));
            }
            checked += 1;
        }
    }
    assert!(broken.is_empty() && checked > 100, "{broken:#?}");
}

/// The width of a table's columns depends on rows that the manual leaves out.
fn squeezed(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[test]
fn the_commands_give_what_is_shown() {
    let programs = Path::new(env!("CARGO_BIN_EXE_popsim")).parent().unwrap();
    let search_path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let demo = Folder::new();
    assert_eq!(demo.popsim("demo --tiles 4 --files .").status, 0);
    let mut faults = Vec::new();
    let mut compared = 0;
    for path in pages() {
        let folder = tempfile::tempdir().unwrap();
        if !path.ends_with("getting-started.md") {
            for name in ["digits.onnx", "train.npz", "test.npz"] {
                fs::write(folder.path().join(name), demo.read(name)).unwrap();
            }
        }
        let blocks = Page::read(&path).blocks;
        for (position, (kind, script)) in blocks.iter().enumerate() {
            let needs_more =
                ["hf:", "cargo ", "pip ", "optimum-cli "].iter().any(|word| script.contains(word));
            if !["sh", "sh fails"].contains(&&**kind) || !script.contains("popsim ") || needs_more {
                continue;
            }
            let mut shell = Command::new("bash");
            let Outcome { status, out, err } =
                Outcome::of(shell.args(["-ec", script]).current_dir(&folder).env("PATH", &search_path));
            if (status != 0) != (kind == "sh fails") {
                faults.push(format!("{}: {script} ends with status {status}: {err}", path.display()));
            }
            let output = squeezed(&(out + &err));
            let shown =
                blocks.get(position + 1).filter(|(kind, _)| kind == "text").map_or("", |(_, text)| text);
            for part in shown.split(['\n', '…']).map(squeezed).filter(|part| !part.is_empty()) {
                faults.extend(
                    (!output.contains(&part))
                        .then(|| format!("{}: {script} does not print `{part}`", path.display())),
                );
                compared += 1;
            }
        }
    }
    assert!(faults.is_empty() && compared > 20, "{}", faults.join("\n"));
}

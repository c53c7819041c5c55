//! The public items of the crates, from rustdoc's JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use public_api::PublicItem;
use public_api::tokens::Token;

use super::{CRATES, build_folder, cargo_on_crates, in_code};
use crate::shell::{cargo, root, run, target_dir};

/// These come and go with private fields, and programs hardly depend on them.
const INCIDENTAL_TRAITS: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

pub(super) struct Item {
    /// One line, without the names of arguments.
    pub signature: String,
    pub kind: Kind,
    /// The types and traits in the signature.
    pub mentions: BTreeSet<String>,
}

pub(super) enum Kind {
    /// A type or a trait, or a re-export of one.
    Type(String),
    /// A function, constant, macro or module.
    Free { module: String, name: String },
    /// A method, field or variant. A variant's field has two names.
    Member { owner: String, names: Vec<String> },
    /// A trait's implementation, or a type that one sets. Programs use these without naming them.
    Implementation { owner: String, types: BTreeSet<String> },
}

impl Item {
    /// What an upgrade step calls it.
    pub(super) fn name(&self) -> String {
        match &self.kind {
            Kind::Type(name) | Kind::Implementation { owner: name, .. } => name.clone(),
            Kind::Free { module, name } => format!("{module}::{name}"),
            Kind::Member { owner, names } => format!("{owner}::{}", names[0]),
        }
    }
}

/// A release is described only once for each toolchain.
pub(super) fn of_release(sources: &Path, commit: &str) -> Result<Vec<Item>> {
    let toolchain = String::from_utf8(cargo().arg("--version").output()?.stdout)?;
    let folder = target_dir().join("api").join(commit).join(toolchain.trim());
    if !CRATES.iter().all(|name| folder.join(file_of(name)).exists()) {
        describe(sources, &folder)?;
    }
    read(&folder)
}

pub(super) fn of_working_tree() -> Result<Vec<Item>> {
    let folder = target_dir().join("api/current");
    describe(root(), &folder)?;
    read(&folder)
}

fn file_of(name: &str) -> String {
    format!("{}.json", in_code(name))
}

/// Has rustdoc describe the crates of `workspace` as JSON in `folder`.
fn describe(workspace: &Path, folder: &Path) -> Result<()> {
    // Cargo goes by dates, and would take the other commit's crates for these.
    run(cargo_on_crates(&["clean"]).current_dir(workspace))?;
    run(cargo_on_crates(&["doc", "--no-deps", "--lib"])
        .env("RUSTDOCFLAGS", "-Zunstable-options --output-format json")
        .current_dir(workspace))?;
    fs::create_dir_all(folder)?;
    for file in CRATES.map(file_of) {
        fs::rename(build_folder().join("doc").join(&file), folder.join(file))?;
    }
    Ok(())
}

fn read(folder: &Path) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for name in CRATES {
        let api = public_api::Builder::from_rustdoc_json(folder.join(file_of(name)))
            .omit_blanket_impls(true)
            .build()
            .context("the public-api crate must be of a version that reads this rustdoc's JSON")?;
        let by_id: BTreeMap<_, _> = api.items().map(|item| (item.id(), tokens_of(item))).collect();
        for item in api.items() {
            let parent = item.parent_id().and_then(|id| by_id.get(&id));
            items.extend(parse(&tokens_of(item), parent.map_or(&[], Vec::as_slice)));
        }
    }
    Ok(items)
}

fn tokens_of(item: &PublicItem) -> Vec<Token> {
    item.tokens().cloned().collect()
}

/// Leaves out what makes no promise of its own, such as the header of an inherent `impl`.
fn parse(tokens: &[Token], parent: &[Token]) -> Option<Item> {
    let mentions = types_in(tokens);
    if is_impl(tokens) {
        return Some(Item { signature: without_modules(tokens), kind: implementation(tokens)?, mentions });
    }
    if is_impl(parent) && implementor(parent).is_some() {
        // The trait decides the signatures of its methods.
        let kind = implementation(parent).filter(|_| tokens.contains(&Token::Kind("type".into())))?;
        let signature = format!("{} {{ {} }}", without_modules(parent), without_modules(tokens));
        return Some(Item { signature, kind, mentions });
    }
    let (path, end) = own_path(tokens);
    let head: String = tokens[..end].iter().map(Token::text).collect();
    Some(Item { signature: head + &without_modules(&tokens[end..]), kind: named(&path)?, mentions })
}

fn is_impl(tokens: &[Token]) -> bool {
    tokens.first().is_some_and(|first| matches!(first.text(), "impl" | "unsafe"))
}

/// What follows `for` in the header of a trait's implementation.
fn implementor(header: &[Token]) -> Option<&[Token]> {
    let start = header.windows(2).position(|pair| pair[0].text() == "for" && pair[1] == Token::Whitespace)?;
    Some(&header[start..])
}

fn implementation(header: &[Token]) -> Option<Kind> {
    let types = types_in(header);
    let is_negative = header.iter().any(|token| token.text() == "!");
    if is_negative || INCIDENTAL_TRAITS.iter().any(|name| types.contains(*name)) {
        return None;
    }
    // For a primitive type, the trait is what has a name.
    let owner = implementor(header)?.iter().chain(header).find(|token| matches!(token, Token::Type(_)))?;
    Some(Kind::Implementation { owner: owner.text().into(), types })
}

fn named(path: &[&str]) -> Option<Kind> {
    let is_type = |name: &&str| name.starts_with(char::is_uppercase);
    let first_type = path.iter().position(is_type).unwrap_or(path.len());
    Some(match (&path[first_type..], path) {
        ([name], _) => Kind::Type((*name).into()),
        ([owner, names @ ..], _) => {
            Kind::Member { owner: (*owner).into(), names: names.iter().map(|&name| name.into()).collect() }
        }
        ([], [.., module, name]) => Kind::Free { module: (*module).into(), name: (*name).into() },
        ([], _) => return None,
    })
}

/// The names in the path that an item declares, as in `pub fn poplar_sim::Cx<'a>::new(…)`, and the token after it.
fn own_path(tokens: &[Token]) -> (Vec<&str>, usize) {
    let mut names = Vec::new();
    let mut end = 0;
    let mut depth = 0;
    for (index, token) in tokens.iter().enumerate() {
        match token {
            _ if token.text() == "<" => depth += 1,
            _ if token.text() == ">" => depth -= 1,
            _ if depth > 0 || token.text() == "::" => {}
            Token::Identifier(name) | Token::Type(name) | Token::Function(name) => {
                names.push(name.as_str());
                end = index + 1;
            }
            _ if names.is_empty() => {}
            _ => break,
        }
    }
    (names, end)
}

fn types_in(tokens: &[Token]) -> BTreeSet<String> {
    tokens.iter().filter(|token| matches!(token, Token::Type(_))).map(|token| token.text().into()).collect()
}

/// Another crate's type is printed with the private module that defines it, which is free to change.
fn without_modules(mut tokens: &[Token]) -> String {
    let mut text = String::new();
    loop {
        tokens = match tokens {
            [Token::Identifier(_), separator, rest @ ..] if separator.text() == "::" => rest,
            [token, rest @ ..] => {
                text += token.text();
                rest
            }
            [] => return text,
        };
    }
}

/// Reads a line as public-api prints it, for the tests of this folder.
#[cfg(test)]
pub(super) fn item(line: &str) -> Item {
    parse(&tests::tokens(line), &[]).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn tokens(line: &str) -> Vec<Token> {
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_'".contains(byte);
        let are_joined =
            |a: &u8, b: &u8| is_in_word(a) && is_in_word(b) || matches!(&[*a, *b], b"::" | b"->");
        let token = |text: &str| match text {
            " " => Token::Whitespace,
            "pub" => Token::Qualifier(text.into()),
            "enum" | "fn" | "struct" | "trait" | "type" => Token::Kind(text.into()),
            "for" | "impl" => Token::Keyword(text.into()),
            _ if text.starts_with(char::is_uppercase) => Token::Type(text.into()),
            _ if text.starts_with(char::is_lowercase) => Token::Identifier(text.into()),
            _ => Token::Symbol(text.into()),
        };
        line.as_bytes().chunk_by(are_joined).map(|bytes| token(str::from_utf8(bytes).unwrap())).collect()
    }

    #[test]
    fn an_item_is_named_by_its_type_or_its_module() {
        for (line, name) in [
            ("pub struct sim::Cx<'a>", "Cx"),
            ("pub fn sim::Cx<'a>::new(&sim::Graph) -> Self", "Cx::new"),
            ("pub sim::Error::Invalid::place: String", "Error::Invalid"),
            ("pub fn ops::map<T: Into<Expr>>(T)", "ops::map"),
            ("impl core::From<sim::Data> for ir::Array", "Array"),
            ("impl sim::Element for f32", "Element"),
        ] {
            assert_eq!(item(line).name(), name);
        }
    }

    #[test]
    fn a_signature_keeps_its_own_path_and_no_other() {
        let signature = item("pub fn ops::map(&sim::view::Tensor) -> sim::error::Result<()>").signature;
        assert_eq!(signature, "pub fn ops::map(&Tensor) -> Result<()>");
    }

    #[test]
    fn of_an_implementation_only_its_header_and_types_count() {
        let header = tokens("impl core::Deref for sim::Cx");
        assert!(parse(&tokens("pub type sim::Cx::Target = sim::Graph"), &header).is_some());
        assert!(parse(&tokens("pub fn sim::Cx::deref(&self)"), &header).is_none());
        for line in ["impl sim::Cx", "impl core::Unpin for sim::Cx", "impl !core::Sync for sim::Cx"] {
            assert!(parse(&tokens(line), &[]).is_none(), "{line}");
        }
    }
}

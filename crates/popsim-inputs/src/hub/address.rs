//! What follows `hf:` in a model's name.

use percent_encoding::percent_decode_str;

use super::is_plain;

pub(super) struct Address<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub revision: String,
    pub file: &'a str,
}

impl<'a> Address<'a> {
    /// Takes `OWNER/REPO/PATH` or `OWNER/REPO@REVISION/PATH`.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let (owner, rest) = text.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['@', '/'])?);
        let (revision, file) = match rest.strip_prefix('@') {
            Some(rest) => rest.split_at(revision_length(rest)?),
            None => ("main", rest),
        };
        let revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        let file = file.strip_prefix('/')?;
        let stays_in_cache =
            [owner, name].into_iter().chain(revision.split('/')).chain(file.split('/')).all(is_plain);
        stays_in_cache.then_some(Self { owner, name, revision, file })
    }

    pub(super) fn names_a_commit(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|digit| digit.is_ascii_hexdigit())
    }
}

/// A revision ends at the first slash, except for the Hub's own `refs/pr/NUMBER` and `refs/convert/NAME`.
fn revision_length(text: &str) -> Option<usize> {
    let parts: Vec<_> = text.split('/').collect();
    let slashes_inside = match parts[..] {
        ["refs", "pr", number, ..] if number.bytes().all(|digit| digit.is_ascii_digit()) => 2,
        ["refs", "convert", _, ..] => 2,
        _ => 0,
    };
    text.match_indices('/').nth(slashes_inside).map(|(end, _)| end)
}

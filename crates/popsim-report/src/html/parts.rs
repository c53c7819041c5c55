//! The elements that the page's fixed sections are made of. Whatever comes from a profile is escaped here.

use crate::text::harmless;

pub(super) fn escaped(text: &str) -> String {
    harmless(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A bar of parts, each with its colour's class and its share of the width.
pub(super) fn bar(parts: &[(&str, f64)]) -> String {
    let part = |(class, share): &(&str, f64)| {
        format!(r#"<i class="{class}" style="width:{:.2}%"></i>"#, 100.0 * share.clamp(0.0, 1.0))
    };
    format!(r#"<div class="bar" aria-hidden="true">{}</div>"#, parts.iter().map(part).collect::<String>())
}

/// Each item as the text of an element.
pub(super) fn each(tag: &str, class: &str, items: impl IntoIterator<Item: AsRef<str>>) -> String {
    items
        .into_iter()
        .map(|item| format!(r#"<{tag} class="{class}">{}</{tag}> "#, escaped(item.as_ref())))
        .collect()
}

/// The first `text_columns` hold words, and the others numbers. On a phone, each cell shows its column's head.
pub(super) fn table<const N: usize>(
    heads: [&str; N],
    text_columns: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let class = |column: usize| if column < text_columns { "name" } else { "number" };
    let head = |column: usize| {
        format!(r#"<th scope="col" class="{}">{}</th>"#, class(column), escaped(heads[column]))
    };
    let row = |cells: [String; N]| {
        let cell = |column: usize| {
            let label = escaped(heads[column]);
            format!(r#"<td class="{}" data-label="{label}">{}</td>"#, class(column), escaped(&cells[column]))
        };
        format!("<tr>{}</tr>", String::from_iter((0..N).map(cell)))
    };
    let rows = String::from_iter(rows.into_iter().map(row));
    format!(
        "<table><thead><tr>{}</tr></thead><tbody>{rows}</tbody></table>",
        String::from_iter((0..N).map(head))
    )
}

/// A region of limited height, which the keyboard can scroll.
pub(super) fn scrolling(label: &str, content: &str) -> String {
    format!(r#"<div class="scroll" tabindex="0" role="region" aria-label="{label}">{content}</div>"#)
}

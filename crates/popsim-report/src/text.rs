//! Numbers and tables as people read them. The command shares these, and they are not a stable interface.

use comfy_table::{CellAlignment, Table, presets};

const NAME_WIDTH: usize = 56;

/// A number with its thousands set apart.
pub fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A size in binary units.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{:.*} {unit}", usize::from(power > 0), bytes as f64 / 1024_f64.powi(power as i32))
}

/// A time in the unit that suits it.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1e-2 => format!("{:.2} ms", seconds * 1e3),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

/// Operations a second, in the unit that suits them.
pub(crate) fn rate(flops: f64) -> String {
    let (unit, name) =
        [(1e12, "T"), (1e9, "G")].into_iter().find(|(unit, _)| flops >= *unit).unwrap_or((1e6, "M"));
    format!("{:.2} {name}FLOP/s", flops / unit)
}

pub(crate) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// Columns of text, with all but the first `text_columns` set to the right.
pub fn table<const N: usize>(
    header: [&str; N],
    text_columns: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (position, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if position == 0 { 0 } else { 2 }, 0));
        column.set_cell_alignment(if position < text_columns {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

/// The parts of the total, by name.
pub(crate) fn cycles_by_kind(cycles: poplar_sim::Cycles) -> [(&'static str, u64); 5] {
    let poplar_sim::Cycles { compute, exchange, sync, link, remote, .. } = cycles;
    [("compute", compute), ("exchange", exchange), ("sync", sync), ("link", link), ("remote", remote)]
}

/// A row that stands under its table's title.
pub(crate) fn indented<const N: usize>(mut row: [String; N]) -> [String; N] {
    row[0].insert_str(0, "  ");
    row
}

/// The end of a name, on one line, and with nothing that could steer a terminal or turn the text around it.
pub fn short_name(name: &str) -> String {
    let name = harmless(&name.replace('\n', " "));
    let excess = name.chars().count().saturating_sub(NAME_WIDTH);
    if excess == 0 { name } else { format!("…{}", name.chars().skip(excess + 1).collect::<String>()) }
}

/// The text without control characters, other than line ends, and without overrides of its direction.
pub fn harmless(text: &str) -> String {
    let steers = |character: char| {
        (character.is_control() && character != '\n')
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.replace(steers, "\u{fffd}")
}

/// A profile that was read from a file may hold any figures.
pub(crate) fn sum(amounts: impl IntoIterator<Item = u64>) -> u64 {
    amounts.into_iter().fold(0, u64::saturating_add)
}

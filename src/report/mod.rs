//! Text for people: what the compiler did, and how long it takes.

pub mod dot;
pub mod plan;
pub mod profile;

use std::fmt::Write;

/// A name from a model, with the control characters that would move a terminal's cursor escaped.
pub fn printable(name: &str) -> String {
    let mut text = String::new();
    for character in name.chars() {
        match character.is_control() {
            true => text.extend(character.escape_default()),
            false => text.push(character),
        }
    }
    text
}

/// A quantity to three figures with a decimal prefix, as in `46.8 MB`.
pub fn scaled(mut value: f64, unit: &str) -> String {
    let mut prefixes = ["", "k", "M", "G", "T"].as_slice();
    while value >= 999.5 && prefixes.len() > 1 {
        (value, prefixes) = (value / 1e3, &prefixes[1..]);
    }
    let whole = prefixes[0].is_empty() && value.fract() == 0.0;
    let decimals = if whole { 0 } else { decimals(value) };
    let text = format!("{value:.decimals$} {}{unit}", prefixes[0]);
    text.trim_end().into()
}

/// Microseconds to at least three figures.
pub fn microseconds(seconds: f64) -> String {
    let value = seconds * 1e6;
    format!("{value:.*}", decimals(value))
}

fn decimals(value: f64) -> usize {
    usize::from(value < 99.95) + usize::from(value < 9.995)
}

/// Lines up rows of cells. `alignment` has `<` or `>` for each column.
pub fn table(alignment: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..alignment.len()).filter_map(width).collect();
    let mut text = String::new();
    for row in rows {
        let mut line = String::new();
        for ((cell, &width), side) in row.iter().zip(&widths).zip(alignment.chars()) {
            let _ = match side {
                '>' => write!(line, "{cell:>width$}  "),
                _ => write!(line, "{cell:width$}  "),
            };
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_keep_three_figures() {
        let sizes = [0.0, 512.0, 999.9, 46_758_048.0, 3.63e9].map(|bytes| scaled(bytes, "B"));
        assert_eq!(sizes, ["0 B", "512 B", "1.00 kB", "46.8 MB", "3.63 GB"]);
        assert_eq!([4.2e-7, 0.0136].map(microseconds), ["0.42", "13600"]);
    }
}

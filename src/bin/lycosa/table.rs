//! Columns of text.

use itertools::Itertools;

/// The columns for which `is_numeric` holds are aligned to the right.
pub fn lines<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    is_numeric: impl Fn(usize) -> bool,
) -> Vec<String> {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let cell = |(column, text): (usize, &String)| match is_numeric(column) {
        true => format!("{text:>0$}", widths[column]),
        false => format!("{text:<0$}", widths[column]),
    };
    rows.iter()
        .map(|row| row.iter().enumerate().map(cell).join("  ").trim_end().to_owned())
        .collect()
}

//! What `lycosa export` and `lycosa import` agree on for the columns and cells of a table.
//!
//! A spreadsheet runs a cell that starts with `=`, `+`, `-` or `@` as a formula. So such text gets an apostrophe in
//! front, which the import takes off again. Text that starts with apostrophes and then such a sign gets one more, and
//! any other apostrophe is left alone.

use std::borrow::Cow;

use crate::storage::schema::SpaceDef;

/// A cell that starts so is a value with a tag, whatever its field's type.
pub const TAG_START: &str = "{\"$";
/// A spreadsheet that expects one of these as the separator starts a new cell after it, even within quotes.
const CELL_ENDS: [char; 2] = [';', '\t'];
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// A field that the space's format does not name goes by its number, as in Tarantool's paths.
pub fn name_of(space: &SpaceDef, field: usize) -> Cow<'_, str> {
    space
        .fields
        .get(field)
        .map_or_else(|| format!("[{}]", field + 1).into(), |it| (&it.name).into())
}

/// This is the counterpart of [`name_of`].
pub fn position_in(name: &str) -> Option<usize> {
    let number: u16 = name.trim().strip_prefix('[')?.strip_suffix(']')?.parse().ok()?;
    usize::from(number).checked_sub(1)
}

/// The import passes over such a row.
pub fn is_blank(row: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
    row.into_iter().all(|cell| cell.as_ref().trim().is_empty())
}

fn needs_guard(piece: &str) -> bool {
    let bare = piece
        .trim_start_matches('\'')
        .trim_start_matches(|it: char| it.is_whitespace() || it == '"');
    bare.starts_with(FORMULA_STARTS) || piece.trim_start_matches('\'').starts_with(TAG_START)
}

/// Text of nothing but apostrophes gets one more too, so that a lone one can stand for the empty string.
pub fn guarded(text: &str) -> String {
    if text.chars().all(|it| it == '\'') {
        return format!("'{text}");
    }
    let pieces = text.split_inclusive(CELL_ENDS);
    pieces.flat_map(|piece| [if needs_guard(piece) { "'" } else { "" }, piece]).collect()
}

pub fn unguarded(cell: &str) -> Cow<'_, str> {
    match cell.strip_prefix('\'') {
        Some(rest) if rest.chars().all(|it| it == '\'') => rest.into(),
        _ if !cell.contains('\'') => cell.into(),
        _ => cell
            .split_inclusive(CELL_ENDS)
            .map(|piece| piece.strip_prefix('\'').filter(|it| needs_guard(it)).unwrap_or(piece))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            cases: 2000,
            ..Default::default()
        })]

        #[test]
        fn guarded_text_starts_no_formula_and_comes_back(text in "['=@;\t\r a\"{$-]{0,7}") {
            let cell = guarded(&text);
            prop_assert_eq!(unguarded(&cell), &*text);
            prop_assert!(!cell.is_empty() && !cell.starts_with(TAG_START));
            prop_assert!(cell.split(CELL_ENDS).all(|it| !it.trim().starts_with(FORMULA_STARTS)));
        }
    }
}

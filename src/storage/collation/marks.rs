//! Leaving combining marks in the order in which they are written.
//!
//! For most locales ICU's C library does not normalise, and the crate always does.

use std::borrow::Cow;

use icu_normalizer::DecomposingNormalizerBorrowed;
use icu_normalizer::properties::CanonicalCombiningClassMapBorrowed;

/// It has no weight in any order, and no mark is moved across it.
const GRAPHEME_JOINER: char = '\u{34f}';
/// The first byte of U+0300, below which there is no mark.
const FIRST_MARK_BYTE: u8 = 0xcc;

/// The combining classes of the characters that `character` decomposes into.
fn classes(character: char) -> impl Iterator<Item = u8> {
    let parts = DecomposingNormalizerBorrowed::new_nfd().normalize_iter([character].into_iter());
    parts.map(|part| CanonicalCombiningClassMapBorrowed::new().get_u8(part))
}

fn is_out_of_order((before, (_, mark)): &(char, (usize, char))) -> bool {
    // Three Tibetan vowels are no marks themselves, but consist of marks.
    let class = match mark {
        '\u{f73}' | '\u{f75}' | '\u{f81}' => classes(*mark).next().unwrap_or(0),
        _ => CanonicalCombiningClassMapBorrowed::new().get_u8(*mark),
    };
    class != 0 && classes(*before).last() > Some(class)
}

/// `text` with a joiner wherever normalising it would swap two marks.
#[inline]
pub fn pin(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().all(|byte| *byte < FIRST_MARK_BYTE) {
        return text.into();
    }
    let lossy = String::from_utf8_lossy(text);
    let pairs = lossy.chars().zip(lossy.char_indices().skip(1));
    let (mut pinned, mut copied) = (String::new(), 0);
    for (_, (at, _)) in pairs.filter(is_out_of_order) {
        pinned.push_str(&lossy[std::mem::replace(&mut copied, at)..at]);
        pinned.push(GRAPHEME_JOINER);
    }
    if copied == 0 { text.into() } else { (pinned + &lossy[copied..]).into_bytes().into() }
}

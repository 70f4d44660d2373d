//! Keeping the crate from normalising where ICU 72 does not.
//!
//! For most locales ICU's C library leaves combining marks in the order in which they are written. Nor does it
//! know the decompositions of later versions of Unicode.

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

/// Whether Unicode 16 has given it a decomposition.
fn decomposes_later(character: u32) -> bool {
    matches!(
        character,
        0x105c9 | 0x105e4 | 0x11383 | 0x11385 | 0x1138e | 0x11391 | 0x113c5 | 0x113c7 | 0x113c8
            | 0x16121..=0x16128 | 0x16d68..=0x16d6a
    )
}

/// To ICU 72 those characters are unassigned, and sort by their numbers. Each is replaced by the last
/// number before it that does not decompose, followed by the highest weight once for each step.
#[inline]
pub fn keep_composed(text: &[u8]) -> Cow<'_, [u8]> {
    let valid = text.contains(&0xf0).then(|| String::from_utf8_lossy(text));
    let Some(valid) = valid.filter(|it| it.chars().any(|it| decomposes_later(it.into()))) else {
        return text.into();
    };
    let substitute = |character: char| {
        let own = u32::from(character);
        let steps = (0..).take_while(|step| decomposes_later(own - step)).count();
        char::from_u32(own - steps as u32).into_iter().chain(std::iter::repeat_n('\u{ffff}', steps))
    };
    String::from_iter(valid.chars().flat_map(substitute)).into_bytes().into()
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

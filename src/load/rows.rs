//! The tuples of a load. All of a tuple but its version follows from its key, so any reply can be
//! checked without remembering what was written.

use super::{LoadError, Result};
use crate::proto::msgpack::{Encode, Reader, Token};

/// The fields and indexes of the space.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// `[key, version, text]`, with an unsigned key and no other index.
    Integer,
    /// `["user:…", version, email, text]`, with an index on the version and a unique one on the email.
    String,
}

/// Keys and versions have their top bit set, so that each takes the same five bytes.
const TOP_BIT: u32 = 1 << 31;
const KEY_PREFIX: &[u8] = b"user:";
const EMAIL_SUFFIX: &[u8] = b"@example.org";

/// A row's key, in the order of the primary index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u32);

/// The field that writes change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Version(u32);

impl Key {
    /// Scatters the row numbers. Each step can be undone, so no two rows share a key.
    pub fn of_row(row: u32) -> Self {
        let step = |bits: u32, odd| (bits ^ bits >> 15).wrapping_mul(odd) & !TOP_BIT;
        Self([0x2c1b_3c6d, 0x297a_2d39, 0x1b87_3593].into_iter().fold(row, step) | TOP_BIT)
    }
}

impl Version {
    pub const FIELD: u8 = 1;

    pub fn new(bits: u32) -> Self {
        Self(bits | TOP_BIT)
    }

    pub fn encode(self, out: &mut Vec<u8>) -> &mut Vec<u8> {
        out.uint(self.0)
    }
}

/// The content of the space.
#[derive(Debug, Clone)]
pub struct Rows {
    pub(super) layout: Layout,
    pub(super) count: u32,
    text_len: usize,
}

impl Rows {
    /// The most rows that have distinct keys.
    pub const MAX_COUNT: u32 = TOP_BIT;

    /// `count` tuples of `size` bytes. A size that no tuple has is rounded down.
    pub fn new(layout: Layout, count: u32, size: usize) -> Result<Self> {
        let size_with = |text_len| {
            let mut tuple = Vec::new();
            Self { layout, count, text_len }.put_tuple(Key::of_row(0), Version::new(0), &mut tuple);
            tuple.len()
        };
        let least = size_with(0);
        let text_len = (0..(size + 1).saturating_sub(least)).rfind(|len| size_with(*len) <= size);
        text_len.map(|text_len| Self { layout, count, text_len }).ok_or_else(|| {
            LoadError::Request(format!("with these keys, --tuple-size must be {least} or more"))
        })
    }

    pub(super) fn put_key<'a>(&self, key: Key, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        match self.layout {
            Layout::Integer => out.uint(key.0),
            Layout::String => out.str_len(KEY_PREFIX.len() + 8).raw(KEY_PREFIX).raw(&hex(key.0)),
        }
    }

    pub(super) fn put_tuple(&self, key: Key, version: Version, out: &mut Vec<u8>) {
        let has_email = self.layout == Layout::String;
        version.encode(self.put_key(key, out.array(3 + usize::from(has_email))));
        if has_email {
            out.str_len(8 + EMAIL_SUFFIX.len()).raw(&hex(key.0.reverse_bits())).raw(EMAIL_SUFFIX);
        }
        let start = out.str_len(self.text_len).len();
        out.resize(start + self.text_len.next_multiple_of(8), 0);
        out[start..]
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(words(key))
            .for_each(|(place, word)| *place = word);
        out.truncate(start + self.text_len);
    }

    /// The key and the version of `tuple`, if it is a row of this load. `scratch` is overwritten.
    pub(super) fn recognize(&self, tuple: &[u8], scratch: &mut Vec<u8>) -> Option<(Key, Version)> {
        let mut fields = Reader::new(tuple);
        fields.array().ok()?;
        let key = Key(match fields.token().ok()? {
            Token::Uint(key) => key as u32,
            Token::Str(key) => {
                u32::from_str_radix(str::from_utf8(key.strip_prefix(KEY_PREFIX)?).ok()?, 16).ok()?
            }
            _ => return None,
        });
        let version = Version(fields.uint().ok()?);
        scratch.clear();
        self.put_tuple(key, version, scratch);
        (scratch == tuple).then_some((key, version))
    }
}

fn hex(number: u32) -> [u8; 8] {
    std::array::from_fn(|at| b"0123456789abcdef"[(number >> (28 - 4 * at) & 15) as usize])
}

/// Text of 16 letters in no pattern, so that it compresses to about half, as tokens and hashes do.
fn words(key: Key) -> impl Iterator<Item = [u8; 8]> {
    const EACH_BYTE: u64 = u64::MAX / 255;
    (0u64..).map(move |position| {
        let seed = (u64::from(key.0) << 32 | position).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let product = u128::from(seed) * u128::from(seed ^ 0xe703_7ed1_a0b4_28db);
        let bits = product as u64 ^ (product >> 64) as u64;
        ((bits & (15 * EACH_BYTE)) + u64::from(b'a') * EACH_BYTE).to_le_bytes()
    })
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn keys_are_distinct_and_in_no_order() {
        let keys: Vec<_> = (0..100_000).map(Key::of_row).collect();
        assert!(keys.iter().map(|key| key.0).all_unique());
        let rising = keys.windows(2).filter(|pair| pair[0] < pair[1]).count();
        assert!((49_000..51_000).contains(&rising), "{rising}");
    }

    #[test]
    fn a_tuple_has_the_size_asked_for_and_any_changed_byte_is_noticed() {
        let (key, version) = (Key::of_row(7), Version::new(9));
        for (layout, size) in itertools::iproduct!([Layout::Integer, Layout::String], [42, 93, 999])
        {
            let (rows, mut tuple) = (Rows::new(layout, 10, size).unwrap(), Vec::new());
            rows.put_tuple(key, version, &mut tuple);
            assert_eq!(tuple.len(), size);
            assert_eq!(rows.recognize(&tuple, &mut Vec::new()), Some((key, version)));
            for at in 0..size {
                let mut changed = tuple.clone();
                changed[at] ^= 1;
                assert_ne!(rows.recognize(&changed, &mut Vec::new()), Some((key, version)));
            }
        }
    }
}

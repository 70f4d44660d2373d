//! How an index orders tuples, and how a request's key is checked and compared with them.

use std::cmp::Ordering;

use super::field::{FieldType, Scalar};
use super::tuple::Tuple;
use crate::proto::msgpack::{self, EXT_DECIMAL, Encode, NIL, Reader, Token};
use crate::proto::{Code, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Part {
    pub field: u32,
    pub kind: FieldType,
    pub is_nullable: bool,
    /// A tuple with nil here stays out of the index.
    pub excludes_null: bool,
    pub is_descending: bool,
}

impl Part {
    #[inline]
    fn of<'a>(&self, tuple: &'a Tuple) -> Scalar<'a> {
        Scalar::new(tuple.field(self.field), self.kind)
    }

    #[inline]
    fn compare(&self, a: Scalar, b: Scalar) -> Ordering {
        if self.is_descending { b.cmp(&a) } else { a.cmp(&b) }
    }

    #[inline]
    fn hint(&self, value: Scalar) -> u64 {
        if self.is_descending { !value.hint(self.kind) } else { value.hint(self.kind) }
    }
}

/// What an index stores. Most comparisons end at the hint, without a cache miss on the tuple.
#[derive(Clone)]
pub struct Entry {
    hint: u64,
    pub tuple: Tuple,
}

/// A checked key, or a prefix of one.
pub struct Key<'a> {
    hint: u64,
    parts: Reader<'a>,
    pub len: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct KeyDef {
    /// At least one.
    parts: Vec<Part>,
    /// The primary key's parts, which order tuples whose own keys may repeat.
    tie_breakers: Vec<Part>,
    is_unique: bool,
    /// 1 if equal hints mean equal first parts, otherwise 0.
    decided_by_hint: usize,
}

impl KeyDef {
    pub fn new(parts: &[Part], is_unique: bool, primary: &[Part]) -> Self {
        let may_repeat = !is_unique || parts.iter().any(|part| part.is_nullable);
        Self {
            parts: parts.to_vec(),
            tie_breakers: if may_repeat { primary.to_vec() } else { Vec::new() },
            is_unique,
            decided_by_hint: usize::from(
                parts[0].kind == FieldType::Unsigned && !parts[0].is_nullable,
            ),
        }
    }

    pub fn excludes(&self, tuple: &Tuple) -> bool {
        self.parts.iter().any(|part| part.excludes_null && part.of(tuple) == Scalar::Nil)
    }

    #[inline]
    pub fn entry(&self, tuple: &Tuple) -> Entry {
        Entry { hint: self.parts[0].hint(self.parts[0].of(tuple)), tuple: tuple.clone() }
    }

    /// `Equal` means that the two cannot both be in the index.
    #[inline]
    pub fn compare(&self, a: &Entry, b: &Entry) -> Ordering {
        a.hint.cmp(&b.hint).then_with(|| self.compare_past_hints(&a.tuple, &b.tuple))
    }

    fn compare_past_hints(&self, a: &Tuple, b: &Tuple) -> Ordering {
        let by = |parts: &[Part]| {
            let mut orders = parts.iter().map(|part| part.compare(part.of(a), part.of(b)));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        by(&self.parts[self.decided_by_hint..]).then_with(|| {
            // Even in a unique index, keys with a nil never collide.
            let has_nil =
                || self.parts.iter().any(|part| part.is_nullable && part.of(a) == Scalar::Nil);
            if !self.is_unique || has_nil() { by(&self.tie_breakers) } else { Ordering::Equal }
        })
    }

    /// An entry equals every prefix of its own key.
    #[inline]
    pub fn compare_with_key(&self, entry: &Entry, key: &Key) -> Ordering {
        if key.len == 0 {
            return Ordering::Equal;
        }
        entry.hint.cmp(&key.hint).then_with(|| {
            if key.len == self.decided_by_hint {
                return Ordering::Equal;
            }
            let mut values = key.parts.clone();
            let mut orders = self.parts[..key.len].iter().map(|part| {
                let value = Scalar::new(values.token().unwrap_or(Token::Nil), part.kind);
                part.compare(part.of(&entry.tuple), value)
            });
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        })
    }

    /// Checks the key of a SELECT, which may be a prefix and may hold nil.
    pub fn prefix<'a>(&self, array: &'a [u8]) -> Result<Key<'a>> {
        let (expected, got) = (self.parts.len(), Reader::new(array).array()? as usize);
        if got > expected {
            let text = format!("Invalid key part count (expected [0..{expected}], got {got})");
            return Err(Code::KEY_PART_COUNT.error(text));
        }
        self.checked(array, true)
    }

    /// Checks a key that must name one tuple.
    pub fn exact<'a>(&self, array: &'a [u8]) -> Result<Key<'a>> {
        if !self.is_unique {
            return Err(Code::MORE_THAN_ONE_TUPLE
                .error("Get() doesn't support partial keys and non-unique indexes"));
        }
        let (expected, got) = (self.parts.len(), Reader::new(array).array()? as usize);
        if got != expected {
            let text = format!(
                "Invalid key part count in an exact match (expected {expected}, got {got})"
            );
            return Err(Code::EXACT_MATCH.error(text));
        }
        self.checked(array, false)
    }

    fn checked<'a>(&self, array: &'a [u8], allows_nil: bool) -> Result<Key<'a>> {
        let mut values = Reader::new(array);
        let len = values.array()? as usize;
        let mut key = Key { hint: 0, parts: values.clone(), len };
        for (position, part) in self.parts[..len].iter().enumerate() {
            let value = values.token()?;
            if !(part.kind.accepts(&value) || allows_nil && part.is_nullable && value == Token::Nil)
            {
                return Err(Code::KEY_PART_TYPE.error(format!(
                    "Supplied key type of part {position} does not match index part type: expected {}",
                    part.kind
                )));
            }
            check_comparable(&value)?;
            if position == 0 {
                key.hint = part.hint(Scalar::new(value, part.kind));
            }
        }
        Ok(key)
    }

    /// The key of `tuple`, as a request would give it.
    pub fn extract(&self, tuple: &Tuple) -> Vec<u8> {
        let mut key = Vec::new();
        key.array(self.parts.len());
        for part in &self.parts {
            key.raw(msgpack::items(tuple.bytes()).nth(part.field as usize).unwrap_or(NIL));
        }
        key
    }
}

/// Refuses the values that Tarantool can index and [`Scalar`] cannot order.
#[inline]
pub fn check_comparable(value: &Token) -> Result<()> {
    match value {
        Token::Ext(EXT_DECIMAL, _) => Err(Error::unsupported("decimals in indexed fields")),
        _ => Ok(()),
    }
}

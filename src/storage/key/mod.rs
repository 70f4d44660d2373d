//! How an index orders tuples, and how a request's key is checked and compared with them.

mod identity;
mod sought;

use std::cmp::Ordering;
use std::sync::Arc;

use itertools::Either;

use super::field::{FieldType, Number, Scalar};
use super::path::{self, Step};
use super::schema::{Collation, SpaceDef};
use super::tuple::Tuple;
use crate::proto::msgpack::{self, Encode, NIL, Reader, Token};
use crate::proto::{Code, Error, Result};

pub use identity::KeyId;
pub use sought::{Like, Probe};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Part {
    pub field: u32,
    /// The path starts at the field.
    pub path: Vec<Step>,
    pub kind: FieldType,
    /// Without a collation, bytes are compared.
    pub collation: Option<Arc<Collation>>,
    pub is_nullable: bool,
    /// A tuple with nil here stays out of the index.
    pub excludes_null: bool,
    pub is_descending: bool,
    /// It is a part of a HASH index.
    pub is_hashed: bool,
}

/// One part's value.
#[derive(Clone, Copy)]
struct Value<'a> {
    scalar: Scalar<'a>,
    /// A float32 that its field's type does not widen.
    is_narrow: bool,
}

impl<'a> Value<'a> {
    #[inline]
    fn new(token: Token<'a>, kind: FieldType) -> Self {
        Self {
            scalar: Scalar::new(token, kind),
            is_narrow: matches!(token, Token::F32(_)) && kind != FieldType::Double,
        }
    }

    /// Larger ones sort among the integers, and are found as twins.
    fn is_like(self, other: Value) -> bool {
        matches!((self.scalar, other.scalar), (Scalar::Number(a), Scalar::Number(b)) if a.is_like(b) && a.to_f64().abs() < 1e15)
    }

    /// Tarantool hashes a decimal or a fraction by its bytes. So its HASH index can hold equal numbers
    /// in different forms, and this one must be able to as well.
    fn hashed_form(&self) -> (bool, Option<&'a [u8]>) {
        match self.scalar {
            Scalar::Number(Number::Decimal(bytes)) => (false, Some(bytes)),
            Scalar::Number(Number::Float(value)) => (self.is_narrow && value.fract() != 0.0, None),
            _ => (false, None),
        }
    }
}

impl Part {
    /// The field of a space with this name, or a path within one such as `name.first` or `[3][1]`.
    pub fn named(space: &SpaceDef, name: &str) -> Option<Self> {
        let position = |name: &[u8]| space.fields.iter().position(|it| it.name.as_bytes() == name);
        let (field, path) = match position(name.as_bytes()) {
            Some(field) => (field, Vec::new()),
            None => match path::parse(name).ok()?.split_first()? {
                (_, rest) if rest.contains(&Step::Each) => return None,
                (Step::Key(name), rest) => (position(name)?, rest.to_vec()),
                (Step::Index(field), rest) => (*field as usize, rest.to_vec()),
                (Step::Each, _) => return None,
            },
        };
        let def = space.fields.get(field).filter(|_| path.is_empty());
        Some(Self {
            field: field as u32,
            kind: def.map_or(FieldType::Any, |def| def.kind),
            path,
            collation: None,
            is_nullable: true,
            excludes_null: false,
            is_descending: false,
            is_hashed: false,
        })
    }

    /// Gives nil if `tuple` lacks it. The part must not be multikey, here and in the next.
    pub fn value_in<'a>(&self, tuple: &'a [u8]) -> &'a [u8] {
        self.seek(Place { tuple, item: 0 }).and_then(|mut value| value.value().ok()).unwrap_or(NIL)
    }

    /// How its value in `tuple` compares with `value`. An array or a map is equal to itself, and has no order.
    pub fn compare_in(&self, tuple: &[u8], value: &[u8]) -> Option<Ordering> {
        let (ours, theirs) =
            (self.token(Place { tuple, item: 0 }), Reader::new(value).token().ok()?);
        let has_order = |token| token == Token::Nil || Scalar::new(token, self.kind) != Scalar::Nil;
        match has_order(ours) && has_order(theirs) {
            true => Some(self.compare_tokens(ours, theirs)),
            false => (self.value_in(tuple) == value).then_some(Ordering::Equal),
        }
    }

    /// Gives the path from the tuple's root.
    pub fn full_path(&self) -> Vec<Step> {
        [Step::Index(self.field)].into_iter().chain(self.path.iter().cloned()).collect()
    }

    /// Gives the path to a multikey part's array, and the path within each item.
    pub fn around_each(&self) -> Option<(&[Step], &[Step])> {
        let at = self.path.iter().position(|step| *step == Step::Each)?;
        Some((&self.path[..at], &self.path[at + 1..]))
    }

    #[inline]
    fn seek<'a>(&self, place: impl Into<Place<'a>>) -> Option<Reader<'a>> {
        let Place { tuple, item } = place.into();
        if self.path.is_empty() {
            return msgpack::seek(tuple, self.field);
        }
        match self.around_each() {
            Some((_, within)) => path::follow(within, Reader::new(&tuple[item..])),
            None => path::follow(&self.path, msgpack::seek(tuple, self.field)?),
        }
    }

    #[inline(always)]
    fn token<'a>(&self, place: impl Into<Place<'a>>) -> Token<'a> {
        self.seek(place).and_then(|mut value| value.token().ok()).unwrap_or(Token::Nil)
    }

    #[inline]
    fn of<'a>(&self, place: impl Into<Place<'a>>) -> Value<'a> {
        Value::new(self.token(place), self.kind)
    }

    /// This is like [`compare`](Self::compare), with a short cut for the commonest types.
    #[inline(always)]
    fn compare_tokens(&self, a: Token, b: Token) -> Ordering {
        let order = match (a, b) {
            (Token::Uint(a), Token::Uint(b)) if self.kind == FieldType::Unsigned => a.cmp(&b),
            (Token::Str(a), Token::Str(b)) if self.collation.is_none() => a.cmp(b),
            _ => return self.compare(Value::new(a, self.kind), Value::new(b, self.kind)),
        };
        if self.is_descending { order.reverse() } else { order }
    }

    fn compare(&self, a: Value, b: Value) -> Ordering {
        let order = match (&self.collation, a.scalar, b.scalar) {
            (Some(collation), Scalar::Str(a), Scalar::Str(b)) => collation.compare(a, b),
            _ if self.is_hashed => {
                a.scalar.cmp(&b.scalar).then_with(|| a.hashed_form().cmp(&b.hashed_form()))
            }
            _ => a.scalar.cmp(&b.scalar),
        };
        if self.is_descending { order.reverse() } else { order }
    }

    #[inline(never)]
    fn hint_in(&self, tuple: &[u8]) -> u64 {
        self.hint(self.token(Place { tuple, item: 0 }))
    }

    #[inline(always)]
    fn hint(&self, token: Token) -> u64 {
        let hint = match (&self.collation, token) {
            (_, Token::Uint(value)) if self.kind == FieldType::Unsigned => value,
            (Some(collation), Token::Str(text)) => {
                Scalar::Str(&collation.sort_key(text)).hint(self.kind)
            }
            _ => Scalar::new(token, self.kind).hint(self.kind),
        };
        if self.is_descending { !hint } else { hint }
    }
}

/// What an index stores. Most comparisons end at the hint, without a cache miss on the tuple.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    /// In a multikey index, this is instead the offset of the array item that the entry is for.
    pub hint: u64,
    pub tuple: &'a Tuple,
}

impl<'a> From<(u64, &'a Tuple)> for Entry<'a> {
    #[inline]
    fn from((hint, tuple): (u64, &'a Tuple)) -> Self {
        Self { hint, tuple }
    }
}

/// The parts of a key are read from here.
#[derive(Clone, Copy)]
struct Place<'a> {
    tuple: &'a [u8],
    /// This is the offset of the array item, for a multikey part.
    item: usize,
}

impl<'a> From<Entry<'a>> for Place<'a> {
    #[inline]
    fn from(entry: Entry<'a>) -> Self {
        Self { tuple: entry.tuple.bytes(), item: entry.hint as usize }
    }
}

/// A checked key, or a prefix of one.
pub struct Key<'a> {
    hint: u64,
    parts: Reader<'a>,
    pub len: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct KeyDef {
    /// The index's own, at least one; then, if its keys may repeat, the primary key's.
    parts: Vec<Part>,
    own_len: usize,
    is_unique: bool,
    /// It is not unique, or has a nullable part.
    may_repeat: bool,
    /// The position of a multikey part.
    multikey: Option<usize>,
    /// 1 if equal hints mean equal first parts, otherwise 0.
    decided_by_hint: usize,
    /// Equal hints mean equal keys.
    is_decided_by_hint: bool,
    /// The key is the bytes of this field, which is a string in every tuple.
    lone_string: Option<u32>,
    /// A float collides with the decimal that it rounds to, as in Tarantool. That keeps to an order
    /// only in a unique index of one part, where the two are never both present.
    rounds_floats: bool,
}

impl KeyDef {
    pub fn new(own: &[Part], is_unique: bool, primary: &[Part]) -> Self {
        let may_repeat = !is_unique || own.iter().any(|part| part.is_nullable);
        let is_own = |part: &Part| {
            own.iter().any(|own| {
                (own.field, &own.path, &own.collation) == (part.field, &part.path, &part.collation)
            })
        };
        let parts: Vec<_> = own
            .iter()
            .chain(primary.iter().filter(|part| may_repeat && !is_own(part)))
            .cloned()
            .collect();
        let multikey = own.iter().position(|part| part.around_each().is_some());
        let is_hint_exact = parts[0].kind == FieldType::Unsigned
            && multikey.is_none()
            && !parts[0].is_nullable
            && parts[0].path.is_empty();
        let rounds_floats = own.len() == 1
            && !may_repeat
            && !own[0].is_hashed
            && matches!(own[0].kind, FieldType::Number | FieldType::Scalar);
        let lone_string = match &parts[..] {
            [
                Part {
                    field,
                    path,
                    kind: FieldType::String,
                    collation: None,
                    is_nullable: false,
                    is_descending: false,
                    ..
                },
            ] if path.is_empty() => Some(*field),
            _ => None,
        };
        Self {
            lone_string,
            is_decided_by_hint: is_hint_exact && parts.len() == 1,
            parts,
            own_len: own.len(),
            is_unique,
            may_repeat,
            multikey,
            rounds_floats,
            decided_by_hint: is_hint_exact.into(),
        }
    }

    fn own(&self) -> &[Part] {
        &self.parts[..self.own_len]
    }

    /// It is unique, and a part may hold both floats and decimals.
    pub fn may_have_twins(&self) -> bool {
        let is_mixed = |part: &Part| matches!(part.kind, FieldType::Number | FieldType::Scalar);
        self.is_unique && !self.parts[0].is_hashed && self.own().iter().any(is_mixed)
    }

    #[inline]
    pub fn is_multikey(&self) -> bool {
        self.multikey.is_some()
    }

    /// The index must not be multikey.
    #[inline]
    pub fn entry<'a>(&self, tuple: &'a Tuple) -> Entry<'a> {
        Entry { hint: self.hint_of(tuple.bytes()), tuple }
    }

    #[inline(always)]
    fn hint_of(&self, tuple: &[u8]) -> u64 {
        let first = &self.parts[0];
        let unsigned = || msgpack::seek(tuple, first.field)?.uint().ok();
        match (self.decided_by_hint > 0 && !first.is_descending).then(unsigned).flatten() {
            Some(value) => value,
            None => first.hint_in(tuple),
        }
    }

    /// What the index holds for `tuple`: one entry, none, or one for each item of an array.
    #[inline]
    pub fn entries<'a>(&'a self, tuple: &'a Tuple) -> impl Iterator<Item = Entry<'a>> + 'a {
        let entries = match self.multikey {
            None => Either::Left(std::iter::once(self.entry(tuple))),
            Some(position) => {
                let (part, bytes) = (&self.parts[position], tuple.bytes());
                let array = part.around_each().and_then(|(to_array, _)| {
                    path::follow(to_array, msgpack::seek(bytes, part.field)?)
                });
                let items = msgpack::items(array.map_or(NIL, |array| array.rest()));
                Either::Right(items.map(move |item| Entry {
                    hint: (item.as_ptr().addr() - bytes.as_ptr().addr()) as u64,
                    tuple,
                }))
            }
        };
        entries.filter(|entry| self.admits(*entry))
    }

    /// Whether `is_so` holds for some part of some entry of `tuple`.
    pub fn has_part(&self, tuple: &Tuple, is_so: impl Fn(&Part, Token) -> bool) -> bool {
        self.entries(tuple)
            .any(|entry| self.own().iter().any(|part| is_so(part, part.token(entry))))
    }

    #[inline]
    pub fn admits(&self, entry: Entry) -> bool {
        !self.own().iter().any(|part| part.excludes_null && part.of(entry).scalar == Scalar::Nil)
    }

    /// `hint`, if this index is in the order of its hints.
    #[inline]
    fn ordered(&self, hint: u64) -> Option<u64> {
        (!self.is_multikey()).then_some(hint)
    }

    #[inline]
    pub fn hint_of_key(&self, key: &Key) -> Option<u64> {
        self.ordered(key.hint).filter(|_| key.len > 0)
    }

    #[inline]
    fn by_hints(&self, a: u64, b: u64) -> Ordering {
        if self.is_multikey() { Ordering::Equal } else { a.cmp(&b) }
    }

    /// `Equal` means that the two cannot both be in the index.
    #[inline]
    pub fn compare(&self, a: Entry, b: Entry) -> Ordering {
        match self.by_hints(a.hint, b.hint) {
            Ordering::Equal if !self.is_decided_by_hint => self.break_tie(a, b),
            order => order,
        }
    }

    #[inline(never)]
    fn break_tie(&self, a: Entry, b: Entry) -> Ordering {
        match self.rounds_floats && self.parts[0].of(a).is_like(self.parts[0].of(b)) {
            true => Ordering::Equal,
            false => self.compare_past_hints(a.into(), b.into()),
        }
    }

    /// This is like [`compare`](Self::compare), but a total order even among entries that collide.
    #[inline]
    pub fn sort_order(&self, a: Entry, b: Entry) -> Ordering {
        self.by_hints(a.hint, b.hint).then_with(|| self.compare_past_hints(a.into(), b.into()))
    }

    /// Gives the whole key of `tuple`, if that is one string.
    #[inline(always)]
    fn lone_string_of<'a>(&self, tuple: &'a [u8]) -> Option<&'a [u8]> {
        match msgpack::seek(tuple, self.lone_string?)?.token() {
            Ok(Token::Str(text)) => Some(text),
            _ => None,
        }
    }

    fn compare_past_hints(&self, a: Place, b: Place) -> Ordering {
        if let Some((a, b)) = self.lone_string_of(a.tuple).zip(self.lone_string_of(b.tuple)) {
            return a.cmp(b);
        }
        let by = |parts: &[Part]| {
            let mut orders =
                parts.iter().map(|part| part.compare_tokens(part.token(a), part.token(b)));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        by(&self.own()[self.decided_by_hint..]).then_with(|| {
            // Even in a unique index, keys with a nil never collide.
            let has_nil = || {
                self.own().iter().any(|part| part.is_nullable && part.of(a).scalar == Scalar::Nil)
            };
            if !self.is_unique || has_nil() {
                by(&self.parts[self.own_len..])
            } else {
                Ordering::Equal
            }
        })
    }

    /// An entry equals every prefix of its own key.
    #[inline]
    pub fn compare_with_key(&self, entry: Entry, key: &Key) -> Ordering {
        if key.len == 0 {
            return Ordering::Equal;
        }
        match self.by_hints(entry.hint, key.hint) {
            Ordering::Equal if key.len > self.decided_by_hint => {
                self.break_tie_with_key(entry, key)
            }
            order => order,
        }
    }

    #[inline(never)]
    fn break_tie_with_key(&self, entry: Entry, key: &Key) -> Ordering {
        if self.rounds_floats {
            return self.compare_values(self.parts.iter().map(|part| part.of(entry)), key);
        }
        let mut theirs = key.parts.clone();
        if let Some(ours) = self.lone_string_of(entry.tuple.bytes())
            && let Ok(Token::Str(theirs)) = theirs.clone().token()
        {
            return ours.cmp(theirs);
        }
        let mut orders = self.parts[..key.len].iter().map(|part| {
            part.compare_tokens(part.token(entry), theirs.token().unwrap_or(Token::Nil))
        });
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Otherwise its positions lack the primary key.
    pub fn may_repeat(&self) -> bool {
        self.may_repeat
    }

    /// Whether at most one entry equals `key`.
    #[inline]
    pub fn names_one(&self, key: &Key) -> bool {
        !self.may_repeat && key.len == self.own_len
    }

    /// How a position compares with a key, which is no longer than it.
    pub fn compare_keys(&self, position: &Key, key: &Key) -> Ordering {
        self.compare_values(self.values(position), key)
    }

    fn compare_values<'a>(&self, values: impl Iterator<Item = Value<'a>>, key: &Key) -> Ordering {
        let mut orders =
            self.values(key).zip(values).zip(&self.parts).map(|((theirs, ours), part)| {
                if self.rounds_floats && ours.is_like(theirs) {
                    Ordering::Equal
                } else {
                    part.compare(ours, theirs)
                }
            });
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    fn values<'a>(&self, key: &Key<'a>) -> impl Iterator<Item = Value<'a>> {
        let mut values = key.parts.clone();
        self.parts[..key.len]
            .iter()
            .map(move |part| Value::new(values.token().unwrap_or(Token::Nil), part.kind))
    }

    /// Whether `entry` equals `key`, but for a string in the key's last part that only starts its own.
    pub fn extends(&self, entry: Entry, key: &Key) -> bool {
        self.values(key).zip(&self.parts).enumerate().all(|(position, (theirs, part))| {
            let ours = part.of(entry);
            match (ours.scalar, theirs.scalar) {
                (Scalar::Str(ours), Scalar::Str(theirs))
                    if position + 1 == key.len && part.kind == FieldType::String =>
                {
                    ours.starts_with(theirs)
                }
                _ => part.compare(ours, theirs).is_eq(),
            }
        })
    }

    /// Checks the key of a SELECT, which may be a prefix and may hold nil.
    pub fn prefix<'a>(&self, array: &'a [u8]) -> Result<Key<'a>> {
        let (expected, got) = (self.own_len, Reader::new(array).array()? as usize);
        if got > expected {
            let text = format!("Invalid key part count (expected [0..{expected}], got {got})");
            return Err(Code::KEY_PART_COUNT.error(text));
        }
        self.checked(array, true)
    }

    pub fn not_unique() -> Error {
        Code::MORE_THAN_ONE_TUPLE.error("Get() doesn't support partial keys and non-unique indexes")
    }

    /// Checks a key that must name one tuple.
    pub fn exact<'a>(&self, array: &'a [u8]) -> Result<Key<'a>> {
        if !self.is_unique {
            return Err(Self::not_unique());
        }
        let (expected, got) = (self.own_len, Reader::new(array).array()? as usize);
        if got != expected {
            let text = format!(
                "Invalid key part count in an exact match (expected {expected}, got {got})"
            );
            return Err(Code::EXACT_MATCH.error(text));
        }
        self.checked(array, false)
    }

    /// Checks what [`position_of`](Self::position_of) made.
    pub fn position<'a>(&self, array: &'a [u8]) -> Option<Key<'a>> {
        let mut reader = Reader::new(array);
        let is_whole = reader.clone().array().is_ok_and(|len| len as usize == self.parts.len())
            && reader.value() == Ok(array);
        is_whole.then(|| self.checked(array, true).ok())?
    }

    fn checked<'a>(&self, array: &'a [u8], allows_nil: bool) -> Result<Key<'a>> {
        let mut values = Reader::new(array);
        let len = values.array()? as usize;
        let mut key = Key { hint: 0, parts: values.clone(), len };
        for (position, part) in self.parts[..len].iter().enumerate() {
            let value = values.token()?;
            if !(part.kind.unsized_form().accepts(&value)
                || allows_nil && part.is_nullable && value == Token::Nil)
            {
                return Err(Code::KEY_PART_TYPE.error(format!(
                    "Supplied key type of part {position} does not match index part type: expected {}",
                    part.kind
                )));
            }
            if part.kind.range().is_some() && value != Token::Nil && !part.kind.accepts(&value) {
                return Err(Code::KEY_PART_VALUE_OUT_OF_RANGE
                    .error("The value of key part exceeds the supported range for type"));
            }
            if position == 0 {
                key.hint = part.hint(value);
            }
        }
        Ok(key)
    }

    /// A key that tells `entry` from every other in the index. For a primary index, its key.
    pub fn position_of(&self, entry: Entry) -> Vec<u8> {
        let mut key = Vec::new();
        self.put_position(entry.into(), &mut key);
        key
    }

    /// Appends the key of `tuple`. The index must not be multikey.
    #[inline]
    pub fn put_key_of(&self, tuple: &[u8], out: &mut Vec<u8>) {
        self.put_position(Place { tuple, item: 0 }, out)
    }

    #[inline]
    fn put_position(&self, place: Place, out: &mut Vec<u8>) {
        out.array(self.parts.len());
        for part in &self.parts {
            out.raw(part.seek(place).and_then(|mut value| value.value().ok()).unwrap_or(NIL));
        }
    }
}

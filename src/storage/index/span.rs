//! Reading between two keys.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Bound;

use super::Index;
use crate::proto::Result;
use crate::proto::msgpack::{self, Encode, NIL};
use crate::storage::key::{Entry, Key};
use crate::storage::tree::Direction;
use crate::storage::tuple::Tuple;

/// A stretch of an index, and from which end to read it. The bounds are encoded keys, or prefixes.
#[derive(Debug, Clone)]
pub struct Span {
    pub lower: Bound<Vec<u8>>,
    pub upper: Bound<Vec<u8>>,
    pub direction: Direction,
}

impl Span {
    pub fn is_whole(&self) -> bool {
        matches!((&self.lower, &self.upper), (Bound::Unbounded, Bound::Unbounded))
    }

    /// A nil is neither before nor after a value, so an open end stops short of it. That is also so for the part
    /// after a prefix that both bounds share.
    pub fn without_nulls(&self, index: &Index) -> Cow<'_, Self> {
        let open = |bound: &Bound<Vec<u8>>, other: &Bound<Vec<u8>>, is_upper: bool| {
            let prefix: Vec<_> = match bound {
                Bound::Unbounded => Vec::new(),
                Bound::Included(key) => msgpack::items(key).collect(),
                Bound::Excluded(_) => return None,
            };
            let part = index.def.parts.get(prefix.len()).filter(|part| part.is_nullable)?;
            let (Bound::Included(other) | Bound::Excluded(other)) = other else { return None };
            let other: Vec<_> = msgpack::items(other).collect();
            let value = other.strip_prefix(&prefix[..])?.first()?;
            let key =
                msgpack::encoded(|out| out.array(prefix.len() + 1).raw(&prefix.concat()).raw(NIL));
            (*value != NIL && part.is_descending == is_upper).then_some(Bound::Excluded(key))
        };
        match (open(&self.lower, &self.upper, false), open(&self.upper, &self.lower, true)) {
            (Some(lower), _) => Cow::Owned(Self { lower, ..self.clone() }),
            (_, Some(upper)) => Cow::Owned(Self { upper, ..self.clone() }),
            _ => Cow::Borrowed(self),
        }
    }

    /// The bound at which reading starts, and the one at which it ends.
    pub fn ends(&self) -> [Bound<&[u8]>; 2] {
        let [lower, upper] =
            [&self.lower, &self.upper].map(|bound| bound.as_ref().map(Vec::as_slice));
        if self.direction == Direction::Forward { [lower, upper] } else { [upper, lower] }
    }
}

/// A place between two entries.
pub struct Cut<'a> {
    index: &'a Index,
    key: Key<'a>,
    /// The entries that equal the key lie before it.
    follows_equals: bool,
    direction: Direction,
}

impl Cut<'_> {
    fn follows(&self, entry: Entry) -> bool {
        let last_before = if self.follows_equals { Ordering::Equal } else { Ordering::Less };
        self.index.order.compare_with_key(entry, &self.key) <= last_before
    }

    /// Whether a walk in its direction comes to `entry` before it.
    pub fn is_ahead_of(&self, entry: Entry) -> bool {
        self.follows(entry) == (self.direction == Direction::Forward)
    }
}

impl Index {
    /// Tells where reading `span` starts and ends.
    pub fn cuts<'a>(&'a self, span: &'a Span) -> Result<[Cut<'a>; 2]> {
        let cut = |bound: Bound<&'a [u8]>, is_upper: bool| -> Result<_> {
            let (key, is_included) = match bound {
                Bound::Included(key) => (key, true),
                Bound::Excluded(key) => (key, false),
                // Every entry equals the empty key.
                Bound::Unbounded => (msgpack::EMPTY_ARRAY, true),
            };
            let (key, direction) = (self.order.prefix(key)?, span.direction);
            Ok(Cut { index: self, key, follows_equals: is_included == is_upper, direction })
        };
        let ([start, end], is_forward) = (span.ends(), span.direction == Direction::Forward);
        Ok([cut(start, !is_forward)?, cut(end, is_forward)?])
    }

    /// Both ends are found at once, so the walk compares no keys and borrows nothing of `span`.
    pub fn within<'a>(&'a self, span: &Span) -> Result<impl Iterator<Item = &'a Tuple> + use<'a>> {
        self.within_after(span, None)
    }

    /// This is like [`within`](Self::within), for the tuples that come after `last`. With that, the index must not be multikey.
    pub fn within_after<'a>(
        &'a self,
        span: &Span,
        last: Option<&Tuple>,
    ) -> Result<impl Iterator<Item = &'a Tuple> + use<'a>> {
        let [start, end] = self.cuts(span)?;
        let walk = |cut: &Cut| {
            let hint = self.order.hint_of_key(&cut.key);
            self.entries
                .walk(span.direction, hint, |hint, tuple| cut.follows(Entry { hint, tuple }))
        };
        let entries = match last.filter(|last| !start.is_ahead_of(self.order.entry(last))) {
            Some(last) => self.entries.walk(
                span.direction,
                Some(self.order.entry(last).hint),
                |hint, tuple| {
                    self.is_past(Entry { hint, tuple }, last, span.direction)
                        == (span.direction == Direction::Backward)
                },
            ),
            None => walk(&start),
        };
        let mut entries = entries.peekable();
        let first = entries.peek().copied();
        let is_empty = first.is_none_or(|first| !end.is_ahead_of(first.into()));
        let beyond = if is_empty { first } else { walk(&end).next() };
        let is_beyond = move |hint, tuple: &Tuple| {
            beyond.is_some_and(|(at, other)| at == hint && other.is(tuple))
        };
        Ok(entries.map_while(move |(hint, tuple)| (!is_beyond(hint, tuple)).then_some(tuple)))
    }

    /// Whether a walk in this direction comes to `entry` after `last`.
    pub fn is_past(&self, entry: Entry, last: &Tuple, direction: Direction) -> bool {
        let order = self.order.sort_order(entry, self.order.entry(last));
        if direction == Direction::Forward { order.is_gt() } else { order.is_lt() }
    }

    /// Gives the part of `span` from the key of `last` on, and `last` unless that is before the span.
    pub fn resumed(&self, mut span: Span, last: Tuple) -> Result<(Span, Option<Tuple>)> {
        let entry = self.order.entry(&last);
        if self.cuts(&span)?[0].is_ahead_of(entry) {
            return Ok((span, None));
        }
        let (position, len) = (self.order.position_of(entry), self.def.parts.len());
        let key = msgpack::encoded(|out| {
            msgpack::items(&position).take(len).fold(out.array(len), Encode::raw)
        });
        let start =
            if span.direction == Direction::Forward { &mut span.lower } else { &mut span.upper };
        *start = Bound::Included(key);
        Ok((span, Some(last)))
    }

    /// The tuples that follow `last`, in an index that is not multikey.
    pub fn after<'a>(&'a self, last: Option<&Tuple>) -> impl Iterator<Item = &'a Tuple> + use<'a> {
        let last = last.map(|last| self.order.entry(last));
        let is_before = |hint, tuple: &Tuple| {
            last.is_some_and(|last| self.order.sort_order(Entry { hint, tuple }, last).is_le())
        };
        self.entries.walk(Direction::Forward, None, is_before).map(|(_, tuple)| tuple)
    }
}

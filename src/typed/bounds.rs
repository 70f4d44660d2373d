//! From what a query says to a stretch of an index.

use std::borrow::Cow;
use std::ops::Bound;

use super::{Error, ErrorKind, Result, codec};
use crate::proto::msgpack::{self, Encode, encoded};
use crate::storage::schema::SpaceDef;
use crate::storage::{Direction, FieldType, Index, Part, Span, Tuple};

/// The keys are as serde has written them, since only the index tells their types.
#[derive(Clone)]
pub struct Bounds {
    /// Every key starts with these parts.
    pub prefix: Option<Vec<u8>>,
    pub rest: Rest,
    pub direction: Direction,
    pub after: Option<codec::Row>,
}

/// What is asked of the parts after the prefix.
#[derive(Clone)]
pub enum Rest {
    Between(Bound<Vec<u8>>, Bound<Vec<u8>>),
    StartingWith(String),
}

/// The rows of `span` that come after a row.
pub struct Page {
    pub span: Span,
    pub after: Option<Tuple>,
}

impl Default for Bounds {
    fn default() -> Self {
        let rest = Rest::Between(Bound::Unbounded, Bound::Unbounded);
        Self { prefix: None, rest, direction: Direction::Forward, after: None }
    }
}

fn invalid(index: &Index, problem: &str) -> Error {
    Error::new(ErrorKind::Invalid, format!("index '{}' {problem}", index.def.name))
}

impl Bounds {
    pub fn page_of(&self, space: &SpaceDef, index: &Index) -> Result<Page> {
        let prefix = self.prefix.as_ref().map(|prefix| codec::native_key(prefix, &index.def.parts));
        let len = prefix.as_ref().map_or(0, |prefix| msgpack::items(prefix).count());
        let parts = index.def.parts.get(len..).unwrap_or_default();
        let joined = |rest: &[u8]| -> Vec<u8> {
            let Some(prefix) = &prefix else { return rest.into() };
            let items = Vec::from_iter(msgpack::items(prefix).chain(msgpack::items(rest)));
            encoded(|out| out.array(items.len()).raw(&items.concat()))
        };
        let whole = |bound: &Bound<Vec<u8>>| match bound {
            Bound::Unbounded => {
                prefix.as_ref().map_or(Bound::Unbounded, |it| Bound::Included(it.to_vec()))
            }
            bound => bound.as_ref().map(|rest| joined(&codec::native_key(rest, parts))),
        };
        let [lower, upper] = match &self.rest {
            Rest::Between(lower, upper) => [lower, upper].map(whole),
            Rest::StartingWith(text) => {
                let part = parts.first().filter(|part| part.kind == FieldType::String);
                let part = part.ok_or_else(|| {
                    invalid(
                        index,
                        "has no text at the part that starting_with is for; use matching",
                    )
                })?;
                texts_starting_with(text, part).map(|bound| whole(&bound))
            }
        };
        let mut span = Span { lower, upper, direction: self.direction };
        if let Cow::Owned(narrower) = span.without_nulls(index) {
            span = narrower;
        }
        Ok(Page {
            span,
            after: self.after.as_ref().map(|row| position(row, space, index)).transpose()?,
        })
    }
}

fn texts_starting_with(text: &str, part: &Part) -> [Bound<Vec<u8>>; 2] {
    // No UTF-8 has the byte, and collations put the character after all others.
    let highest: &[u8] = if part.collation.is_some() { "\u{ffff}".as_bytes() } else { &[0xff] };
    let key = |end: &[u8]| encoded(|out| out.array(1).str([text.as_bytes(), end].concat()));
    let (first, end) = (Bound::Included(key(&[])), Bound::Excluded(key(highest)));
    if part.is_descending { [end, first] } else { [first, end] }
}

fn position(row: &codec::Row, space: &SpaceDef, index: &Index) -> Result<Tuple> {
    if index.order.is_multikey() {
        let problem = format!(
            "index '{}' is multikey, so a row has no one place in it for after; page by another",
            index.def.name
        );
        return Err(Error::new(ErrorKind::Unsupported, problem));
    }
    let (tuple, mut key) = (row.place(&space.fields)?.over(None), Vec::new());
    index.order.put_key_of(&tuple, &mut key);
    match index.order.position(&key) {
        Some(_) => Ok(Tuple::new(&tuple)),
        None => Err(invalid(
            index,
            "has no place for the row given to after; that needs the fields of this key and of the primary key",
        )),
    }
}

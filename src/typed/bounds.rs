//! From what a query says to a stretch of an index.

use std::borrow::Cow;
use std::ops::Bound;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Error, ErrorKind, Result, codec};
use crate::proto::msgpack::{self, Encode, NIL, encoded};
use crate::storage::schema::{Collation, FieldDef, SpaceDef};
use crate::storage::{Direction, FieldType, Index, Part, Span, Tuple};

/// The keys are as serde has written them, since only the index tells their types.
#[derive(Clone)]
pub struct Bounds {
    /// Every key starts with these parts.
    pub prefix: Option<Vec<u8>>,
    pub rest: Rest,
    pub direction: Direction,
    pub after: Option<LastRow>,
}

/// The last row of a page.
#[derive(Clone)]
pub struct LastRow {
    row: codec::Row,
    /// This reads a tuple as the row's Rust type, and writes it again.
    reread: fn(&[u8], &[FieldDef]) -> Result<codec::Row>,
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
                if !part.collation.as_deref().is_none_or(keeps_prefixes_together) {
                    let problem = "has a collation that puts other texts among those that start alike; \
                                   starting_with needs a part that is case_insensitive or has no collation";
                    return Err(invalid(index, problem));
                }
                texts_starting_with(text, part).map(|bound| whole(&bound))
            }
        };
        let mut span = Span { lower, upper, direction: self.direction };
        if let Cow::Owned(narrower) = span.without_nulls(index) {
            span = narrower;
        }
        Ok(Page {
            span,
            after: self.after.as_ref().map(|row| row.position(space, index)).transpose()?,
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

/// Where case, accents or the values of numbers count, "Attic" lies between "at" and "atü", and "2" between "1" and "10".
fn keeps_prefixes_together(collation: &Collation) -> bool {
    collation.compare(b"b", "B\u{301}".as_bytes()).is_eq() && collation.compare(b"10", b"2").is_lt()
}

impl LastRow {
    pub fn new<T: Serialize + DeserializeOwned>(row: &T) -> Result<Self> {
        Ok(Self {
            row: codec::encode_row(row)?,
            reread: |tuple, format| codec::encode_row(&codec::decode_row::<T>(tuple, format)?),
        })
    }

    fn position(&self, space: &SpaceDef, index: &Index) -> Result<Tuple> {
        if index.order.is_multikey() {
            let problem = format!(
                "index '{}' is multikey, so a row has no one place in it for after; page by another",
                index.def.name
            );
            return Err(Error::new(ErrorKind::Unsupported, problem));
        }
        let (format, placed) = (&space.fields, self.row.place(&space.fields)?);
        let key_of = |row: &codec::Placed| {
            let mut key = Vec::new();
            index.order.put_key_of(&row.over(None), &mut key);
            key
        };
        let is_unknown = |part: &Part| placed.fields.get(part.field as usize) == Some(&None);
        if index.def.parts.iter().any(is_unknown)
            || index.order.position(&key_of(&placed)).is_none()
        {
            let problem = "has no place for the row given to after; that needs the fields of this key and of the primary key";
            return Err(invalid(index, problem));
        }
        // A row that shows a default may be stored with a null, and so lie elsewhere.
        for at in
            index.def.parts.iter().filter(|part| part.is_nullable).map(|part| part.field as usize)
        {
            let mut null = self.row.place(format)?;
            let (Some(field), Some(value)) =
                (format.get(at).filter(|it| it.is_nullable), null.fields.get_mut(at))
            else {
                continue;
            };
            *value = Some(NIL.into());
            if let Ok(again) = (self.reread)(&null.over(None), format)
                && key_of(&again.place(format)?) != key_of(&null)
            {
                let problem = format!(
                    "has no one place for the row given to after, which reads a null in '{}' as its default; make that field an Option",
                    field.name
                );
                return Err(invalid(index, &problem));
            }
        }
        Ok(Tuple::new(&placed.over(None)))
    }
}

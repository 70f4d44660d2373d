//! The outermost level of a row, for serde to read.

use std::cell::Cell;
use std::marker::PhantomData;

use rmp_serde::decode::Error;
use serde::de::value::{BorrowedStrDeserializer, U64Deserializer};
use serde::de::{self, DeserializeSeed, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::forward_to_deserialize_any;

use super::fields::Fit;
use super::native::Extension;
use crate::proto::msgpack::{self, NIL, Reader};
use crate::storage::schema::FieldDef;

pub struct Row<'a, 'r> {
    pub tuple: &'a [u8],
    pub format: &'r [FieldDef],
    /// What earlier tries have shown that a struct is not to be offered.
    pub refused: &'r [Offer],
    /// The offer that the struct is considering. If the read fails, it has refused that.
    pub pending: &'r Cell<Option<Offer>>,
}

/// serde tells neither which fields take nil, nor which names are aliases. Both show only in a refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    /// The nil at this position of the tuple.
    Nil(u32),
    /// A name that the format lacks. An alias of a field that is already set is refused as a duplicate.
    Name(&'static str),
}

struct Fields<'a, 'r> {
    row: Row<'a, 'r>,
    reader: Reader<'a>,
    /// How many the tuple has, how many are offered, and how many have been taken.
    present: u32,
    offered: u32,
    taken: u32,
    /// The struct's name for each field of the tuple, if they are not in its own order.
    names: Vec<Option<&'static str>>,
    /// A name that is offered last, and the error for the case that it is a field of its own.
    ambiguous: Option<(&'static str, String)>,
}

impl<'a, 'r> Row<'a, 'r> {
    #[inline]
    fn fields(self, offered: impl FnOnce(u32) -> u32) -> Result<Fields<'a, 'r>, Error> {
        let mut reader = Reader::new(self.tuple);
        let present = reader.array().map_err(|_| Error::custom("it is not an array"))?;
        Ok(Fields {
            row: self,
            reader,
            present,
            offered: offered(present),
            taken: 0,
            names: Vec::new(),
            ambiguous: None,
        })
    }
}

impl<'de> de::Deserializer<'de> for Row<'de, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.fields(|present| present)?)
    }

    /// A struct is read as a map from positions or names, so that serde's own rules for an absent field apply.
    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Some(mut fit) = Fit::of(names, self.format) else {
            return visitor.visit_map(self.fields(|present| present.min(names.len() as u32))?);
        };
        fit.rest.retain(|at| !self.refused.contains(&Offer::Name(names[*at])));
        let ambiguous = fit.ambiguity(names, self.format).map(|error| (names[fit.rest[0]], error));
        fit.rest.retain(|_| ambiguous.is_none());
        let names: Vec<_> = fit.positions().map(|at| at.map(|at| names[at])).collect();
        let fields = self.fields(|present| present.min(names.len() as u32))?;
        visitor.visit_map(Fields { names, ambiguous, ..fields })
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.fields(|_| len as u32)?)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit_struct seq map enum identifier
    }
}

impl<'de> Fields<'de, '_> {
    #[inline]
    fn take<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.taken += 1;
        let value = match self.taken <= self.present {
            true => self.reader.value().map_err(|_| Error::custom("it is not MessagePack"))?,
            false => NIL,
        };
        let decoded = match Extension::of(value) {
            Some(extension) => seed.deserialize(extension),
            None => seed.deserialize(&mut msgpack::deserializer(value)),
        };
        decoded.map_err(|problem| Error::custom(format_args!("field {}: {problem}", self.taken)))
    }
}

impl<'de> SeqAccess<'de> for Fields<'de, '_> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        (self.taken < self.offered).then(|| self.take(seed)).transpose()
    }
}

impl<'de> MapAccess<'de> for Fields<'de, '_> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        while self.taken < self.offered {
            match self.names.get(self.taken as usize) {
                _ if self.row.refused.contains(&Offer::Nil(self.taken)) => {}
                Some(None) => {}
                Some(Some(name)) => {
                    if self.taken as usize >= self.row.format.len() {
                        self.row.pending.set(Some(Offer::Name(name)));
                    }
                    return seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some);
                }
                None => return seed.deserialize(U64Deserializer::new(self.taken.into())).map(Some),
            }
            self.take(PhantomData::<IgnoredAny>)?;
        }
        let Some((name, _)) = self.ambiguous else { return Ok(None) };
        self.row.pending.set(Some(Offer::Name(name)));
        seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.row.pending.set(None);
        if let Some((_, error)) = self.ambiguous.take_if(|_| self.taken >= self.offered) {
            return Err(Error::custom(error));
        }
        let nil = self.reader.rest().starts_with(NIL).then_some(Offer::Nil(self.taken));
        self.take(seed).inspect_err(|_| self.row.pending.set(nil))
    }
}

//! The outermost level of a row, for serde to read.

use std::cell::Cell;
use std::marker::PhantomData;

use rmp_serde::decode::Error;
use serde::de::value::{BorrowedStrDeserializer, U64Deserializer};
use serde::de::{self, DeserializeSeed, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::forward_to_deserialize_any;

use super::fields::places;
use crate::proto::msgpack::{self, NIL, Reader};
use crate::storage::schema::FieldDef;

pub struct Row<'a, 'r> {
    pub tuple: &'a [u8],
    pub format: &'r [FieldDef],
    /// The positions that a struct is not to be shown.
    pub absent: &'r [u32],
    /// Set to the position of a nil that a struct's field does not take.
    pub refused_nil: &'r Cell<Option<u32>>,
}

struct Fields<'a, 'r> {
    row: Row<'a, 'r>,
    reader: Reader<'a>,
    /// How many the tuple has, how many are offered, and how many have been taken.
    present: u32,
    offered: u32,
    taken: u32,
    /// The struct's name for each field of the format, if they are not in its own order.
    names: Vec<Option<&'static str>>,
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
        })
    }
}

impl<'de> de::Deserializer<'de> for Row<'de, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.fields(|present| present)?)
    }

    /// As a map from positions or names, so that serde's own rules for an absent field apply.
    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let places = places(names, self.format).map_err(Error::custom)?.unwrap_or_default();
        let fields = self.fields(|present| present.min(names.len().max(places.len()) as u32))?;
        let names = places.into_iter().map(|at| at.map(|at| names[at])).collect();
        visitor.visit_map(Fields { names, ..fields })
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
        (seed.deserialize(&mut msgpack::deserializer(value)))
            .map_err(|problem| Error::custom(format_args!("field {}: {problem}", self.taken)))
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
                _ if self.row.absent.contains(&self.taken) => {}
                Some(None) => {}
                Some(Some(name)) => {
                    return seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some);
                }
                None => return seed.deserialize(U64Deserializer::new(self.taken.into())).map(Some),
            }
            self.take(PhantomData::<IgnoredAny>)?;
        }
        Ok(None)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let nil = self.reader.rest().starts_with(NIL).then_some(self.taken);
        self.take(seed).inspect_err(|_| self.row.refused_nil.set(nil))
    }
}

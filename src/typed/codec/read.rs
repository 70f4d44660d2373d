//! The outermost level of a row, for serde to read.

use rmp_serde::decode::Error;
use serde::de::value::U64Deserializer;
use serde::de::{self, DeserializeSeed, Error as _, MapAccess, SeqAccess, Visitor};
use serde::forward_to_deserialize_any;

use crate::proto::msgpack::{self, NIL, Reader};

pub struct Row<'a>(pub &'a [u8]);

struct Fields<'a> {
    reader: Reader<'a>,
    /// How many the tuple has, how many are offered, and how many have been taken.
    present: u32,
    offered: u32,
    taken: u32,
}

impl<'a> Row<'a> {
    #[inline]
    fn fields(self, offered: impl FnOnce(u32) -> u32) -> Result<Fields<'a>, Error> {
        let mut reader = Reader::new(self.0);
        let present = reader.array().map_err(|_| Error::custom("it is not an array"))?;
        Ok(Fields { reader, present, offered: offered(present), taken: 0 })
    }
}

impl<'de> de::Deserializer<'de> for Row<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.fields(|present| present)?)
    }

    /// As a map from positions, so that serde's own rules for an absent field apply.
    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(self.fields(|present| present.min(names.len() as u32))?)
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

impl<'de> Fields<'de> {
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

impl<'de> SeqAccess<'de> for Fields<'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        (self.taken < self.offered).then(|| self.take(seed)).transpose()
    }
}

impl<'de> MapAccess<'de> for Fields<'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let position = U64Deserializer::new(self.taken.into());
        (self.taken < self.offered).then(|| seed.deserialize(position)).transpose()
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.take(seed)
    }
}

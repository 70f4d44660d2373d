//! The outermost level of a row, for serde to write.

use rmp_serde::encode::Error;
use serde::ser::{self, Error as _, Impossible, Serialize};

use super::Kind;
use crate::proto::msgpack::Encode;

#[derive(Default)]
pub struct Row {
    fields: Vec<u8>,
    count: usize,
    kind: Kind,
}

type Encoded = Result<super::Row, Error>;
type Never = Impossible<super::Row, Error>;

impl Row {
    fn push(&mut self, field: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        self.count += 1;
        rmp_serde::encode::write_named(&mut self.fields, field)
    }

    fn finish(self) -> Encoded {
        const MAX_HEAD_LEN: usize = 5;
        let mut tuple = Vec::with_capacity(MAX_HEAD_LEN + self.fields.len());
        tuple.array(self.count).raw(&self.fields);
        Ok(super::Row { tuple, kind: self.kind })
    }
}

macro_rules! refuse {
    ($($method:ident($($argument:ty),*) -> $done:ty;)*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$done, Error> {
            Err(not_a_row())
        }
    )*};
}

fn not_a_row() -> Error {
    Error::custom("a row must be a struct without flattened fields, a tuple or a sequence")
}

impl ser::Serializer for Row {
    type Ok = super::Row;
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeStruct = Self;
    type SerializeMap = Never;
    type SerializeTupleVariant = Never;
    type SerializeStructVariant = Never;

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        Ok(Self { kind: Kind::Tuple, ..self })
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Self, Error> {
        self.serialize_tuple(len)
    }

    fn serialize_struct(self, _: &str, len: usize) -> Result<Self, Error> {
        Ok(Self { kind: Kind::Struct(Vec::with_capacity(len)), ..self })
    }

    fn serialize_unit(self) -> Encoded {
        self.finish()
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, inner: &T) -> Encoded {
        inner.serialize(self)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, _: &T) -> Encoded {
        Err(not_a_row())
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        _: &str,
        _: &T,
    ) -> Encoded {
        Err(not_a_row())
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    refuse! {
        serialize_bool(bool) -> super::Row; serialize_char(char) -> super::Row;
        serialize_i8(i8) -> super::Row; serialize_i16(i16) -> super::Row;
        serialize_i32(i32) -> super::Row; serialize_i64(i64) -> super::Row;
        serialize_u8(u8) -> super::Row; serialize_u16(u16) -> super::Row;
        serialize_u32(u32) -> super::Row; serialize_u64(u64) -> super::Row;
        serialize_f32(f32) -> super::Row; serialize_f64(f64) -> super::Row;
        serialize_str(&str) -> super::Row; serialize_bytes(&[u8]) -> super::Row;
        serialize_none() -> super::Row; serialize_unit_struct(&str) -> super::Row;
        serialize_unit_variant(&str, u32, &str) -> super::Row;
        serialize_map(Option<usize>) -> Never;
        serialize_tuple_variant(&str, u32, &str, usize) -> Never;
        serialize_struct_variant(&str, u32, &str, usize) -> Never;
    }
}

macro_rules! lists {
    ($($list:ident::$method:ident),*) => {$(
        impl ser::$list for Row {
            type Ok = super::Row;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, field: &T) -> Result<(), Error> {
                self.push(field)
            }

            fn end(self) -> Encoded {
                self.finish()
            }
        }
    )*};
}

lists!(
    SerializeSeq::serialize_element,
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field
);

impl ser::SerializeStruct for Row {
    type Ok = super::Row;
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        name: &'static str,
        field: &T,
    ) -> Result<(), Error> {
        if let Kind::Struct(names) = &mut self.kind {
            names.push(name);
        }
        self.push(field)
    }

    /// The fields after it must keep their places.
    fn skip_field(&mut self, name: &'static str) -> Result<(), Error> {
        self.serialize_field(name, &())
    }

    fn end(self) -> Encoded {
        self.finish()
    }
}

//! Finding a struct's fields through its `Deserialize`.
//!
//! serde names the fields, but shows a field's type only by what it asks for, and a default only by not missing the
//! field. So the struct is read several times, from made-up values.

use std::cell::Cell;
use std::fmt;

use serde::de::value::{BorrowedStrDeserializer, StrDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};
use serde::forward_to_deserialize_any;

use super::{Field, Type};
use crate::proto::msgpack::{self, EXT_DATETIME, EXT_DECIMAL, EXT_UUID, Encode};
use crate::typed::codec::name_of;
use crate::typed::{Error, ErrorKind, Result};

/// A type that checks its text is offered each of these in turn.
const TEXTS: [&str; 9] = [
    "1",
    "1970-01-01T00:00:00Z",
    "1970-01-01T00:00:00",
    "1970-01-01",
    "00:00:00",
    "1970-01-01T00:00:00+00:00[UTC]",
    "00000000-0000-4000-8000-000000000000",
    "https://example.org/",
    "name@example.org",
];
const EXTENSIONS: [(Type, i8, &[u8]); 3] = [
    (Type::Uuid, EXT_UUID, &[1; 16]),
    (Type::Decimal, EXT_DECIMAL, &[0, 0x1c]),
    (Type::Datetime, EXT_DATETIME, &[0; 8]),
];
/// A recursive type is followed no deeper.
const MAX_DEPTH: u8 = 16;

/// Why a read has ended.
#[derive(Debug)]
enum Stop {
    /// The type is a struct with these names, aliases included.
    Struct(&'static [&'static str]),
    Missing(&'static str),
    Duplicate(&'static str),
    Other,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Stop {}

impl de::Error for Stop {
    fn custom<T>(_: T) -> Self {
        Self::Other
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Missing(name)
    }

    fn duplicate_field(name: &'static str) -> Self {
        Self::Duplicate(name)
    }
}

/// What a field has asked for.
#[derive(Default)]
struct Seen {
    kind: Cell<Option<Type>>,
    is_option: Cell<bool>,
    variants: Cell<usize>,
}

/// A made-up value of whatever type is asked for.
#[derive(Clone, Copy)]
struct Sample<'a> {
    /// This picks the text, the extension and the variant.
    choice: usize,
    depth: u8,
    /// Only the field's own value has this, and none within it.
    seen: Option<&'a Seen>,
}

impl Sample<'_> {
    fn of(choice: usize) -> Self {
        Self { choice, depth: 0, seen: None }
    }

    fn note(self, kind: Type) {
        self.seen.inspect(|seen| seen.kind.set(Some(kind)));
    }

    /// Notes the type that a value of `T` is stored as, if it is from one of the known crates.
    fn note_unless_known<T>(self, plain: Type) {
        self.note(match name_of::<T>() {
            ("uuid", _) => Type::Uuid,
            ("chrono", "DateTime") | ("jiff", "Timestamp") => Type::Datetime,
            ("time", name) if name.ends_with("DateTime") => Type::Datetime,
            ("rust_decimal", "Decimal") | ("bigdecimal", "BigDecimal") => Type::Decimal,
            _ => plain,
        })
    }

    /// Gives the content of a newtype or an `Option`, which is still the field's own value.
    fn unwrapped(self) -> Result<Self, Stop> {
        (self.depth < MAX_DEPTH)
            .then_some(Self { depth: self.depth + 1, ..self })
            .ok_or(Stop::Other)
    }

    fn inner(self) -> Result<Self, Stop> {
        Ok(Self { seen: None, ..self.unwrapped()? })
    }

    fn items<'de, V: Visitor<'de>>(self, left: usize, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_seq(Items { sample: self.inner()?, left })
    }
}

macro_rules! plain {
    ($($($method:ident)|+ => $kind:ident, $visit:ident $arguments:tt;)*) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
            self.note(Type::$kind);
            visitor.$visit $arguments
        }
    )+)*};
}

impl<'de> Deserializer<'de> for Sample<'_> {
    type Error = Stop;

    plain! {
        deserialize_bool => Boolean, visit_bool(true);
        deserialize_u8 | deserialize_u16 | deserialize_u32 | deserialize_u64 => Unsigned, visit_u64(1);
        deserialize_i8 | deserialize_i16 | deserialize_i32 | deserialize_i64 => Integer, visit_i64(1);
        deserialize_u128 | deserialize_i128 => Varbinary, visit_u64(1);
        deserialize_f32 => Number, visit_f32(1.0);
        deserialize_char => String, visit_char('1');
        deserialize_unit | deserialize_ignored_any => Any, visit_unit();
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.note_unless_known::<V::Value>(Type::Any);
        visitor.visit_str(TEXTS[self.choice % TEXTS.len()])
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.note_unless_known::<V::Value>(Type::Double);
        visitor.visit_f64(1.0)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.note_unless_known::<V::Value>(Type::String);
        visitor.visit_str(TEXTS[self.choice % TEXTS.len()])
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.note_unless_known::<V::Value>(Type::Varbinary);
        visitor.visit_bytes(&[1; 16])
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        let Some(seen) = self.seen else { return visitor.visit_none() };
        seen.is_option.set(true);
        visitor.visit_some(self.unwrapped()?)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        if name != rmp_serde::MSGPACK_EXT_STRUCT_NAME {
            return visitor.visit_newtype_struct(self.unwrapped()?);
        }
        let (kind, extension, payload) = EXTENSIONS[self.choice % EXTENSIONS.len()];
        self.note(kind);
        let value: Vec<u8> = msgpack::encoded(|out| out.ext(extension, payload));
        let mut reader = rmp_serde::Deserializer::new(&value[..]);
        reader.deserialize_newtype_struct(name, visitor).map_err(|_| Stop::Other)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_tuple(0, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Stop> {
        self.note_unless_known::<V::Value>(Type::Array);
        self.items(len, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        self.note(Type::Map);
        visitor.visit_map(Entries([].iter(), None))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        names: &[&str],
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.note(if name == "SystemTime" { Type::Datetime } else { Type::Map });
        self.items(names.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.note(Type::Any);
        self.seen.inspect(|seen| seen.variants.set(variants.len()));
        let variant = variants.iter().cycle().nth(self.choice).ok_or(Stop::Other)?;
        visitor.visit_enum(Variant(variant, self))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any! { unit_struct identifier }
}

struct Items<'a> {
    sample: Sample<'a>,
    left: usize,
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Stop;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Stop> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(self.sample).map(Some)
    }
}

struct Variant<'a>(&'static str, Sample<'a>);

impl<'de, 'a> EnumAccess<'de> for Variant<'a> {
    type Error = Stop;
    type Variant = Sample<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Sample<'a>), Stop> {
        Ok((seed.deserialize(StrDeserializer::new(self.0))?, self.1))
    }
}

impl<'de> VariantAccess<'de> for Sample<'_> {
    type Error = Stop;

    fn unit_variant(self) -> Result<(), Stop> {
        self.note(Type::String);
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Stop> {
        seed.deserialize(self.inner()?)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Stop> {
        self.items(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, names: &[&str], visitor: V) -> Result<V::Value, Stop> {
        self.items(names.len(), visitor)
    }
}

type Entry<'a> = (&'static str, Sample<'a>);

/// The fields that are left to offer, and the value of the one whose name has been taken.
struct Entries<'a>(std::slice::Iter<'a, Entry<'a>>, Option<Sample<'a>>);

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Stop;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Stop> {
        let Some((name, sample)) = self.0.next() else { return Ok(None) };
        self.1 = Some(*sample);
        seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Stop> {
        seed.deserialize(self.1.ok_or(Stop::Other)?).map_err(|_| Stop::Other)
    }
}

/// A row with these fields. With `None`, it only asks for their names.
struct Row<'a>(Option<&'a [Entry<'a>]>);

impl<'de> Deserializer<'de> for Row<'_> {
    type Error = Stop;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Stop> {
        Err(Stop::Other)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_map(Entries(self.0.ok_or(Stop::Struct(names))?.iter(), None))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_newtype_struct(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}

type Read = fn(Row) -> Result<(), Stop>;

struct Found {
    /// This is its own name, even if it was found by an alias.
    name: &'static str,
    kind: Type,
    is_option: bool,
    /// The sample that it takes, if it takes any.
    choice: Option<usize>,
}

fn examine(read: Read, name: &'static str) -> Found {
    // A field that has taken its value refuses a second, under its own name.
    let offer = |choice, seen: &Seen| {
        let entry = (name, Sample { seen: Some(seen), ..Sample::of(choice) });
        if let Err(Stop::Duplicate(name)) = read(Row(Some(&[entry, entry]))) {
            Some((choice, name))
        } else {
            None
        }
    };
    let seen = Seen::default();
    let taken = (0..TEXTS.len()).find_map(|choice| offer(choice, &seen));
    // An enum is text only if no variant holds anything.
    let is_mixed = (0..seen.variants.get()).any(|choice| {
        let variant = Seen::default();
        offer(choice, &variant);
        variant.kind.get() != Some(Type::String)
    });
    Found {
        name: taken.map_or(name, |(_, name)| name),
        kind: seen.kind.get().filter(|_| !is_mixed).unwrap_or(Type::Any),
        is_option: seen.is_option.get(),
        choice: taken.map(|(choice, _)| choice),
    }
}

pub(super) fn fields_of<T: DeserializeOwned>() -> Result<Vec<Field>> {
    let read: Read = |row| T::deserialize(row).map(drop);
    let Err(Stop::Struct(names)) = read(Row(None)) else {
        let name = std::any::type_name::<T>();
        let problem = format!(
            "{name} is not a struct with named fields, or has a flattened one; list its fields after SpaceSchema::new"
        );
        return Err(Error::new(ErrorKind::Invalid, problem));
    };
    let mut fields = Vec::from_iter(names.iter().map(|name| examine(read, name)));
    fields.dedup_by_key(|field| field.name);
    // The struct misses one field at a time, in its own order. Past one that takes no sample, no default can be seen.
    let (mut required, mut known) = (Vec::new(), fields.len());
    while let Err(stop) = read(Row(Some(&required))) {
        let is_missed = |field: &Found| matches!(stop, Stop::Missing(name) if name == field.name);
        let at = fields.iter().position(is_missed);
        match at.and_then(|at| Some((fields[at].name, Sample::of(fields[at].choice?)))) {
            Some(entry) if required.len() < fields.len() => required.push(entry),
            _ => {
                known = at.unwrap_or(0);
                break;
            }
        }
    }
    let field = |(at, Found { name, kind, is_option, .. })| {
        let has_default = at < known && required.iter().all(|(it, _)| *it != name);
        Field::new(name, kind, is_option || has_default)
    };
    Ok(fields.into_iter().enumerate().map(field).collect())
}

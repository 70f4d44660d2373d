//! Turning Lua values into MessagePack and back, by Tarantool's rules.
//!
//! A tuple and each extension type is cdata that holds its own encoding, and has no fields. So the codec only copies
//! those bytes, and a script without `ffi` cannot reach past them.

mod decode;
mod encode;

use std::cell::{Cell, OnceCell};

use super::vm::{Cdata, Lua, Ref, Slot, Value};
use crate::proto::msgpack::{EXT_DATETIME, EXT_DECIMAL, EXT_INTERVAL, EXT_UUID};

pub use decode::Decoder;
pub use encode::Encoder;

/// The nanoseconds and the zone of a datetime that has neither. Its encoding leaves them out.
const EMPTY_DATETIME_TAIL: &[u8] = &[0; 8];

/// The types of cdata that stand for MessagePack values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It holds the id of its format, and then its array.
    Tuple,
    /// This and the next three hold the content of their extension.
    Decimal,
    Uuid,
    Datetime,
    Interval,
    Varbinary,
    /// It holds any one encoded value.
    Object,
    /// It is empty. Its fields are in a Lua table.
    Error,
}

impl Kind {
    const NAMES: [(&str, Self); 8] = [
        ("tuple", Self::Tuple),
        ("decimal", Self::Decimal),
        ("uuid", Self::Uuid),
        ("datetime", Self::Datetime),
        ("interval", Self::Interval),
        ("varbinary", Self::Varbinary),
        ("object", Self::Object),
        ("error", Self::Error),
    ];
    const EXTENSIONS: [(i8, Self); 4] = [
        (EXT_DECIMAL, Self::Decimal),
        (EXT_UUID, Self::Uuid),
        (EXT_DATETIME, Self::Datetime),
        (EXT_INTERVAL, Self::Interval),
    ];

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::NAMES.iter().find(|(own, _)| own.as_bytes() == name).map(|(_, kind)| *kind)
    }

    pub fn extension(self) -> Option<i8> {
        Self::EXTENSIONS.iter().find(|(_, own)| *own == self).map(|(extension, _)| *extension)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// What the Lua side has made for the codec.
#[derive(Default)]
pub struct Types {
    /// This has the id of each [`Kind`]'s C type.
    ids: [Cell<u32>; Kind::NAMES.len()],
    pub constants: OnceCell<Constants>,
}

pub struct Constants {
    pub null: Ref,
    /// These are the metatables of decoded arrays and maps.
    pub array: Ref,
    pub map: Ref,
}

/// Names the field names of a tuple. The default has none.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct FormatId(pub u32);

impl Types {
    pub fn define(&self, kind: Kind, id: u32) {
        self.ids[kind as usize].set(id);
    }

    #[inline]
    pub fn kind_of(&self, cdata: Cdata) -> Option<Kind> {
        self.ids
            .iter()
            .position(|id| id.get() == cdata.kind)
            .map(|position| Kind::NAMES[position].1)
    }

    pub fn push(&self, lua: &Lua, kind: Kind, bytes: &[u8]) {
        // A datetime can be changed in place, so it always has room for its long form.
        let is_short = kind == Kind::Datetime && bytes.len() == EMPTY_DATETIME_TAIL.len();
        let tail = if is_short { EMPTY_DATETIME_TAIL } else { &[] };
        lua.push_cdata(self.ids[kind as usize].get(), bytes, tail);
    }

    #[inline]
    pub fn push_tuple(&self, lua: &Lua, format: FormatId, array: &[u8]) {
        lua.push_cdata(self.ids[Kind::Tuple as usize].get(), &format.0.to_le_bytes(), array);
    }

    #[inline]
    pub fn tuple<'a>(&self, value: Value<'a>) -> Option<(FormatId, &'a [u8])> {
        let Value::Cdata(cdata) = value else { return None };
        let (format, array) = cdata.bytes.split_first_chunk()?;
        (cdata.kind == self.ids[Kind::Tuple as usize].get())
            .then_some((FormatId(u32::from_le_bytes(*format)), array))
    }
}

/// These are the options of `msgpack.cfg` and `json.cfg` that shape a value.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub max_depth: u32,
    pub deep_as_nil: bool,
    pub sparse_convert: bool,
    pub sparse_ratio: u64,
    pub sparse_safe: u64,
    pub invalid_numbers: bool,
    pub invalid_as_nil: bool,
    pub use_tostring: bool,
    pub load_metatables: bool,
    pub error_as_ext: bool,
    /// Decimals, UUIDs, datetimes, intervals and errors become their text.
    pub extensions_as_text: bool,
    pub save_metatables: bool,
    /// A nil becomes Lua's, and a binary value a string. A native's results are decoded so.
    pub is_plain: bool,
}

impl Options {
    pub const DEFAULT: Self = Self {
        max_depth: 128,
        deep_as_nil: false,
        sparse_convert: true,
        sparse_ratio: 2,
        sparse_safe: 10,
        invalid_numbers: true,
        invalid_as_nil: false,
        use_tostring: false,
        load_metatables: true,
        error_as_ext: true,
        extensions_as_text: false,
        save_metatables: true,
        is_plain: false,
    };
    pub const PLAIN: Self = Self { save_metatables: false, is_plain: true, ..Self::DEFAULT };
    /// Both directions recurse, so no option goes beyond this.
    const MAX_DEPTH: u32 = 1024;

    /// Reads a table of them under Tarantool's names. Anything else gives the defaults.
    pub fn read(lua: &Lua, slot: Slot) -> Self {
        let Value::Table(table) = lua.get(slot) else { return Self::DEFAULT };
        let (mut lua, mut options) = (lua.above(), Self::DEFAULT);
        lua.push_nil();
        while lua.next(table) {
            let (flag, count) = (lua.last().is_true(), lua.last().count().unwrap_or_default());
            lua.pop();
            let Value::Str(name) = lua.last() else { continue };
            match name {
                b"encode_max_depth" => options.max_depth = count.min(Self::MAX_DEPTH.into()) as u32,
                b"encode_deep_as_nil" => options.deep_as_nil = flag,
                b"encode_sparse_convert" => options.sparse_convert = flag,
                b"encode_sparse_ratio" => options.sparse_ratio = count,
                b"encode_sparse_safe" => options.sparse_safe = count,
                b"encode_invalid_numbers" => options.invalid_numbers = flag,
                b"encode_invalid_as_nil" => options.invalid_as_nil = flag,
                b"encode_use_tostring" => options.use_tostring = flag,
                b"encode_load_metatables" => options.load_metatables = flag,
                b"encode_error_as_ext" => options.error_as_ext = flag,
                b"encode_extensions_as_text" => options.extensions_as_text = flag,
                b"decode_save_metatables" => options.save_metatables = flag,
                _ => {}
            }
        }
        options
    }
}

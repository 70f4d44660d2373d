//! The maps of options in the rows of system spaces.

use crate::proto::msgpack::{self, Malformed, Reader, Token};

/// What an option holds.
#[derive(Debug, Clone, Copy)]
pub enum Value {
    Flag,
    Unsigned,
    Integer,
    Number,
    Text,
    /// The value is one of these words, in any letter case.
    OneOf(&'static [&'static str]),
    Map,
    Any,
}

/// The options that Tarantool 3 has for one kind of object.
pub type Known = [(&'static str, Value)];

/// What the SQL of Tarantool does about a nil.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NullableAction {
    /// Nothing, since nil is allowed.
    None,
    Default,
    /// Such as `abort`.
    Other(String),
}

impl Value {
    fn accepts(self, token: Token) -> bool {
        match (self, token) {
            (Self::Flag, Token::Bool(_)) | (Self::Text, Token::Str(_)) => true,
            (Self::Map, Token::Map(_)) | (Self::Any, _) => true,
            (Self::Unsigned, Token::Uint(value)) => u32::try_from(value).is_ok(),
            (Self::Integer, Token::Uint(value)) => i64::try_from(value).is_ok(),
            (Self::Integer | Self::Number, Token::Int(_)) => true,
            (Self::Number, Token::Uint(_) | Token::F32(_) | Token::F64(_)) => true,
            (Self::OneOf(words), Token::Str(text)) => {
                words.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(text))
            }
            _ => false,
        }
    }

    fn describe(self) -> String {
        match self {
            Self::Flag => "boolean",
            Self::Unsigned => "unsigned",
            Self::Integer => "integer",
            Self::Number => "float",
            Self::Text => "string",
            Self::OneOf(words) => return format!("one of {}", words.join(", ")),
            Self::Map => "a map",
            Self::Any => "anything",
        }
        .into()
    }
}

/// A map with string keys, such as the options of a space. Its errors are phrases for the caller's own message.
#[derive(Clone, Copy)]
pub struct Options<'a>(&'a [u8]);

impl<'a> Options<'a> {
    pub const NONE: Self = Self(&[]);

    pub fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        reader.clone().map()?;
        reader.value().map(Self)
    }

    /// A reader at the value of `name`. Of two such keys the last counts, as in Tarantool.
    pub fn get(self, name: &str) -> Option<Reader<'a>> {
        let values = msgpack::pairs(self.0).filter(|(key, _)| Reader::new(key).text() == Ok(name));
        values.last().map(|(_, value)| Reader::new(value))
    }

    /// Refuses a key that is no string, and a wrong value for one of `known`.
    pub fn check_values(self, known: &Known) -> Result<(), String> {
        msgpack::pairs(self.0).try_for_each(|(key, value)| {
            let key = Reader::new(key).text().map_err(|_| "key must be a string")?;
            let is_wrong =
                |kind: Value| !Reader::new(value).peek().is_ok_and(|it| kind.accepts(it));
            match known.iter().find(|(name, kind)| *name == key && is_wrong(*kind)) {
                Some((name, kind)) => Err(format!("'{name}' must be {}", kind.describe())),
                None => Ok(()),
            }
        })
    }

    /// The same, and refuses any other key.
    pub fn check(self, known: &Known) -> Result<(), String> {
        self.check_values(known)?;
        let mut keys = msgpack::pairs(self.0).filter_map(|(key, _)| Reader::new(key).text().ok());
        let unknown = keys.find(|key| known.iter().all(|(name, _)| name != key));
        unknown.map_or(Ok(()), |key| Err(format!("unexpected option '{key}'")))
    }

    pub fn typed<T>(
        self,
        name: &str,
        kind: Value,
        read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
    ) -> Result<Option<T>, String> {
        let value = self.get(name).map(|mut reader| read(&mut reader));
        value.transpose().map_err(|_| format!("'{name}' must be {}", kind.describe()))
    }

    pub fn flag(self, name: &str) -> Result<Option<bool>, String> {
        self.typed(name, Value::Flag, Reader::bool)
    }

    pub fn number(self, name: &str) -> Result<Option<u32>, String> {
        self.typed(name, Value::Unsigned, Reader::uint)
    }

    pub fn text(self, name: &str) -> Result<Option<&'a str>, String> {
        self.typed(name, Value::Text, Reader::text)
    }

    pub fn float(self, name: &str) -> Option<f64> {
        match self.get(name)?.peek().ok()? {
            Token::Uint(value) => Some(value as f64),
            Token::Int(value) => Some(value as f64),
            Token::F32(value) => Some(value.into()),
            Token::F64(value) => Some(value),
            _ => None,
        }
    }

    pub fn action(self) -> NullableAction {
        let action = self.text("nullable_action").ok().flatten().map(str::to_ascii_lowercase);
        match action {
            _ if self.flag("is_nullable") == Ok(Some(true)) => NullableAction::None,
            Some(action) if action != "default" => NullableAction::Other(action),
            _ => NullableAction::Default,
        }
    }

    /// Tarantool's SQL says with `nullable_action` what `is_nullable` says, and the two must agree.
    pub fn check_nullable_action(self) -> Result<(), String> {
        let is_nullable = self.flag("is_nullable")? == Some(true);
        match self.text("nullable_action")? {
            Some(action) if action.eq_ignore_ascii_case("none") != is_nullable => {
                Err("conflicting nullability and nullable action properties".into())
            }
            _ => Ok(()),
        }
    }
}

//! CALL `box.space.NAME:method`, turned into the data request that it stands for.

use super::msgpack::{self, EMPTY_ARRAY, Encode, Encoded, NIL, Reader, Token};
use super::{
    After, Code, Command, Dml, Error, IndexId, Names, Operations, Result, Select, Shape, SpaceId,
    Write,
};

const ITERATORS: [(&str, u64); 9] = [
    ("EQ", 0),
    ("REQ", 1),
    ("ALL", 2),
    ("LT", 3),
    ("LE", LE),
    ("GE", GE),
    ("GT", 6),
    ("NP", 12),
    ("PP", 13),
];
const LE: u64 = 4;
const GE: u64 = 5;

/// Returns `None` if `function` is no such method.
pub fn decode<'a>(
    function: &str,
    arguments: &'a [u8],
    names: &mut Names,
) -> Option<Result<Command<'a>>> {
    let (target, method) = function.strip_prefix("box.space")?.rsplit_once(':')?;
    let (space, rest) = subscript(target)?;
    let index = match rest {
        "" => None,
        rest => {
            Some(subscript(rest.strip_prefix(".index")?).filter(|(_, rest)| rest.is_empty())?.0)
        }
    };
    let call = Call {
        space: SpaceId(space.id_or_name(&mut names.space)),
        index: IndexId(index.map_or(0, |index| index.id_or_name(&mut names.index))),
        arguments,
    };
    let edge =
        |iterator| call.select(Shape::Tuples).map(|select| Select { iterator, limit: 1, ..select });
    let whole = |shape| {
        Ok(Select {
            iterator: 2,
            shape,
            ..Select::by_key(call.space, call.index, EMPTY_ARRAY.into())
        })
    };
    let select = match (method, index.is_some()) {
        ("select", _) => call.select(Shape::List),
        ("get", _) => call.select(Shape::Unique),
        ("count", _) => call.select(Shape::Count),
        ("len", _) => whole(Shape::Count),
        ("bsize", false) => whole(Shape::Size),
        ("min", true) => edge(GE),
        ("max", true) => edge(LE),
        ("truncate", false) => return Some(Ok(Command::Truncate(call.space))),
        ("update" | "delete", _) | ("insert" | "replace" | "put" | "upsert", false) => {
            return Some(
                call.write(method).map(|write| Command::Write(Dml { space: call.space, write })),
            );
        }
        _ => return None,
    };
    Some(select.map(Command::Select))
}

#[derive(Clone, Copy)]
enum Subscript<'a> {
    Id(u32),
    Name(&'a str),
}

impl Subscript<'_> {
    fn id_or_name(self, slot: &mut Option<Box<str>>) -> u32 {
        match self {
            Self::Id(id) => id,
            Self::Name(name) => {
                *slot = Some(name.into());
                0
            }
        }
    }
}

/// Splits `.name`, `["name"]` or `[512]` off the front.
fn subscript(text: &str) -> Option<(Subscript<'_>, &str)> {
    if let Some(text) = text.strip_prefix('.') {
        let (name, rest) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
        return Some((Subscript::Name(name), rest));
    }
    let quoted = |open, close| text.strip_prefix(open)?.split_once(close);
    if let Some((name, rest)) = quoted("[\"", "\"]").or_else(|| quoted("['", "']")) {
        return Some((Subscript::Name(name), rest));
    }
    let (id, rest) = quoted("[", "]")?;
    Some((Subscript::Id(id.parse().ok()?), rest))
}

struct Call<'a> {
    space: SpaceId,
    index: IndexId,
    arguments: &'a [u8],
}

impl<'a> Call<'a> {
    fn argument(&self, position: usize) -> &'a [u8] {
        msgpack::items(self.arguments).nth(position).unwrap_or(NIL)
    }

    fn array(&self, position: usize) -> Result<Encoded<'a>> {
        let array = Reader::new(self.argument(position)).array_value();
        array
            .map(Encoded::Borrowed)
            .map_err(|_| Code::TUPLE_NOT_ARRAY.error("Tuple/Key must be MsgPack array"))
    }

    /// A lone value is a key of one part, and nil the empty key.
    fn key(&self) -> Encoded<'a> {
        self.array(0).unwrap_or_else(|_| match self.argument(0) {
            NIL => EMPTY_ARRAY.into(),
            part => msgpack::encoded(|out| out.array(1).raw(part)),
        })
    }

    fn write(&self, method: &str) -> Result<Write<'a>> {
        // These are the methods of Lua, which counts fields from 1.
        let operations = || Ok::<_, Error>(Operations { list: self.array(1)?, index_base: 1 });
        Ok(match method {
            "insert" => Write::Insert { tuple: self.array(0)? },
            "delete" => Write::Delete { index: self.index, key: self.key() },
            "update" => {
                Write::Update { index: self.index, key: self.key(), operations: operations()? }
            }
            "upsert" => Write::Upsert { tuple: self.array(0)?, operations: operations()? },
            _ => Write::Replace { tuple: self.array(0)? },
        })
    }

    /// The second argument is an iterator, or a map of options.
    fn select(&self, shape: Shape) -> Result<Select<'a>> {
        let mut select = Select { shape, ..Select::by_key(self.space, self.index, self.key()) };
        if select.key == EMPTY_ARRAY && shape != Shape::Unique {
            select.iterator = 2;
        }
        let wrong = |_| {
            Code::ILLEGAL_PARAMS
                .error("the options are iterator, offset, limit and after, of Tarantool's types")
        };
        let mut options = Reader::new(self.argument(1));
        match options.token()? {
            Token::Nil | Token::Array(0) => {}
            Token::Map(len) => {
                for _ in 0..len {
                    let (name, mut value) =
                        (options.text().map_err(wrong)?, Reader::new(options.value()?));
                    match (name, value.peek()?) {
                        (_, Token::Nil) => {}
                        ("iterator", token) => select.iterator = iterator(token)?,
                        ("offset", _) => select.offset = value.uint().map_err(wrong)?,
                        ("limit", _) => select.limit = value.uint().map_err(wrong)?,
                        ("fetch_pos", _) => {
                            select.fetches_position = value.bool().map_err(wrong)?
                        }
                        ("after", Token::Str(position)) => {
                            select.after = Some(After::Position(Vec::from(position)).into())
                        }
                        ("after", _) => {
                            select.after = Some(
                                After::Tuple(Vec::from(value.array_value().map_err(wrong)?)).into(),
                            )
                        }
                        _ => {}
                    }
                }
            }
            token => select.iterator = iterator(token)?,
        }
        Ok(select)
    }
}

fn iterator(token: Token) -> Result<u64> {
    let name = match token {
        Token::Uint(number) => return Ok(number),
        Token::Str(name) => String::from_utf8_lossy(name),
        _ => "?".into(),
    };
    let known = ITERATORS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
    known
        .map(|(_, number)| *number)
        .ok_or_else(|| Code::ITERATOR_TYPE.error(format!("Unknown iterator type '{name}'")))
}

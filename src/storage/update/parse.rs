//! Reading a list of update operations, and the errors that name one.

use smallvec::SmallVec;

use crate::proto::msgpack::{self, EXT_DECIMAL, Reader, Token};
use crate::proto::{Code, Decimal, Error, Operations, Result};
use crate::storage::field::Number;
use crate::storage::format::Format;
use crate::storage::path::{self, BadPath, Step};

const MAX_OPERATIONS: u32 = 4000;

/// A list of operations whose syntax, field names and argument types are known to be right.
pub struct Program<'a> {
    pub(super) operations: SmallVec<[Operation<'a>; 2]>,
}

#[derive(Clone, Copy)]
pub(super) struct Operation<'a> {
    pub symbol: char,
    /// From 0, or from the end if negative.
    pub field: i64,
    /// What the request called the field, if it gave no number.
    pub name: Option<&'a [u8]>,
    /// The name again, if it is a path that goes on inside the field.
    pub path: Option<&'a str>,
    pub action: Action<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    Assign(&'a [u8]),
    Insert(&'a [u8]),
    Delete(usize),
    /// Subtracts if the symbol says so.
    Add(Number<'a>),
    Bitwise(fn(u64, u64) -> u64, u64),
    Splice {
        offset: i64,
        length: i64,
        text: &'a [u8],
        /// `text` came as varbinary.
        is_binary: bool,
    },
}

impl<'a> Program<'a> {
    #[inline]
    pub fn parse(operations: &'a Operations, format: &Format) -> Result<Self> {
        if Reader::new(&operations.list).array()? > MAX_OPERATIONS {
            return Err(Code::ILLEGAL_PARAMS.error("too many operations for update"));
        }
        let (mut parsed, base) = (SmallVec::new(), operations.index_base.into());
        for (ordinal, bytes) in (1..).zip(msgpack::items(&operations.list)) {
            parsed.push(Operation::parse(ordinal, bytes, base, format)?);
        }
        Ok(Self { operations: parsed })
    }
}

impl Program<'_> {
    /// Whether every release can read it, as an UPSERT's must be even if it is not run.
    pub fn is_portable(&self) -> bool {
        self.operations.iter().all(|operation| match operation.action {
            Action::Splice { is_binary, .. } => !is_binary,
            _ => true,
        })
    }
}

impl<'a> Operation<'a> {
    fn parse(ordinal: u32, bytes: &'a [u8], index_base: i64, format: &Format) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        let symbol = parse_symbol(ordinal, &mut reader)?;
        let mut operation =
            Self { symbol, field: 0, name: None, path: None, action: Action::Delete(0) };
        match reader.token()? {
            Token::Str(name) => {
                operation.name = Some(name);
                operation.field = match format.field_named(name) {
                    Some(field) => field.into(),
                    None => operation.start_path(name, format)?.into(),
                };
            }
            token @ (Token::Uint(_) | Token::Int(_)) => {
                let field = operation.small_integer(token)?;
                operation.field =
                    rebase(field, index_base).ok_or_else(|| field_not_found(field))?;
            }
            _ => return Err(Code::ILLEGAL_PARAMS.error("field id must be a number or a string")),
        }
        operation.action = operation.parse_action(&mut reader, index_base)?;
        Ok(operation)
    }

    /// Returns the field in which a path starts. A mistake further on fails this operation alone,
    /// and only when it is applied.
    fn start_path(&mut self, name: &'a [u8], format: &Format) -> Result<u32> {
        let text = str::from_utf8(name).map_err(|_| self.not_found())?;
        let mut steps = path::steps(text);
        let field = match steps.next().transpose().map_err(|bad| self.bad_path(bad))? {
            Some((Step::Index(field), _)) => Some(field),
            Some((Step::Key(name), _)) => format.field_named(&name),
            Some((Step::Each, _)) | None => None,
        };
        self.path = steps.next().map(|_| text);
        field.ok_or_else(|| self.not_found())
    }

    /// Whether it may add or remove a value. In a map, an assignment may add a key.
    pub fn reshapes(&self) -> bool {
        match self.action {
            Action::Insert(_) | Action::Delete(_) => true,
            Action::Assign(_) => self.path.is_some(),
            _ => false,
        }
    }

    /// The steps of `path` after its first.
    pub fn steps(&self, path: &str) -> Result<Vec<Step>> {
        let definite = |step| match step {
            Ok((Step::Each, end)) => Err(self.bad_path(BadPath(end - 1))),
            Ok((step, _)) => Ok(step),
            Err(bad) => Err(self.bad_path(bad)),
        };
        path::steps(path).skip(1).map(definite).collect()
    }

    pub fn number<'b>(&self, value: Token<'b>) -> Result<Number<'b>> {
        match value {
            Token::Uint(value) => Ok(Number::Integer(value.into())),
            Token::Int(value) => Ok(Number::Integer(value.into())),
            Token::F32(value) => Ok(Number::Float(value.into())),
            Token::F64(value) => Ok(Number::Float(value)),
            Token::Ext(EXT_DECIMAL, bytes) if Decimal::decode(bytes).is_some() => {
                Ok(Number::Decimal(bytes))
            }
            _ => Err(self.wrong_type("a number")),
        }
    }

    fn parse_action(&self, reader: &mut Reader<'a>, index_base: i64) -> Result<Action<'a>> {
        let unsigned =
            || reader.clone().uint::<u64>().map_err(|_| self.wrong_type("a positive integer"));
        Ok(match self.symbol {
            '#' => match unsigned()? {
                0 => return Err(self.invalid("cannot delete 0 fields")),
                count => Action::Delete(count as usize),
            },
            '&' => Action::Bitwise(|a, b| a & b, unsigned()?),
            '|' => Action::Bitwise(|a, b| a | b, unsigned()?),
            '^' => Action::Bitwise(|a, b| a ^ b, unsigned()?),
            '=' => Action::Assign(reader.value()?),
            '!' => Action::Insert(reader.value()?),
            '+' | '-' => Action::Add(self.number(reader.token()?)?),
            _ => Action::Splice {
                offset: rebase(self.small_integer(reader.token()?)?, index_base)
                    .ok_or_else(|| self.out_of_bound())?,
                length: self.small_integer(reader.token()?)?,
                is_binary: matches!(reader.peek()?, Token::Bin(_)),
                text: reader.blob().map_err(|_| self.wrong_type("a string or varbinary"))?,
            },
        })
    }

    fn small_integer(&self, token: Token) -> Result<i64> {
        let value = match token {
            Token::Uint(value) => i32::try_from(value).ok(),
            Token::Int(value) => i32::try_from(value).ok(),
            _ => None,
        };
        value.map(i64::from).ok_or_else(|| self.wrong_type("an integer"))
    }

    /// Errors count fields from 1, whatever the request did.
    fn ordinal(&self) -> i64 {
        if self.field < 0 { self.field } else { self.field + 1 }
    }

    fn label(&self) -> String {
        self.name.map_or_else(
            || self.ordinal().to_string(),
            |name| format!("'{}'", String::from_utf8_lossy(name)),
        )
    }

    pub fn not_found(&self) -> Error {
        match self.name {
            Some(_) => Code::NO_SUCH_FIELD_NAME
                .error(format!("Field {} was not found in the tuple", self.label())),
            None => field_not_found(self.ordinal()),
        }
    }

    pub fn invalid(&self, problem: &str) -> Error {
        Code::UPDATE_FIELD.error(format!("Field {} UPDATE error: {problem}", self.label()))
    }

    fn bad_path(&self, BadPath(ordinal): BadPath) -> Error {
        self.invalid(&format!("invalid JSON in position {ordinal}"))
    }

    pub fn decimal_overflow(&self) -> Error {
        let (symbol, label) = (self.symbol, self.label());
        Code::UPDATE_DECIMAL_OVERFLOW.error(format!(
            "Decimal overflow when performing operation '{symbol}' on field {label}"
        ))
    }

    pub fn wrong_type(&self, expected: &str) -> Error {
        Code::UPDATE_ARG_TYPE.error(format!(
            "Argument type in operation '{}' on field {} does not match field type: expected {expected}",
            self.symbol,
            self.label()
        ))
    }

    pub fn out_of_bound(&self) -> Error {
        Code::UPDATE_SPLICE
            .error(format!("SPLICE error on field {}: offset is out of bound", self.label()))
    }

    pub fn overflow(&self) -> Error {
        let (symbol, label) = (self.symbol, self.label());
        Code::UPDATE_INTEGER_OVERFLOW.error(format!(
            "Integer overflow when performing '{symbol}' operation on field {label}"
        ))
    }
}

/// Reads an operation's array head and its first item, and checks its length.
fn parse_symbol(ordinal: u32, reader: &mut Reader) -> Result<char> {
    let illegal = |text: &str| Err(Code::ILLEGAL_PARAMS.error(text));
    let unknown = |text: String| {
        Err(Code::UNKNOWN_UPDATE_OP.error(format!("Unknown UPDATE operation #{ordinal}: {text}")))
    };
    let len = match reader.array() {
        Ok(0) => return illegal("update operation must be an array {op,..}, got empty array"),
        Ok(len) => len,
        Err(_) => return illegal("update operation must be an array {op,..}"),
    };
    let symbol = match reader.token()? {
        Token::Str([symbol]) if b"=!#+-&|^:".contains(symbol) => char::from(*symbol),
        Token::Str(name) => return unknown(format!("\"{}\"", String::from_utf8_lossy(name))),
        _ => return illegal("update operation name must be a string"),
    };
    let expected = if symbol == ':' { 5 } else { 3 };
    if len != expected {
        return unknown(format!("wrong number of arguments, expected {expected}, got {len}"));
    }
    Ok(symbol)
}

/// Makes a position count from 0. A negative one counts from the end under any base.
fn rebase(position: i64, index_base: i64) -> Option<i64> {
    if position < 0 { Some(position) } else { Some(position - index_base).filter(|at| *at >= 0) }
}

fn field_not_found(number: i64) -> Error {
    Code::NO_SUCH_FIELD_NO.error(format!("Field {number} was not found in the tuple"))
}

//! The operations of UPDATE and UPSERT, applied to a tuple's top-level fields.

mod parse;

use std::borrow::Cow;

use super::field::{FieldType, Number};
use super::format::Format;
use crate::proto::msgpack::{self, EXT_DECIMAL, Encode, NIL, Reader, Token};
use crate::proto::{Code, Error, Result, Version};
use parse::{Action, Operation};

pub use parse::Program;

/// The most nil fields that one operation may add to reach a field past the end.
const MAX_GAP: usize = 1 << 20;

/// Whose rules a request is run by. The log holds requests, so the same row can give two results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// Tarantool 2.6 and older: no reaching past the end, no second change to a field.
    Strict,
    Current,
}

impl From<Version> for Dialect {
    fn from(version: Version) -> Self {
        if version < Version::new(2, 7, 0) { Self::Strict } else { Self::Current }
    }
}

/// What a failed operation does to the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Fail,
    /// As in an UPSERT; so are the operations that this dialect does not allow.
    Skip(Dialect),
}

pub struct Updated {
    pub tuple: Vec<u8>,
    /// Both dialects give this result. If not, the log must hold the result instead of the request.
    pub is_portable: bool,
}

#[derive(Clone)]
struct Field<'a> {
    value: Cow<'a, [u8]>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Untouched,
    Assigned,
    Computed,
}

impl<'a> Field<'a> {
    fn untouched(value: &'a [u8]) -> Self {
        Self { value: value.into(), state: State::Untouched }
    }
}

struct Draft<'a> {
    fields: Vec<Field<'a>>,
    on_failure: OnFailure,
    is_portable: bool,
}

impl Program<'_> {
    pub fn run(&self, tuple: &[u8], format: &Format, on_failure: OnFailure) -> Result<Updated> {
        let fields = msgpack::items(tuple).map(Field::untouched).collect();
        let mut draft = Draft { fields, on_failure, is_portable: true };
        for operation in &self.operations {
            match draft.apply(operation) {
                // Tarantool would not skip what only lycosa cannot do.
                Err(error) if on_failure == OnFailure::Fail || error.code == Code::UNSUPPORTED => {
                    return Err(error);
                }
                _ => {}
            }
        }
        let mut updated = Vec::with_capacity(tuple.len());
        updated.array(draft.fields.len());
        for (number, field) in (0..).zip(&draft.fields) {
            match Reader::new(&field.value).token() {
                Ok(Token::F32(value))
                    if field.state == State::Computed
                        && format.type_of(number) == FieldType::Double =>
                {
                    updated.f64(value.into())
                }
                _ => updated.raw(&field.value),
            };
        }
        Ok(Updated { tuple: updated, is_portable: draft.is_portable })
    }
}

impl<'a> Draft<'a> {
    fn apply(&mut self, operation: &Operation<'a>) -> Result<()> {
        let len = self.fields.len();
        // Counted from the end, an insertion goes after its field: -1 appends.
        let end = len + usize::from(matches!(operation.action, Action::Insert(_)));
        let at = match usize::try_from(operation.field) {
            Ok(at) => at,
            Err(_) => end
                .checked_add_signed(operation.field as isize)
                .ok_or_else(|| operation.not_found())?,
        };
        let operation = &Operation { field: at as i64, ..*operation };
        match operation.action {
            Action::Assign(value) if at < len => {
                self.fields[at] = Field { value: value.into(), state: State::Assigned }
            }
            Action::Assign(value) | Action::Insert(value) => {
                if at > len {
                    if !self.allows_extension() {
                        return Ok(());
                    }
                    if at - len > MAX_GAP {
                        return Err(Error::unsupported(format_args!(
                            "adding more than {MAX_GAP} nil fields in one operation"
                        )));
                    }
                    self.fields.resize(at, Field::untouched(NIL));
                }
                self.fields.insert(at, Field::untouched(value));
            }
            Action::Delete(_) if at >= len => _ = self.allows_extension(),
            Action::Delete(count) => _ = self.fields.drain(at..len.min(at.saturating_add(count))),
            _ => {
                let field = self.fields.get(at).ok_or_else(|| operation.not_found())?;
                let old = Reader::new(&field.value).token()?;
                let is_extension = field.state != State::Untouched || matches!(old, Token::Bin(_));
                let value = compute(operation, old)?.into();
                if !is_extension || self.allows_extension() {
                    self.fields[at] = Field { value, state: State::Computed };
                }
            }
        }
        Ok(())
    }

    /// Called for an operation that only the current dialect allows.
    fn allows_extension(&mut self) -> bool {
        self.is_portable = false;
        self.on_failure != OnFailure::Skip(Dialect::Strict)
    }
}

fn compute(operation: &Operation, old: Token) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    match (operation.action, old) {
        (Action::Add(argument), _) => add(operation, number(operation, old)?, argument, &mut out)?,
        (Action::Bitwise(combine, argument), Token::Uint(old)) => {
            _ = out.uint(combine(old, argument))
        }
        (Action::Bitwise(..), _) => return Err(operation.wrong_type("a positive integer")),
        (Action::Splice { offset, length, text }, Token::Str(old)) => {
            out.str(splice(old, offset, length, text).ok_or_else(|| operation.out_of_bound())?);
        }
        (Action::Splice { offset, length, text }, Token::Bin(old)) => {
            out.bin(&splice(old, offset, length, text).ok_or_else(|| operation.out_of_bound())?);
        }
        _ => return Err(operation.wrong_type("a string or varbinary")),
    }
    Ok(out)
}

fn number(operation: &Operation, value: Token) -> Result<Number> {
    match value {
        Token::Uint(value) => Ok(Number::Integer(value.into())),
        Token::Int(value) => Ok(Number::Integer(value.into())),
        Token::F32(value) => Ok(Number::Float(value.into())),
        Token::F64(value) => Ok(Number::Float(value)),
        Token::Ext(EXT_DECIMAL, _) => Err(Error::unsupported("arithmetic on decimals")),
        _ => Err(operation.wrong_type("a number")),
    }
}

fn add(operation: &Operation, old: Number, argument: Number, out: &mut Vec<u8>) -> Result<()> {
    let is_subtraction = operation.symbol == '-';
    if let (Number::Integer(a), Number::Integer(b)) = (old, argument) {
        let sum = if is_subtraction { a - b } else { a + b };
        match (u64::try_from(sum), i64::try_from(sum)) {
            (Ok(sum), _) => out.uint(sum),
            (_, Ok(sum)) => out.int(sum),
            _ => return Err(operation.overflow()),
        };
        return Ok(());
    }
    let (a, b) = (old.to_f64(), argument.to_f64());
    let sum = if is_subtraction { a - b } else { a + b };
    // Tarantool keeps the narrow form whenever it loses nothing.
    if sum.is_finite() && f64::from(sum as f32) == sum {
        out.f32(sum as f32)
    } else {
        out.f64(sum)
    };
    Ok(())
}

/// A negative `offset` counts from the end, which is -1; a negative `length` spares that many bytes.
fn splice(old: &[u8], offset: i64, length: i64, text: &[u8]) -> Option<Vec<u8>> {
    let start = match usize::try_from(offset) {
        Ok(start) => start.min(old.len()),
        Err(_) => (old.len() + 1).checked_add_signed(offset as isize)?,
    };
    let (head, tail) = old.split_at(start);
    let cut = match usize::try_from(length) {
        Ok(cut) => cut.min(tail.len()),
        Err(_) => tail.len().saturating_add_signed(length as isize),
    };
    Some([head, text, &tail[cut..]].concat())
}

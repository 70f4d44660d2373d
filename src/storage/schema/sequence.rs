//! Tuples of `_sequence` and `_space_sequence`: counters, and the fields that they fill.

use super::identifier;
use crate::proto::msgpack::{Malformed, Reader, Token};
use crate::proto::{Code, ReplicaId, Result, SequenceId, SpaceId, UserId};
use crate::storage::path::{self, Step};
use crate::storage::tuple::Tuple;

#[derive(Debug, Clone)]
pub struct Sequence {
    pub id: SequenceId,
    pub owner: UserId,
    pub name: String,
    step: i64,
    min: i64,
    max: i64,
    start: i64,
    is_cyclic: bool,
}

pub fn integer(token: Token) -> Result<i64, Malformed> {
    match token {
        Token::Uint(value) => value.try_into().map_err(|_| Malformed),
        Token::Int(value) => Ok(value),
        _ => Err(Malformed),
    }
}

impl Sequence {
    pub fn parse(tuple: &Tuple) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        reader.array()?;
        let (id, owner, name) =
            (SequenceId(reader.uint()?), UserId(reader.uint()?), identifier(&mut reader)?);
        let mut number = || integer(reader.token()?);
        let (step, min, max, start, _cache) =
            (number()?, number()?, number()?, number()?, number()?);
        let problem = match () {
            () if step == 0 => "step option must be non-zero",
            () if min > max => "max must be greater than or equal to min",
            () if !(min..=max).contains(&start) => "start must be between min and max",
            () => {
                return Ok(Self {
                    id,
                    owner,
                    name,
                    step,
                    min,
                    max,
                    start,
                    is_cyclic: reader.bool()?,
                });
            }
        };
        Err(Code::CREATE_SEQUENCE.error(format!("Failed to create sequence '{name}': {problem}")))
    }

    /// The value after `last`, which may lie outside the range if it was given explicitly.
    pub fn next(&self, last: Option<i64>) -> Result<i64> {
        let Some(last) = last else { return Ok(self.start) };
        let (first, is_before_range) =
            if self.step > 0 { (self.min, last < self.min) } else { (self.max, last > self.max) };
        match last.checked_add(self.step).filter(|next| (self.min..=self.max).contains(next)) {
            Some(next) if !is_before_range => Ok(next),
            _ if is_before_range || self.is_cyclic => Ok(first),
            _ => {
                Err(Code::SEQUENCE_OVERFLOW
                    .error(format!("Sequence '{}' has overflowed", self.name)))
            }
        }
    }

    /// This is like [`next`](Self::next), and with a `master` gives only every 32nd value: those that no other gives.
    pub fn next_for(&self, master: Option<ReplicaId>, last: Option<i64>) -> Result<i64> {
        const COUNT: i128 = ReplicaId::COUNT as i128;
        let mut value = self.next(last)?;
        let Some(master) = master else { return Ok(value) };
        // A cyclic sequence may have to start over on the way.
        for _ in 0..2 * COUNT {
            let steps = i128::from(value).div_euclid(self.step.into());
            if steps.rem_euclid(COUNT) == master.get().into() {
                return Ok(value);
            }
            value = self.next(Some(value))?;
        }
        Err(Code::SEQUENCE_OVERFLOW.error(format!(
            "Sequence '{}' has no value for this master; with several masters it needs a range of {COUNT} steps",
            self.name
        )))
    }

    /// Whether an explicit `value` moves the sequence on from `last`.
    pub fn is_ahead(&self, value: i64, last: Option<i64>) -> bool {
        last.is_none_or(|last| if self.step > 0 { value > last } else { value < last })
    }
}

/// A sequence that fills a field of a space.
#[derive(Debug, Clone)]
pub struct Binding {
    pub space: SpaceId,
    pub sequence: SequenceId,
    /// The sequence was made for this space, so the right to write the space covers it.
    pub is_generated: bool,
    /// The path starts at the tuple's root. Empty in old schemas, where it is the primary key's first part.
    pub path: Vec<Step>,
}

impl Binding {
    /// Gives `None` for a path within a field.
    pub fn field(&self) -> Option<u32> {
        if let [Step::Index(field)] = self.path[..] { Some(field) } else { None }
    }

    pub fn parse(tuple: &Tuple) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        let len = reader.array()?;
        let (space, sequence, is_generated) =
            (SpaceId(reader.uint()?), SequenceId(reader.uint()?), reader.bool()?);
        let mut path = Vec::new();
        if len > 3 {
            path.push(Step::Index(reader.uint()?));
            path.extend(path::parse(reader.text()?).map_err(|_| Malformed)?);
        }
        Ok(Self { space, sequence, is_generated, path })
    }
}

//! The arguments and the options of one call.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::super::Router;
use super::super::calls::Options;
use super::super::catalog::{Refusal, Table};
use super::super::writes::Caller;
use crate::proto::Result;
use crate::proto::msgpack::{self, Encode, Encoded, NIL, Preview, Reader, Token, encoded};
use crate::proto::vshard::{BucketId, Condition, Mode, OnError, Seconds, Values, misuse};
use crate::sharding::placement::bucket_in;
use crate::sharding::routes::Favourite;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Call<'a> {
    pub router: &'a Router,
    name: &'a str,
    pub arguments: &'a Values,
    pub caller: Caller<'a>,
    pub options: CallOptions<'a>,
}

#[derive(Default)]
pub struct CallOptions<'a> {
    pub mode: Option<Mode>,
    bucket_id: Option<&'a [u8]>,
    pub fields: Option<Vec<&'a str>>,
    pub noreturn: bool,
    pub on_error: OnError,
    pub skips_nullability_check: bool,
    fetches_metadata: bool,
    pub first: Option<i64>,
    pub after: Option<&'a [u8]>,
    pub batch_size: Option<i64>,
    pub force_map_call: bool,
}

/// Lua's name for the type of a value.
pub fn type_of(value: &[u8]) -> &'static str {
    match Reader::new(value).token() {
        Ok(Token::Str(_)) => "string",
        Ok(Token::Bool(_)) => "boolean",
        Ok(Token::Array(_) | Token::Map(_)) => "table",
        Ok(Token::Uint(_) | Token::Int(_) | Token::F32(_) | Token::F64(_)) => "number",
        _ => "cdata",
    }
}

/// A key of one part need not be an array.
pub fn as_array(key: &[u8]) -> Encoded<'_> {
    match Reader::new(key).token() {
        Ok(Token::Array(_)) => key.into(),
        Ok(Token::Map(0)) => msgpack::EMPTY_ARRAY.into(),
        _ => encoded(|out| out.array(1).raw(key)),
    }
}

/// Lua sends a table with many holes as a map, and cannot tell an empty map from an empty array.
pub fn as_list(value: &[u8]) -> Option<Encoded<'_>> {
    const MAX_SPARSE_LEN: usize = 4096;
    match Reader::new(value).token().ok()? {
        Token::Array(_) => Some(value.into()),
        Token::Map(_) => {
            let mut fields = Vec::new();
            for (key, field) in msgpack::pairs(value) {
                let number =
                    Reader::new(key).uint().ok().filter(|it| (1..=MAX_SPARSE_LEN).contains(it))?;
                fields.resize(fields.len().max(number), NIL);
                fields[number - 1] = field;
            }
            Some(Values::encoded(fields).0.into())
        }
        _ => None,
    }
}

impl<'a> Call<'a> {
    pub fn new(
        router: &'a Router,
        (name, arguments): (&'a str, &'a Values),
        position_of_options: usize,
        (user, options): (&'a str, Options),
    ) -> Result<Self> {
        let caller = Caller { user, mode: Mode::Read, options };
        let mut call = Self { router, name, arguments, caller, options: CallOptions::default() };
        let given = arguments.raw(position_of_options);
        if !matches!(Reader::new(given).token()?, Token::Nil | Token::Map(_) | Token::Array(0)) {
            return Err(call.wrong(position_of_options, "a map of options"));
        }
        for (key, value) in msgpack::pairs(given).filter(|(_, value)| *value != NIL) {
            let key = Reader::new(key).text().unwrap_or_default();
            call.take_option(key, value).ok_or_else(|| {
                misuse(format_args!("{name} has no option {key:?} that takes {}", Preview(value)))
            })?;
        }
        call.caller.mode = call.options.mode.unwrap_or(Mode::Read);
        Ok(call)
    }

    fn take_option(&mut self, key: &str, value: &'a [u8]) -> Option<()> {
        fn parse<'a, T: Deserialize<'a>>(value: &'a [u8]) -> Option<T> {
            msgpack::deserialize(value).ok()
        }
        let (options, reading) = (&mut self.options, &mut self.caller.options);
        let whole = || parse::<f64>(value).map(|number| number as i64);
        match key {
            "timeout" => reading.timeout = parse::<Seconds>(value)?.0,
            "request_timeout" => reading.head_start = Some(parse::<Seconds>(value)?.0),
            "prefer_replica" if parse(value)? => reading.favourite = Favourite::Replica,
            "balance" => reading.is_balanced = parse(value)?,
            "mode" => options.mode = Some(Mode::named(parse(value)?).ok()?),
            "bucket_id" => options.bucket_id = Some(value),
            "fields" => options.fields = Some(parse(value)?),
            "noreturn" => options.noreturn = parse(value)?,
            "stop_on_error" => options.on_error.stops = parse(value)?,
            "rollback_on_error" => options.on_error.rolls_back = parse(value)?,
            "skip_nullability_check_on_flatten" => options.skips_nullability_check = parse(value)?,
            "fetch_latest_metadata" => options.fetches_metadata = parse(value)?,
            "first" => options.first = Some(whole()?),
            "after" => options.after = Some(value),
            "batch_size" => options.batch_size = Some(whole()?),
            "force_map_call" => options.force_map_call = parse(value)?,
            // No read holds a storage up, and none is logged for being long.
            "prefer_replica" | "fullscan" | "yield_every" | "cached" | "add_space_schema_hash" => {}
            _ => return None,
        }
        Some(())
    }

    pub fn wrong(&self, position: usize, expected: &str) -> crate::proto::Error {
        let given = Preview(self.arguments.raw(position));
        misuse(format_args!(
            "argument {} of {} must be {expected}, not {given}",
            position + 1,
            self.name
        ))
    }

    pub fn space(&self) -> Result<&'a str> {
        Reader::new(self.arguments.raw(0)).text().map_err(|_| self.wrong(0, "a space's name"))
    }

    pub fn list(&self, position: usize) -> Result<Encoded<'a>> {
        as_list(self.arguments.raw(position)).ok_or_else(|| self.wrong(position, "an array"))
    }

    pub fn bucket(&self) -> Result<Option<BucketId>, Refusal> {
        Ok(self.options.bucket_id.map(|value| bucket_in(value, "opts")).transpose()?)
    }

    /// Gives crud's text for a malformed one.
    pub fn conditions(&self) -> Result<Result<Vec<Condition>, String>> {
        let parse = |(number, condition): (usize, &[u8])| {
            let Some(parts) = as_list(condition) else {
                let kind = type_of(condition);
                return Err(format!(
                    "Each condition should be table, got {kind:?} (condition {number})"
                ));
            };
            let parts: Vec<_> = msgpack::items(&parts).collect();
            let [operator, operand, ref value @ ..] = parts[..] else {
                return Err(malformed(number));
            };
            let text = |value, position| {
                Reader::new(value).text().map_err(|_| {
                    format!(
                        "condition[{position}] should be string, got {:?} (condition {number})",
                        type_of(value)
                    )
                })
            };
            let values = match value {
                [] => msgpack::EMPTY_ARRAY.into(),
                [value] => as_array(value).into_owned(),
                _ => return Err(malformed(number)),
            };
            let symbol = text(operator, 1)?;
            let operator = msgpack::deserialize(operator).map_err(|_| {
                format!(
                    "condition[1] {symbol:?} isn't a valid condition operator, (condition {number})"
                )
            })?;
            Ok(Condition { operator, operand: text(operand, 2)?.into(), values: values.into() })
        };
        let list =
            if self.arguments.raw(1) == NIL { msgpack::EMPTY_ARRAY.into() } else { self.list(1)? };
        let conditions = (1..).zip(msgpack::items(&list)).map(parse).collect::<Result<_, _>>();
        Ok(conditions.map_err(|problem| {
            format!("Failed to parse conditions: ParseConditionError: {problem}")
        }))
    }

    /// Runs `work` for the space that is the first argument.
    pub async fn with_table<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        work: impl Fn(Arc<Table>, Caller<'a>) -> F,
    ) -> Result<Result<T, Refusal>> {
        let (core, caller) = (&self.router.core, self.caller);
        if self.options.fetches_metadata {
            _ = core.refresh(Instant::now()).await;
        }
        let work = |table, left| work(table, caller.within(left));
        Ok(core.with_table(self.space()?, caller.options.timeout, work).await)
    }
}

fn malformed(number: usize) -> String {
    format!(
        r#"Each condition should be {{"<operator>", "<operand>", <value>}} (condition {number})"#
    )
}

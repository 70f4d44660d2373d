//! The functions `crud.*`, with the arguments, results and error texts that Tarantool's module gives them.

mod arguments;
mod reads;
mod results;
mod schema;
mod writes;

use super::Router;
use super::calls::Options;
use crate::proto::vshard::Values;
use crate::proto::{Error, Result};
use crate::storage::schema::Privileges;
use arguments::Call;
use results::Answer;
use writes::Verb;

#[derive(Clone, Copy)]
enum Function {
    /// The flag says that it takes objects in the place of tuples.
    Write(Verb, bool),
    WriteMany(Verb, bool),
    Update,
    Delete,
    Truncate,
    Get,
    Select,
    Count,
    Len,
    Min,
    Max,
    Schema,
    StorageInfo,
    Stats,
    UnflattenRows,
}

impl Function {
    fn named(name: &str) -> Option<Self> {
        let name = name.strip_prefix("crud.")?;
        Some(match name {
            "update" => Self::Update,
            "delete" => Self::Delete,
            "truncate" => Self::Truncate,
            "get" => Self::Get,
            "select" => Self::Select,
            "count" => Self::Count,
            "len" => Self::Len,
            "min" => Self::Min,
            "max" => Self::Max,
            "schema" => Self::Schema,
            "storage_info" => Self::StorageInfo,
            "stats" => Self::Stats,
            "unflatten_rows" => Self::UnflattenRows,
            _ => {
                let (verb, form) = Verb::ALL
                    .into_iter()
                    .find_map(|it| Some((it, name.strip_prefix(it.name())?)))?;
                match form {
                    "" => Self::Write(verb, false),
                    "_object" => Self::Write(verb, true),
                    "_many" => Self::WriteMany(verb, false),
                    "_object_many" => Self::WriteMany(verb, true),
                    _ => return None,
                }
            }
        })
    }

    fn position_of_options(self) -> usize {
        match self {
            Self::StorageInfo => 0,
            Self::Truncate | Self::Len | Self::Schema | Self::Stats => 1,
            Self::Write(Verb::Upsert, _) | Self::Update => 3,
            _ => 2,
        }
    }
}

pub fn has(function: &str) -> bool {
    Function::named(function).is_some()
}

/// The right that it takes on the space that is its first argument.
pub fn privilege_for(function: &str) -> Option<Privileges> {
    use Function::*;
    match Function::named(function)? {
        Write(..) | WriteMany(..) | Update | Delete | Truncate => Some(Privileges::WRITE),
        Get | Select | Count | Len | Min | Max | Schema => Some(Privileges::READ),
        StorageInfo | Stats | UnflattenRows => None,
    }
}

impl Router {
    pub(crate) async fn serve_crud(
        &self,
        name: &str,
        arguments: &Values,
        user: &str,
    ) -> Result<Values> {
        let answer =
            self.answer_crud(name, arguments, (user, Options::within(arguments::DEFAULT_TIMEOUT)));
        Ok(answer.await?.encode())
    }

    /// An error is for arguments of the wrong kind. Any other failure is a part of the answer.
    pub(super) async fn answer_crud(
        &self,
        name: &str,
        arguments: &Values,
        caller: (&str, Options),
    ) -> Result<Answer> {
        let function = Function::named(name).ok_or_else(|| Error::no_such_procedure(name))?;
        let call = &Call::new(self, (name, arguments), function.position_of_options(), caller)?;
        // They are boxed, since each call's task would otherwise be as large as the largest.
        match function {
            Function::Write(verb, is_object) => Box::pin(call.write(verb, is_object)).await,
            Function::Get => Box::pin(call.get()).await,
            Function::Update => Box::pin(call.change(true)).await,
            Function::Delete => Box::pin(call.change(false)).await,
            Function::WriteMany(verb, is_object) => {
                Box::pin(call.write_many(verb, is_object)).await
            }
            Function::Truncate => Box::pin(call.truncate()).await,
            Function::Select => Box::pin(call.select()).await,
            Function::Count => Box::pin(call.count()).await,
            Function::Len => Box::pin(call.len()).await,
            Function::Min => Box::pin(call.border(false)).await,
            Function::Max => Box::pin(call.border(true)).await,
            Function::Schema => Box::pin(call.schema()).await,
            Function::StorageInfo => Ok(Box::pin(call.storage_info()).await),
            Function::Stats => Ok(Answer::alone(crate::proto::msgpack::EMPTY_ARRAY.into())),
            Function::UnflattenRows => call.unflatten_rows(),
        }
    }
}

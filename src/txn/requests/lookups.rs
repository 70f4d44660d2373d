//! The short way for the commonest requests: a run of SELECTs by unique keys.

use super::MAX_REPLIES_PER_TURN;
use crate::proto::reply::Reply;
use crate::proto::{Command, Request, Select};
use crate::storage::Tuple;

/// Gives the first of `requests`, as far as they are SELECTs that need nothing but the committed data.
#[inline]
pub fn of<'a>(
    requests: &'a [Request],
    schema_version: u64,
) -> impl Iterator<Item = &'a Select<'a>> {
    requests.iter().map_while(move |request| match request {
        Request { stream: None, names: None, command: Ok(Command::Select(select)), .. } => {
            [0, schema_version].contains(&request.schema_version).then_some(select)
        }
        _ => None,
    })
}

/// Answers the first of `requests` with what has been `found` for them, while there is room. Returns how many.
#[inline]
pub fn answer<'a>(
    requests: &[Request],
    found: impl IntoIterator<Item = Option<&'a Tuple>>,
    schema_version: u64,
    replies: &mut Vec<u8>,
) -> usize {
    let mut count = 0;
    for (&Request { sync, .. }, tuple) in requests.iter().zip(found) {
        if replies.len() >= MAX_REPLIES_PER_TURN {
            break;
        }
        Reply { sync, schema_version }.value(tuple.map(Tuple::bytes), replies);
        count += 1;
    }
    count
}

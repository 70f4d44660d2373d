//! Finding the tuples for several SELECTs by unique keys, with one descent each and all of those at once.

use arrayvec::ArrayVec;

use super::EQ;
use crate::proto::{Select, Shape, UserId};
use crate::storage::index::Index;
use crate::storage::key::Like;
use crate::storage::pending::{Shadow, Visible};
use crate::storage::schema::{Access, Engine, Privileges};
use crate::storage::tree::{self, LANES};
use crate::storage::tuple::Tuple;

/// This has what each of some requests finds.
pub type Found<'a> = ArrayVec<Option<&'a Tuple>, LANES>;

/// It stops at the first request for which [`select`](super::select) would have more to do, or would fail.
#[inline]
pub fn get_each<'a, 'r>(
    visible: &Visible<'a>,
    (access, user): (&Access, UserId),
    requests: impl Iterator<Item = &'r Select<'r>>,
) -> Found<'a> {
    let open = |request: &Select| -> Option<(&'a Index, Option<&'a Shadow>)> {
        let space = visible.catalog.find(request.space)?;
        let is_readable = !matches!(space.def.engine, Engine::View { .. })
            && visible.catalog.selection.has(&space.def)
            && access.check_space(user, Privileges::READ, &space.def).is_ok();
        let position = space.position_of(request.index).filter(|_| is_readable)?;
        Some((&space.indexes()[position], visible.shadow(request.space)))
    };
    let (mut keys, mut last) = (ArrayVec::<_, LANES>::new(), None);
    for request in requests.take(LANES) {
        let Select {
            iterator: EQ,
            offset: 0,
            limit: 1..,
            after: None,
            fetches_position: false,
            shape: Shape::Tuples,
            ..
        } = request
        else {
            break;
        };
        let target = (request.space, request.index);
        last.take_if(|(last, _)| *last != target);
        let Some((index, shadow)) = last.get_or_insert_with(|| (target, open(request))).1 else {
            break;
        };
        match index.order.prefix(&request.key) {
            Ok(key) if index.order.names_one(&key) => keys.push((index, key, shadow)),
            _ => break,
        }
    }
    let descents = keys.iter().map(|(index, key, _)| (&index.entries, Like(&index.order, key)));
    let mut found = tree::warm(&ArrayVec::<_, LANES>::from_iter(descents));
    // A pending change may have touched the key.
    let is_doubtful = |(tuple, (.., shadow)): (&Option<&Tuple>, &(_, _, Option<&Shadow>))| {
        shadow.is_some_and(|shadow| tuple.is_none_or(|tuple| !shadow.is_committed(tuple)))
    };
    if let Some(first) = found.iter().zip(&keys).position(is_doubtful) {
        found.truncate(first);
    }
    found
}

//! Reads that pass over the tuples that do not meet some conditions. A router's selects are these.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Effort, plan, position_bytes, suspended, visible_entries};
use crate::planted;
use crate::proto::msgpack::{self, Encode};
use crate::proto::reply::Data;
use crate::proto::vshard::{BucketId, Operator};
use crate::proto::{Result, Select, Shape, UserId};
use crate::storage::key::{KeyDef, Part};
use crate::storage::pending::Visible;
use crate::storage::schema::{Access, Privileges};
use crate::storage::tuple::Tuple;

/// A page ends with the tuple that takes it past this size.
const PAGE_SIZE: usize = 1 << 20;

pub struct Comparison {
    pub parts: Vec<Part>,
    pub operator: Operator,
    /// An array with a value for each of the first parts.
    pub values: Vec<u8>,
    /// No later tuple can meet it once one has failed to.
    pub ends_scan: bool,
}

impl Comparison {
    fn holds_for(&self, tuple: &Tuple) -> bool {
        let pairs = self.parts.iter().zip(msgpack::items(&self.values));
        let mut orders =
            pairs.map(|(part, value)| part.compare_in(tuple.bytes(), value)).peekable();
        // As in an index, every tuple is within an empty key.
        if orders.peek().is_none() {
            return true;
        }
        let order = orders.find(|order| *order != Some(Ordering::Equal));
        order.unwrap_or(Some(Ordering::Equal)).is_some_and(|order| match self.operator {
            Operator::Equal => order.is_eq(),
            Operator::Less => order.is_lt(),
            Operator::AtMost => order.is_le(),
            Operator::Greater => order.is_gt(),
            Operator::AtLeast => order.is_ge(),
        })
    }
}

#[derive(Default)]
pub struct Filter {
    pub comparisons: Vec<Comparison>,
    /// Only the tuples that compare so with this one, in this order, are read.
    pub beyond: Option<(KeyDef, Tuple, Ordering)>,
    /// The part that has a tuple's bucket, and the buckets whose tuples are not shown.
    pub hidden: Option<(Part, Arc<BTreeSet<BucketId>>)>,
}

impl Filter {
    fn goes_on_at(&self, tuple: &Tuple) -> bool {
        self.comparisons.iter().all(|it| !it.ends_scan || it.holds_for(tuple))
    }

    fn takes(&self, tuple: &Tuple) -> bool {
        let is_hidden = |(part, buckets): &(Part, Arc<BTreeSet<_>>)| {
            let id = msgpack::Reader::new(part.value_in(tuple.bytes())).uint();
            id.is_ok_and(|id| buckets.contains(&BucketId(id)))
        };
        let is_beyond = |(order, after, side): &(KeyDef, Tuple, Ordering)| {
            order.sort_order(order.entry(tuple), order.entry(after)) == *side
        };
        self.comparisons.iter().all(|it| it.ends_scan || it.holds_for(tuple))
            && !self.hidden.as_ref().is_some_and(is_hidden)
            && self.beyond.as_ref().is_none_or(is_beyond)
    }

    fn takes_all(&self) -> bool {
        self.comparisons.is_empty() && self.beyond.is_none() && self.hidden.is_none()
    }
}

/// Pushes a count, or else a list of tuples and whether more may follow. The index is a TREE or a HASH.
pub fn select_where(
    effort: Effort,
    visible: &Visible,
    (access, user): (&Access, UserId),
    (request, filter): (&Select, &Filter),
    reply: &mut Data,
) -> Result<()> {
    if request.shape == Shape::Count && filter.takes_all() {
        return super::select(effort, visible, access, user, request, reply);
    }
    let space = visible.catalog.space(request.space)?;
    access.check_space(user, Privileges::READ, &space.def)?;
    let index = space.index(request.index)?;
    let position = space.position_of(request.index).expect("the index has just been found");
    let after = request.after.as_ref().map(|it| position_bytes(it, index, &space.indexes()[0]));
    let after = after.transpose()?;
    let (range, key, after) = plan(request, after.as_deref(), index, &space.def)?;
    let shadow = visible.shadow(space.def.id).map(|shadow| (shadow, position));
    let (mut visited, max_entries) = (0, planted::scaled(effort.entries));
    let tuples = visible_entries(index, shadow, (range, &key, after.as_ref()))
        .map(|entry| entry.tuple)
        .take_while(|tuple| {
            visited += 1;
            visited <= max_entries && filter.goes_on_at(tuple)
        })
        .filter(|tuple| filter.takes(tuple));
    if request.shape == Shape::Count {
        reply.push(Vec::new().uint(tuples.count() as u64));
    } else {
        let mut is_full = false;
        reply.push_list(|list| {
            is_full = (1..).zip(tuples).any(|(count, tuple)| {
                list.push(tuple.bytes());
                count >= request.limit || list.size() >= PAGE_SIZE
            });
            Ok(())
        })?;
        reply.push(Vec::new().bool(is_full));
    }
    if visited > max_entries { Err(suspended()) } else { Ok(()) }
}

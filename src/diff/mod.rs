//! Comparing two live nodes.
//!
//! Each is copied, and each copy is then brought to one common position from its own node's log. So
//! writes in flight make no difference, and neither node is stopped or written to.

mod replica;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use itertools::{EitherOrBoth, Itertools};

use crate::config::Address;
use crate::proto::{self, Code, SpaceId};
use crate::storage::schema::system;
use crate::storage::{self, Space};
use crate::typed::{Error, ErrorKind, Position, Result, Tuple};
pub(crate) use replica::Replica;

/// What these hold differs between healthy nodes: cached values, and counts of local truncations.
const UNCOMPARED: [SpaceId; 2] = [system::SEQUENCE_DATA, system::TRUNCATE];

/// Copies of two nodes, at one position if both nodes could reach it.
pub struct Comparison([Replica; 2]);

/// One space, on either node or both.
pub struct SpacePair<'a>([Option<&'a Space>; 2]);

/// A key under which two nodes differ.
#[derive(Debug)]
pub struct Difference {
    /// The primary key.
    pub key: Tuple,
    /// What each node has there.
    pub tuples: [Option<Tuple>; 2],
}

impl Comparison {
    /// A node that lacks rows of the other is waited for until it has got none for as long as `wait`.
    pub async fn take(addresses: [&str; 2], wait: Duration) -> Result<Self> {
        let fetch = async |text: &str| {
            let invalid = |problem| {
                Error::new(ErrorKind::Invalid, format!("an address is invalid: {problem}"))
            };
            let address: Address = text.parse().map_err(invalid)?;
            Replica::fetch(&address).await.map_err(|error| explain(error, &address))
        };
        let (mut a, mut b) = tokio::try_join!(fetch(addresses[0]), fetch(addresses[1]))?;
        if a.replicaset() == b.replicaset() {
            let mut goal = a.vclock().clone();
            goal.merge(b.vclock());
            let advance = async |replica: &mut Replica| {
                replica
                    .advance_to(&goal, wait)
                    .await
                    .map_err(|error| explain(error, &replica.address))
            };
            tokio::try_join!(advance(&mut a), advance(&mut b))?;
        }
        Ok(Self([a, b]))
    }

    /// Otherwise positions mean nothing, and the system spaces are left out.
    pub fn is_one_replicaset(&self) -> bool {
        self.0[0].replicaset() == self.0[1].replicaset()
    }

    /// Tells where each copy stands.
    pub fn positions(&self) -> [Position; 2] {
        self.0.each_ref().map(|replica| Position::new(None, replica.vclock()))
    }

    /// Gives the spaces by rising id.
    pub fn spaces(&self) -> impl Iterator<Item = SpacePair<'_>> {
        let counts =
            |id| !UNCOMPARED.contains(&id) && (self.is_one_replicaset() || !system::contains(id));
        let mut pairs = BTreeMap::<_, [_; 2]>::new();
        for (side, replica) in self.0.iter().enumerate() {
            for space in replica.database.replicated_spaces().filter(|space| counts(space.def.id)) {
                pairs.entry(space.def.id).or_default()[side] = Some(space);
            }
        }
        pairs.into_values().map(SpacePair)
    }
}

fn explain(error: proto::Error, address: &Address) -> Error {
    let remedy = match error.code {
        code if code.refuses_user() => {
            "; give the user and password of someone with the role 'replication'"
        }
        Code::XLOG_GAP => "; a checkpoint has removed the rows, so try again",
        _ => "",
    };
    error.code.error(format!("{address}: {error}{remedy}")).into()
}

impl<'a> SpacePair<'a> {
    fn either(&self) -> &'a Space {
        self.0[0].or(self.0[1]).expect("a pair has a space")
    }

    /// The space's id.
    pub fn id(&self) -> u32 {
        self.either().def.id.0
    }

    /// Gives the name on the first node that has the space.
    pub fn name(&self) -> &str {
        &self.either().def.name
    }

    /// Tells which of the nodes have the space.
    pub fn presence(&self) -> [bool; 2] {
        self.0.map(|space| space.is_some())
    }

    /// Its tuples hold password hashes.
    pub fn is_secret(&self) -> bool {
        self.either().def.id == system::USER
    }

    /// Gives the differences in the order of the primary key. Under two different keys, no tuple is another's
    /// counterpart.
    pub fn differences(&self) -> impl Iterator<Item = Difference> {
        let [a, b] = self.0.map(|space| space.and_then(|space| space.primary().ok()));
        let order = a.zip(b).filter(|(a, b)| a.def.parts == b.def.parts).map(|(a, _)| &a.order);
        let [left, right] = [a, b].map(|index| index.into_iter().flat_map(|index| index.tuples()));
        let merged = left.merge_join_by(right, move |x, y| match order {
            Some(order) => order.sort_order(order.entry(x), order.entry(y)),
            None => std::cmp::Ordering::Less,
        });
        let differing = merged
            .filter(|pair| !matches!(pair, EitherOrBoth::Both(x, y) if x.bytes() == y.bytes()));
        differing.filter_map(move |pair| {
            let (x, y): (Option<&storage::Tuple>, _) = pair.left_and_right();
            let (index, tuple) = a.zip(x).or(b.zip(y))?;
            let key = Tuple::of(&index.order.position_of(index.order.entry(tuple)));
            Some(Difference {
                key,
                tuples: [x, y].map(|tuple| tuple.map(|it| Tuple::stored(it.clone(), None))),
            })
        })
    }
}

impl fmt::Debug for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Comparison").field(&self.positions()).finish()
    }
}

impl fmt::Debug for SpacePair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpacePair").field(&self.name()).finish()
    }
}

//! Comparing two live nodes at one position, so that writes in flight make no difference.
//!
//! A lycosa node answers for its own data. A Tarantool is copied, and the copy answers for it.

mod cut;
mod reconciliation;
mod replica;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::client::Remote;
use crate::config::Address;
use crate::proto::comparison::{
    self, At, COMPARE, Difference, Finding, KeyRange, Outline, Query, SpaceOutline,
};
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::{self, Code, Kind, SpaceId, Vclock, encode_call, reply};
use crate::storage::schema::system;
use crate::typed::{Error, ErrorKind, Position, Result};
pub(crate) use cut::Cut;
pub(crate) use reconciliation::{Reconciliation, Suspect};
pub(crate) use replica::Replica;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// A node may wait for its peer for as long as that is catching up, and may have billions of tuples to read.
const CALL_TIMEOUT: Duration = Duration::from_secs(86_400);

/// What answers for one of the two nodes.
pub(crate) enum Side {
    Remote(Box<Remote>),
    Local(Box<Cut>),
}

/// Calls one of the two functions of [`comparison`].
pub(crate) async fn call(
    remote: &mut Remote,
    function: &str,
    argument: &impl serde::Serialize,
) -> proto::Result<Finding> {
    let arguments: Vec<u8> = encoded(|out| out.array(1).raw(&comparison::encode(argument)));
    let answer = remote.ask(Kind::CALL, |out| encode_call(function, &arguments, out)).await?;
    comparison::decode(function, reply::data_of(&answer.body)?)
}

impl Side {
    pub async fn ask(&mut self, query: &Query) -> proto::Result<Finding> {
        match self {
            Self::Remote(remote) => call(remote, COMPARE, query).await,
            Self::Local(cut) => cut.answer(query),
        }
    }
}

pub(crate) async fn outline(remote: &mut Remote, query: &Query) -> proto::Result<Outline> {
    match call(remote, COMPARE, query).await? {
        Finding::Outline(outline) => Ok(outline),
        other => Err(other.unexpected()),
    }
}

/// Two nodes' data, at one position if both nodes could reach it.
pub struct Comparison {
    pub(crate) sides: [Side; 2],
    outlines: [Outline; 2],
}

/// One space, on either node or both.
#[derive(Debug, Clone)]
pub struct SpacePair([Option<SpaceOutline>; 2]);

/// The keys under which one space differs.
pub struct Differences(Reconciliation);

/// A node on its way to the common position.
enum Source {
    Node(Box<Remote>, Option<Outline>),
    Copy(Box<Replica>),
}

impl Source {
    async fn reach(address: &Address) -> proto::Result<Self> {
        let mut remote = Remote::logged_in(address, CONNECT_TIMEOUT).await?;
        let ballot = remote.ballot().await?;
        match ballot.is_lycosa && !ballot.is_first_lycosa() {
            true => Ok(Self::Node(remote.with_time_limit(CALL_TIMEOUT).into(), None)),
            false => Replica::fetch(address).await.map(|copy| Self::Copy(copy.into())),
        }
    }

    /// A copy has its position already. A node first tries to get the rows of `other`.
    async fn open(
        &mut self,
        address: &Address,
        other: Outline,
        wait: Duration,
    ) -> proto::Result<()> {
        let Self::Node(remote, opened) = self else { return Ok(()) };
        let query = Query::Open { replicaset: other.replicaset, covering: other.position, wait };
        match outline(remote, &query).await {
            // The data has writes in it that wait for a quorum, and a copy leaves those out.
            Err(error) if matches!(error.code, Code::SYNC_QUORUM_TIMEOUT | Code::SYNC_ROLLBACK) => {
                *self = Self::Copy(Replica::fetch(address).await?.into())
            }
            outline => *opened = Some(outline?),
        }
        Ok(())
    }

    /// Tells only where it is, if it is anywhere yet.
    fn place(&self) -> Outline {
        match self {
            Self::Node(_, opened) => opened.clone().unwrap_or_default(),
            Self::Copy(copy) => Outline {
                replicaset: copy.replicaset(),
                position: copy.vclock().into(),
                ..Outline::default()
            },
        }
    }

    async fn advance(&mut self, goal: &Vclock, wait: Duration) -> proto::Result<()> {
        match self {
            Self::Node(_, Some(opened)) if opened.position.0.covers(goal) => Ok(()),
            Self::Node(remote, opened) => {
                let advanced = outline(remote, &Query::Advance { goal: goal.into(), wait }).await;
                advanced.map(|outline| *opened = Some(outline))
            }
            Self::Copy(copy) => copy.advance_to(goal, wait).await,
        }
    }

    fn into_side(self) -> (Side, Outline) {
        match self {
            Self::Node(remote, opened) => (Side::Remote(remote), opened.unwrap_or_default()),
            Self::Copy(copy) => {
                let cut = Cut::new(copy.database);
                let outline = cut.outline();
                (Side::Local(cut.into()), outline)
            }
        }
    }
}

impl Comparison {
    /// A node that lacks rows of the other is waited for until it has got none for as long as `wait`.
    pub async fn take(addresses: [&str; 2], wait: Duration) -> Result<Self> {
        let invalid =
            |problem| Error::new(ErrorKind::Invalid, format!("an address is invalid: {problem}"));
        let [a, b] = addresses.map(|text| text.parse::<Address>().map_err(invalid));
        Self::of([&a?, &b?], wait).await
    }

    pub(crate) async fn of(addresses: [&Address; 2], wait: Duration) -> Result<Self> {
        let at = |side: usize| move |error| explain(error, addresses[side]);
        let reach = async |side: usize| Source::reach(addresses[side]).await.map_err(at(side));
        let (mut a, mut b) = tokio::try_join!(reach(0), reach(1))?;
        a.open(addresses[0], b.place(), wait).await.map_err(at(0))?;
        b.open(addresses[1], a.place(), wait).await.map_err(at(1))?;
        if a.place().replicaset == b.place().replicaset {
            let At(mut goal) = a.place().position;
            goal.merge(&b.place().position.0);
            // A node has waited already for the rows of the one that was opened before it.
            let has_waited = matches!(b, Source::Node(..));
            let advance = async |source: &mut Source, side, is_due: bool| match is_due {
                true => source.advance(&goal, wait).await.map_err(at(side)),
                false => Ok(()),
            };
            tokio::try_join!(advance(&mut a, 0, true), advance(&mut b, 1, !has_waited))?;
        }
        let ((a, ours), (b, theirs)) = (a.into_side(), b.into_side());
        Ok(Self { sides: [a, b], outlines: [ours, theirs] })
    }

    /// Otherwise positions mean nothing, and the system spaces are left out.
    pub fn is_one_replicaset(&self) -> bool {
        self.outlines[0].replicaset == self.outlines[1].replicaset
    }

    /// Tells where each node's data stands.
    pub fn positions(&self) -> [Position; 2] {
        self.outlines.each_ref().map(|outline| Position::new(None, &outline.position.0))
    }

    /// Gives the spaces that have these names, or with none all of them, by rising id.
    pub fn spaces(&self, names: &[String]) -> Result<Vec<SpacePair>> {
        let mut spaces = SpacePair::all(&self.outlines);
        spaces.retain(|space| names.is_empty() || names.iter().any(|name| name == space.name()));
        match names.iter().find(|name| spaces.iter().all(|space| space.name() != *name)) {
            Some(name) => Err(Error::new(
                ErrorKind::NoSuchSpace,
                format!("neither node has a replicated space {name:?}"),
            )),
            None => Ok(spaces),
        }
    }

    /// Gives the next differences in the order of the primary key, and `None` after the last.
    pub async fn next(
        &mut self,
        Differences(search): &mut Differences,
    ) -> Result<Option<Vec<Difference>>> {
        Ok(search.next(&mut self.sides).await?)
    }
}

pub(crate) fn explain(error: proto::Error, address: &Address) -> Error {
    let remedy = match error.code {
        code if code.refuses_user() => {
            "; give the user and password of someone with the role 'replication'"
        }
        Code::XLOG_GAP => "; a checkpoint has removed the rows, so try again",
        _ => "",
    };
    error.code.error(format!("{address}: {error}{remedy}")).into()
}

impl SpacePair {
    /// A space that a partial replica has left out is no difference.
    pub(crate) fn all(outlines: &[Outline; 2]) -> Vec<Self> {
        let is_one_replicaset = outlines[0].replicaset == outlines[1].replicaset;
        let mut pairs = BTreeMap::<_, [_; 2]>::new();
        for (side, outline) in outlines.iter().enumerate() {
            for space in
                outline.spaces.iter().filter(|it| is_one_replicaset || !system::contains(it.id))
            {
                pairs.entry(space.id).or_default()[side] = Some(space.clone());
            }
        }
        let is_held = |pair: &[Option<_>; 2]| {
            pair.iter().zip(outlines).all(|(space, it)| space.is_some() || !it.is_partial)
        };
        pairs.into_values().filter(is_held).map(Self).collect()
    }

    fn either(&self) -> &SpaceOutline {
        self.0.iter().flatten().next().expect("a pair has a space")
    }

    /// The space's id.
    pub fn id(&self) -> SpaceId {
        self.either().id
    }

    /// Gives the name on the first node that has the space.
    pub fn name(&self) -> &str {
        &self.either().name
    }

    /// Tells which of the nodes have the space.
    pub fn presence(&self) -> [bool; 2] {
        self.0.each_ref().map(Option::is_some)
    }

    /// Whether both have it, and sort its keys alike.
    pub fn is_comparable(&self) -> bool {
        matches!(&self.0, [Some(a), Some(b)] if a.key_definition == b.key_definition)
    }

    /// Whether both call it the same.
    pub fn has_one_name(&self) -> bool {
        self.0.iter().flatten().all(|space| space.name == self.name())
    }

    /// Its tuples hold password hashes.
    pub fn is_secret(&self) -> bool {
        self.id() == system::USER
    }

    /// Under two different keys, no tuple is another's counterpart.
    pub fn differences(&self) -> Differences {
        let (whole, lens) = (
            || KeyRange::whole(self.id()),
            self.0.each_ref().map(|it| it.as_ref().map_or(0, |it| it.len)),
        );
        let sides = (0..2).filter(|side| lens[*side] > 0);
        Differences(match self.is_comparable() {
            true => Reconciliation::new((lens != [0, 0]).then(|| Suspect::new(whole(), lens))),
            false => {
                Reconciliation::new(sides.map(|side| Suspect::one_sided(whole(), side, lens[side])))
            }
        })
    }
}

impl std::fmt::Debug for Comparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Comparison").field(&self.positions()).finish()
    }
}

impl std::fmt::Debug for Differences {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Differences")
    }
}

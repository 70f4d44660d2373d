//! A point in a replica set's history.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Error, ErrorKind, Result};
use crate::proto::vshard::{SchemaVersion, SetId};
use crate::proto::{ReplicaId, ReplicasetUuid, Vclock};

const CLUSTER: &str = "sets";

/// A point in a replica set's history: how many rows of each member lie before it.
///
/// It means the same on every node of the set, and after any restart. Its text, which serde uses too,
/// is `1:500,2:7@REPLICASET-UUID`, and is safe in a URL or an HTTP header. A position from a
/// [`Client`](crate::Client)'s write has no UUID, and so is taken on trust.
///
/// One from [the stream of a whole cluster](crate::Router::changes) has such a text for each replica set, and is good for
/// that stream only.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Position {
    pub(crate) replicaset: Option<ReplicasetUuid>,
    /// This has no local component.
    pub(crate) vclock: Vclock,
    /// With this, the other two are empty.
    cluster: Option<Arc<ClusterPosition>>,
}

/// Its text is `sets`, their number, `-` and the version, and then `~SET=POSITION` for each.
#[derive(Clone, PartialEq, Eq)]
pub struct ClusterPosition {
    /// The last of the routers' changes to the schema that lies before it.
    pub schema: SchemaVersion,
    pub sets: BTreeMap<SetId, Arc<Position>>,
}

impl ClusterPosition {
    fn parse(text: &str) -> Option<Self> {
        // The count tells a text that was cut short after a whole set.
        let (head, sets) = text
            .strip_prefix(CLUSTER)?
            .split_once('~')
            .unwrap_or((text.strip_prefix(CLUSTER)?, ""));
        let (count, schema) = head.split_once('-')?;
        let set = |text: &str| {
            let (id, position) = text.rsplit_once('=')?;
            Some((
                id.into(),
                Arc::new(position.parse().ok().filter(|it: &Position| it.replicaset.is_some())?),
            ))
        };
        let sets: BTreeMap<_, _> = sets.split_terminator('~').map(set).collect::<Option<_>>()?;
        (count.parse() == Ok(sets.len())).then_some(Self { schema: schema.parse().ok()?, sets })
    }
}

impl Position {
    pub(crate) fn new(replicaset: Option<ReplicasetUuid>, vclock: &Vclock) -> Self {
        Self { replicaset, vclock: vclock.replicated(), cluster: None }
    }

    pub(crate) fn of_cluster(cluster: ClusterPosition) -> Self {
        Self { cluster: Some(cluster.into()), ..Self::default() }
    }

    pub(crate) fn in_cluster(&self) -> Result<&ClusterPosition> {
        let problem = "the position is of one replica set, and this stream is of a whole cluster; start again from the content";
        self.cluster.as_deref().ok_or_else(|| Error::new(ErrorKind::ForeignPosition, problem))
    }

    /// Whether every row before `other` is before this one too.
    pub fn covers(&self, other: &Self) -> bool {
        if let Some((ours, theirs)) = self.cluster.as_ref().zip(other.cluster.as_ref()) {
            return theirs
                .sets
                .iter()
                .all(|(id, it)| ours.sets.get(id).is_some_and(|own| own.covers(it)));
        }
        self.cluster.is_none()
            && other.check_belongs_to(self.replicaset).is_ok()
            && self.vclock.covers(&other.vclock)
    }

    /// The id of each member that has written, with the LSN of its last row.
    pub fn lsns(&self) -> impl Iterator<Item = (u32, u64)> {
        let lsns = ReplicaId::members().map(|id| (id.get().into(), self.vclock.get(id).0));
        lsns.filter(|(_, lsn)| *lsn > 0)
    }

    pub(crate) fn check_belongs_to(&self, replicaset: Option<ReplicasetUuid>) -> Result<()> {
        match self.replicaset.zip(replicaset) {
            _ if self.cluster.is_some() => Err(Error::new(
                ErrorKind::ForeignPosition,
                "the position is of a whole cluster; give it to the stream of a router",
            )),
            Some((theirs, ours)) if theirs != ours => Err(Error::new(
                ErrorKind::ForeignPosition,
                format!(
                    "the position is of replica set {theirs}, and this is {ours}; start again from the content"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// `author` has written as far as `written`. What it writes next would pass for rows before this.
    pub(crate) fn check_not_ahead_of(&self, author: ReplicaId, written: &Vclock) -> Result<()> {
        let (claimed, last) = (self.vclock.get(author), written.get(author));
        if claimed <= last {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::ForeignPosition,
            format!(
                "the position has rows of member {author} up to LSN {claimed}, but that member has only {last}: \
                 it has lost rows, or was restored; start again from the content"
            ),
        ))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(ClusterPosition { schema, sets }) = self.cluster.as_deref() {
            write!(f, "{CLUSTER}{}-{schema}", sets.len())?;
            return sets.iter().try_for_each(|(id, position)| write!(f, "~{id}={position}"));
        }
        match self.vclock.is_empty() {
            true => f.write_str("1:0")?,
            false => self
                .lsns()
                .format_with(",", |(id, lsn), f| f(&format_args!("{id}:{lsn}")))
                .fmt(f)?,
        }
        match self.replicaset {
            Some(uuid) => write!(f, "@{uuid}"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.starts_with(CLUSTER) {
            let problem = "a cluster's position is cut short or damaged; give it as the stream has";
            return ClusterPosition::parse(text)
                .map(Self::of_cluster)
                .ok_or_else(|| Error::new(ErrorKind::Invalid, problem));
        }
        let (lsns, uuid) =
            text.split_once('@').map_or((text, None), |(lsns, uuid)| (lsns, Some(uuid)));
        // Text that was cut short must not pass for an earlier position.
        let is_whole = lsns.split(',').all(|pair| pair.contains(':'));
        match (format!("{{{lsns}}}").parse(), uuid.map(str::parse).transpose()) {
            (Ok(vclock), Ok(replicaset)) if is_whole => Ok(Self::new(replicaset, &vclock)),
            _ => Err(Error::new(
                ErrorKind::Invalid,
                "a position is written as 1:500,2:7, optionally followed by @ and the replica set's UUID",
            )),
        }
    }
}

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Position {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SET: &str = "aaaaaaaa-0000-4000-8000-000000000001";

    #[test]
    fn the_text_round_trips_and_damaged_text_is_refused() {
        for text in [
            "1:0",
            "1:5",
            &format!("1:500,31:7@{SET}"),
            &format!("1:0@{SET}"),
            &format!("sets2-3.0~a=1:5@{SET}~b=1:0@{SET}"),
        ] {
            assert_eq!(format!(" {text}\r\n").parse::<Position>().unwrap().to_string(), text);
        }
        for text in [
            "",
            "1",
            "1:",
            "1:5,",
            "32:1",
            "1:-1",
            "1:5@",
            "1:5@aaaaaaaa-0000",
            "{1: 5}",
            "sets1-3.0~a=1:5",
            &format!("sets2-3.0~a=1:5@{SET}"),
        ] {
            assert_eq!(text.parse::<Position>().unwrap_err().kind(), ErrorKind::Invalid, "{text}");
        }
    }

    #[test]
    fn a_position_covers_none_of_another_replica_set() {
        let at = |text: String| text.parse::<Position>().unwrap();
        assert!(at(format!("1:5,2:1@{SET}")).covers(&at("1:5".into())));
        assert!(!at("1:9".into()).covers(&at("1:5,2:1".into())));
        assert!(!at(format!("1:9@{SET}")).covers(&at(format!("1:5@{}", SET.replace('a', "b")))));
    }
}

//! Taking a backup of a node, and restoring one.

use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use itertools::Itertools;
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::Target;
use super::freshness::{Freshness, Peer};
use crate::client::Remote;
use crate::diff::Replica;
use crate::proto::files::{self, FileChunk};
use crate::proto::replication::Ballot;
use crate::proto::status::{Link, ShardingRole};
use crate::proto::{self, Code, InstanceUuid, Kind, Lsn, ReplicaId, Vclock};
use crate::replication::join;
use crate::replication::overview::Answer;
use crate::storage::files::tools::backup::{Arrivals, Taken};
use crate::storage::files::tools::extent::Survey;
use crate::storage::files::tools::goal::Goal;
use crate::storage::files::tools::{self, ToolError, backup, restore, time_text};
use crate::storage::progress::{Progress, Unit};
use crate::typed::{Error, Position, Result};

/// For a peer to answer, and then for a replica to get the rows that were on their way.
const TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What `lycosa backup` reports.
#[derive(Debug, Serialize)]
pub struct Backup {
    /// This is the position of its last row.
    pub position: Position,
    /// The backup is known to have every row up to this time.
    pub time: Option<String>,
    /// Why it may lack rows of its replica set, each with a remedy.
    pub warnings: Vec<String>,
}

fn with_remedy(error: proto::Error) -> Error {
    match Error::from(error) {
        error if error.is(Code::ACCESS_DENIED) => {
            error.advising("give the user and password of someone with the role 'replication'")
        }
        error => error,
    }
}

impl Target {
    /// Copies its files, from a directory after a checkpoint if it keeps no log. From a server that does not send
    /// them, it fetches the data as an anonymous replica does, into one snapshot. At a router, it does that for each
    /// replica set.
    pub async fn backup(&self, out: &Path) -> Result<Backup, Box<dyn std::error::Error>> {
        tools::check_unused(out)?;
        let freshness = match self.freshness().await {
            // A directory's node need not be running.
            Err(_) if self.directory.is_some() => None,
            asked => Some(asked?),
        };
        if freshness.as_ref().is_some_and(|it| it.ballot.stands_for_cluster())
            && self.directory.is_none()
        {
            return self.backup_cluster(out).await;
        }
        let survey = freshness.as_ref().map(Freshness::survey);
        let Taken { position, time, has_other_members } = if self.directory.is_some() {
            let answer = freshness.as_ref().and_then(|freshness| freshness.answer.as_ref().ok());
            if answer.is_some_and(Answer::keeps_no_log) {
                self.open().await?.call_json("box.snapshot", &[]).await?;
            }
            backup::copy_files(self.label.as_ref(), survey.as_ref(), out)?
        } else if let Some(files) = self.fetch_files(out).await? {
            files.finish(survey.as_ref())?
        } else {
            let instance = self.connect().await?.greeting.instance;
            let Replica { mut database, .. } =
                Replica::fetch(&self.address).await.map_err(with_remedy)?;
            database.forget_vote();
            backup::write_view(instance, &database.committed_view(), survey.as_ref(), out)?
        };
        let warnings = match freshness {
            Some(Freshness { answer: Ok(answer), .. }) if answer.info.sharding == Some(ShardingRole::Router) => {
                vec!["this has the router's own users and spaces, and none of the cluster's rows; for those, give the address of a router that has no spaces of its own".into()]
            }
            Some(freshness) => freshness.warnings(&position),
            None => Vec::from_iter(has_other_members.then(|| {
                format!("no lycosa node answers in {}, so it is not known whether other members have later rows; back up a running master, by its address if it is a Tarantool", self.label)
            })),
        };
        let (position, time) = (Position::new(None, &position), time.and_then(time_text::format));
        Ok(Backup { position, time, warnings })
    }

    /// Gives `None` if the server is a Tarantool, or a lycosa that only knows how to send its tuples.
    async fn fetch_files(
        &self,
        out: &Path,
    ) -> Result<Option<Arrivals>, Box<dyn std::error::Error>> {
        let mut node = self.connect().await?.with_time_limit(join::TIMEOUT);
        if !node.ballot().await?.is_lycosa {
            return Ok(None);
        }
        let row = node.request(|out| files::encode_request(InstanceUuid::random(), out)).await;
        let mut row = row.map_err(with_remedy)?;
        if row.header.kind == Kind::OK {
            return Ok(None);
        }
        let mut arrivals = Arrivals::new(out)?;
        let mut progress = Progress::new("fetching the files", Unit::Bytes, None);
        while row.header.kind != Kind::OK {
            arrivals.add(&FileChunk::decode(&row.body)?)?;
            progress.reach(progress.done() + row.body.len() as u64);
            row = node.connection.inbox.next(join::TIMEOUT).await?;
        }
        Ok(Some(arrivals))
    }

    /// Asks what [`restore()`] needs to know of this node's directory. `None` if no node answers.
    pub async fn survey(&self) -> Option<Survey> {
        Some(self.freshness().await.ok()?.survey())
    }

    /// Returns once the node has what its peers had, or has had its time to get that.
    async fn freshness(&self) -> Result<Freshness> {
        let time = SystemTime::now();
        let mut node = self.connect().await?;
        let ballot = node.ballot().await?;
        let answer = self.answer().await.map_err(|error| error.to_string());
        let links =
            answer.iter().flat_map(|answer| answer.upstreams().map(move |link| (answer, link)));
        let peers = join_all(links.map(|(answer, link)| self.peer(answer, link))).await;
        let freshness = Freshness { time, ballot, answer, peers };
        let expected = freshness.expected();
        let catch_up = async {
            while node.ballot().await.is_ok_and(|ballot| !ballot.vclock.covers(&expected)) {
                sleep(POLL_INTERVAL).await;
            }
        };
        _ = timeout(TIMEOUT, catch_up).await;
        Ok(freshness)
    }

    async fn peer(&self, answer: &Answer, (id, link): (Option<ReplicaId>, &Link)) -> Peer {
        let address = link.address();
        let member = id.and_then(|id| answer.member(id));
        let ballot = self.ballot_of(&address, member.map(|member| member.uuid));
        Peer { ballot: ballot.await, address, is_link_working: link.works() }
    }

    /// A ballot takes no login, so a peer can be asked from a directory too.
    async fn ballot_of(&self, peer: &str, uuid: Option<InstanceUuid>) -> Result<Ballot, String> {
        let address = self.address.neighbour(peer).ok_or("that is no address")?;
        let mut peer =
            Remote::greeted(&address, TIMEOUT).await.map_err(|error| error.to_string())?;
        if uuid.is_some_and(|uuid| uuid != peer.greeting.instance) {
            return Err("another node has that address".into());
        }
        peer.ballot().await.map_err(|error| error.to_string())
    }
}

/// Gives the position reached, and the new replica set's UUID. Without a `survey`, a time must not be
/// later than the files show by themselves.
pub fn restore(
    source: &Path,
    goal: &Goal,
    survey: Option<&Survey>,
    out: &Path,
) -> Result<(Position, String), ToolError> {
    let restored = restore::restore(source, goal, survey, out)?;
    Ok((Position::new(None, &restored.position), restored.replicaset.to_string()))
}

/// Also takes the form `{1: 500, 2: 7}`, which logs have.
pub fn parse_position(text: &str) -> Result<Goal, &'static str> {
    let pairs = parse_pairs(text).ok_or("write each member's id and LSN once, as in 1:500,2:7")?;
    let mut position = Vclock::default();
    pairs.into_iter().for_each(|(id, lsn)| position.set(id, lsn));
    Ok(Goal::Position(position.into()))
}

/// Gives the goal just before a row.
pub fn parse_row(text: &str) -> Result<Goal, &'static str> {
    match parse_pairs(text).as_deref() {
        Some(&[(origin, lsn)]) => Ok(Goal::Before(origin, lsn)),
        _ => Err("write the row's origin and LSN, as in 1:501"),
    }
}

fn parse_pairs(text: &str) -> Option<Vec<(ReplicaId, Lsn)>> {
    let text = text.trim().trim_matches(['{', '}']);
    let pair = |pair: &str| {
        let (id, lsn) = pair.split_once(':')?;
        let id = ReplicaId::members()
            .chain([ReplicaId::LOCAL])
            .find(|known| known.to_string() == id.trim())?;
        Some((id, Lsn(lsn.trim().parse().ok()?)))
    };
    let pairs: Vec<_> = text.split('@').next()?.split(',').map(pair).collect::<Option<_>>()?;
    pairs.iter().map(|(id, _)| id).all_unique().then_some(pairs)
}

//! One change stream from the logs of all replica sets of a cluster.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};

use super::directory::Directory;
use super::router::holds::{Members, SetMembers};
use super::tail::{self, Role};
use crate::changes::{ChangeEvent, Changes, Chunks, Merge, Start, Subscription};
use crate::config::Address;
use crate::proto::vshard::{SchemaVersion, SetId};
use crate::storage::buckets;
use crate::typed::{ClusterPosition, Error, ErrorKind, Position, Result};

/// How often the router is asked for new replica sets, and a position that has moved without any event is announced.
const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The most events that are handed over at a time.
const CHUNK_LEN: usize = 256;

type Streams = BTreeMap<SetId, Changes>;

struct ClusterTail {
    directory: Directory,
    spaces: Vec<String>,
    time_limit: Duration,
    streams: Streams,
    out: Chunks,
}

/// Returns once the starting point is fixed.
pub async fn open(
    directory: Directory,
    Subscription { start, spaces }: Subscription,
    time_limit: Duration,
) -> Result<Changes> {
    let (out, changes) =
        Changes::channel(|| Error::new(ErrorKind::Stopped, "the client's runtime has stopped"));
    let mut tail =
        ClusterTail { directory, spaces, time_limit, streams: Streams::new(), out: out.clone() };
    let (resumed, version) = match &start {
        Start::After(position) => {
            let mut merge = Merge::new(position.in_cluster()?.clone());
            let members = tail.directory.members().await?;
            tail.open_new(&mut merge, members).await?;
            (Some(merge), SchemaVersion::default())
        }
        start => (None, tail.begin(start).await?),
    };
    tokio::spawn(async move {
        let run = async {
            let merge = match resumed {
                Some(merge) => merge,
                None => tail.give_content(version).await?,
            };
            tail.follow(merge).await
        };
        tokio::select! {
            Err(failure) = run => drop(out.send(Err(failure)).await),
            () = out.closed() => {}
        }
    });
    Ok(changes)
}

impl ClusterTail {
    async fn open_one(&self, set: &SetMembers<Address>, start: Start) -> Result<(SetId, Changes)> {
        let subscription = Subscription { start, spaces: self.spaces.clone() };
        let changes =
            tail::open(set.addresses.clone(), subscription, self.time_limit, Role::Shard).await;
        let changes =
            changes.map_err(|error| error.within(format_args!("replica set {}", set.id)))?;
        Ok((set.id.clone(), changes))
    }

    /// Opens the streams while all sets have the same schema, and for their content while no bucket moves.
    async fn begin(&mut self, start: &Start) -> Result<SchemaVersion> {
        let deadline = Instant::now() + self.time_limit;
        loop {
            let mut hold = None;
            let opened = async {
                if matches!(start, Start::Content) {
                    hold = Some(self.directory.hold().await?);
                }
                let before = self.directory.members().await?;
                let version = before.schema_version()?;
                let has_begun = |set: &&SetMembers<_>| {
                    set.state.as_ref().is_ok_and(|it| it.has_buckets || it.first_bucket.is_some())
                };
                let mut streams = Vec::new();
                for set in before.sets.iter().filter(has_begun) {
                    streams.push(self.open_one(set, start.clone()));
                }
                let streams = try_join_all(streams).await?;
                let after = self.directory.members().await?;
                // A set that has just got its first bucket may have been without one at the others' positions, or not.
                let is_same = after.schema_version()? == version
                    && after.sets.iter().filter(has_begun).count() == streams.len();
                Ok::<_, Error>(version.filter(|_| is_same).map(|version| (version, streams)))
            };
            let opened = opened.await;
            let was_held = match hold {
                Some(hold) => hold.release().await,
                None => true,
            };
            match opened {
                Ok(Some((version, streams))) if was_held => {
                    self.streams = streams.into_iter().collect();
                    return Ok(version);
                }
                Err(error)
                    if !matches!(
                        error.kind(),
                        ErrorKind::Unavailable | ErrorKind::OutcomeUnknown
                    ) || Instant::now() > deadline =>
                {
                    return Err(error);
                }
                _ if Instant::now() > deadline => {
                    let problem = "the replica sets have different schemas, or their masters keep changing; see 'lycosa shards'";
                    return Err(Error::new(ErrorKind::Unavailable, problem));
                }
                _ => sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn send(&self, events: Vec<ChangeEvent>) -> Result<()> {
        if !events.is_empty() {
            self.out.send(Ok(events)).await.map_err(|_| Error::stopped())?;
        }
        Ok(())
    }

    /// Waits for an event of any of the streams that `is_wanted`, and gives what each of them has at hand.
    async fn receive(
        &mut self,
        is_wanted: impl Fn(&SetId) -> bool,
    ) -> Result<Vec<(SetId, ChangeEvent)>> {
        poll_fn(|task| {
            let mut events = Vec::new();
            for (set, stream) in self.streams.iter_mut().filter(|(set, _)| is_wanted(set)) {
                if let Poll::Ready(Some(event)) = stream.poll_next_unpin(task) {
                    events.push((
                        set.clone(),
                        event.map_err(|it| it.within(format_args!("replica set {set}")))?,
                    ));
                }
            }
            if events.is_empty() { Poll::Pending } else { Poll::Ready(Ok(events)) }
        })
        .await
    }

    /// Passes on what each stream has before its first position.
    async fn give_content(&mut self, schema: SchemaVersion) -> Result<Merge> {
        let mut merge = Merge::new(ClusterPosition { schema, sets: BTreeMap::new() });
        while !self.streams.keys().all(|set| merge.is_open(set)) {
            for (set, event) in self.receive(|set| !merge.is_open(set)).await? {
                match event {
                    ChangeEvent::Content(mut rows) => {
                        // Every set has the same rows of these.
                        let is_first = self.streams.keys().next() == Some(&set);
                        rows.retain(|row| {
                            row.space() != buckets::NAME
                                && (is_first || !row.space().starts_with("_ddl_"))
                        });
                        self.send(Vec::from_iter(
                            (!rows.is_empty()).then_some(ChangeEvent::Content(rows)),
                        ))
                        .await?
                    }
                    event => merge.open(set, event.position().cloned().unwrap_or_default()),
                }
            }
        }
        merge.listed = self.streams.keys().cloned().collect();
        Ok(merge)
    }

    /// Opens the streams that are due. Returns whether it is known of every set that it is open, or has had no bucket.
    async fn open_new(&mut self, merge: &mut Merge, members: Members<Address>) -> Result<bool> {
        let mut is_complete = true;
        merge.listed = members.sets.iter().map(|set| set.id.clone()).collect();
        for set in &members.sets {
            let after = match (merge.position_of(&set.id), &set.state) {
                _ if merge.is_open(&set.id) => continue,
                (Some(position), _) => Some(position.clone()),
                (None, Ok(state)) if !state.has_buckets && state.first_bucket.is_none() => continue,
                (None, Ok(state)) => Some(
                    state.first_bucket.as_deref().map_or(Ok(Position::default()), str::parse)?,
                ),
                (None, Err(_)) => None,
            };
            let opened = match &after {
                Some(after) => Some(self.open_one(set, Start::After(after.clone().into())).await),
                None => None,
            };
            match opened.zip(after) {
                Some((Ok((id, stream)), after)) => {
                    merge.open(id.clone(), after);
                    self.streams.insert(id, stream);
                }
                Some((Err(error), _)) if error.kind() != ErrorKind::Unavailable => {
                    return Err(error);
                }
                _ => is_complete = false,
            }
        }
        Ok(is_complete)
    }

    async fn follow(&mut self, mut merge: Merge) -> Result<Infallible> {
        let directory = self.directory.clone();
        let ask_after = |pause| {
            let directory = directory.clone();
            Box::pin(async move {
                sleep(pause).await;
                directory.members().await
            })
        };
        let (mut members, mut announced) = (ask_after(INTERVAL), merge.position());
        let mut missing: Option<(SetId, Option<Position>, Instant)> = None;
        self.send(vec![ChangeEvent::Reached(announced.clone())]).await?;
        loop {
            let (mut events, mut outcome) = (Vec::new(), Ok(()));
            while outcome.is_ok() && merge.take(&mut events) && events.len() < CHUNK_LEN {
                let received = self.receive(|set| merge.wants(set)).now_or_never();
                let offer = |events: Vec<_>| {
                    events.into_iter().for_each(|(set, event)| merge.offer(&set, event))
                };
                outcome = received.unwrap_or(Ok(Vec::new())).map(offer);
            }
            let is_cut_short = events.len() >= CHUNK_LEN;
            announced = events.last().and_then(ChangeEvent::position).cloned().unwrap_or(announced);
            self.send(events).await.and(outcome)?;
            if is_cut_short {
                continue;
            }
            if merge.due_change().is_some() {
                // A set that is not known yet may have writes from before the change.
                let is_complete = match self.directory.members().await {
                    Ok(members) => self.open_new(&mut merge, members).await?,
                    Err(_) => false,
                };
                match merge.due_change().filter(|_| is_complete) {
                    Some(version) => self.send(Vec::from_iter(merge.take_change(version))).await?,
                    None => sleep(RETRY_PAUSE).await,
                }
                continue;
            }
            tokio::select! {
                received = self.receive(|set| merge.wants(set)) => {
                    received?.into_iter().for_each(|(set, event)| merge.offer(&set, event))
                }
                answer = &mut members => {
                    members = ask_after(INTERVAL);
                    // The streams go on while the router is away.
                    if let Ok(members) = answer {
                        self.open_new(&mut merge, members).await?;
                    }
                    self.check_senders(&merge, &mut missing)?;
                    if merge.position() != announced {
                        announced = merge.position();
                        self.send(vec![ChangeEvent::Reached(announced.clone())]).await?;
                    }
                }
            }
        }
    }

    /// `missing` has the sender that was awaited at the last check, how far it had come, and since when.
    fn check_senders(
        &self,
        merge: &Merge,
        missing: &mut Option<(SetId, Option<Position>, Instant)>,
    ) -> Result<()> {
        let now = merge.missing_sender().map(|set| (set.clone(), merge.position_of(set).cloned()));
        match (&*missing, now) {
            (Some((set, position, since)), Some(now)) if (set, position) == (&now.0, &now.1) => {
                if since.elapsed() > self.time_limit {
                    let problem = format!(
                        "some changes are only in the log of replica set {set}, which the router does not have; put it in sharding, or start again from the content"
                    );
                    return Err(Error::new(ErrorKind::PositionGone, problem));
                }
            }
            (_, now) => *missing = now.map(|(set, position)| (set, position, Instant::now())),
        }
        Ok(())
    }
}

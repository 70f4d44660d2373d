//! Passing the writes from one master to another, where neither elections nor a queue's owner see to that.

use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Findings, Session, Target, invalid};
use crate::proto::ReplicaId;
use crate::proto::status::{NodeState, ReadOnlyReason};
use crate::replication::overview::Answer;
use crate::storage::buckets;
use crate::typed::{Error, ErrorKind, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Tarantool does not tell whether writes are still on their way to its log, so its position must stand for this long.
const STANDSTILL: Duration = Duration::from_millis(200);

struct Party {
    session: Session,
    answer: Answer,
    time_limit: Duration,
}

impl Party {
    async fn of(target: &Target, time_limit: Duration) -> Result<Self> {
        let answer = target.answer().await?;
        Ok(Self { session: target.open().await?, answer, time_limit })
    }

    async fn refresh(&mut self) -> Result<()> {
        self.answer.info = self.session.status().await?;
        Ok(())
    }

    async fn set_read_only(&mut self, is_read_only: bool) -> Result<()> {
        let options = [json!({"read_only": is_read_only})];
        let set = timeout(self.time_limit, self.session.call_json("box.cfg", &options)).await;
        let set = set
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::OutcomeUnknown, "it does not answer")));
        set.map(drop).map_err(|error| {
            error.within(format_args!(
                "cannot set read_only={is_read_only} on {}",
                self.answer.address
            ))
        })
    }

    /// Waits until the last write that the node had begun is in its log.
    async fn drain(&mut self) -> Result<()> {
        loop {
            let before = self.answer.info.lsn;
            sleep(if self.answer.is_lycosa() { POLL_INTERVAL } else { STANDSTILL }).await;
            self.refresh().await?;
            let info = &self.answer.info;
            if info.wal.as_ref().map_or(info.lsn == before, |wal| wal.queue_size == 0) {
                return Ok(());
            }
        }
    }
}

/// Why the writes cannot pass from `old` to `new`.
fn objection(old: &Answer, new: &Answer) -> Option<String> {
    let (from, to) = (&old.address, &new.address);
    let follows = |replica: &Answer, master: &Answer| {
        replica.upstreams().any(|(id, link)| id == master.info.id && link.works())
    };
    Some(match () {
        () if old.replicaset() != new.replicaset() || old.info.uuid == new.info.uuid => {
            format!("{from} and {to} must be two members of one replica set")
        }
        () if [old, new].iter().any(|it| it.has_elections() || it.queue_owner().is_some()) => {
            "this replica set has a leader or a queue's owner; use `lycosa promote`, once the successor has \
             read_only=false and, if the others have one, an election_mode".into()
        }
        () if old.info.status == NodeState::Orphan => format!("{from} is still catching up with its peers; try again once it takes writes"),
        () if old.info.ro => format!("{from} takes no writes; give the current master as the first address"),
        () if new.info.id == Some(ReplicaId::LOCAL) => format!("{to} is an anonymous replica; first make it a member with replication_anon=false"),
        () if new.info.status != NodeState::Running || !matches!(new.info.ro_reason, None | Some(ReadOnlyReason::Config)) =>
        {
            format!("{to} could not take writes; `lycosa status` says why")
        }
        () if !follows(new, old) || !follows(old, new) => {
            format!("{from} and {to} must follow each other; put both into the replication of both")
        }
        () => return None,
    })
}

impl Target {
    /// Makes this master read-only, waits until `successor` has all its rows, and makes that writable. If it does not
    /// get them within `time_limit` and before the `interruption`, this one takes writes again.
    pub async fn switch_over(
        &self,
        successor: &Self,
        (time_limit, is_forced): (Duration, bool),
        interruption: impl Future,
    ) -> Result<()> {
        let (mut old, mut new) =
            (Party::of(self, time_limit).await?, Party::of(successor, time_limit).await?);
        objection(&old.answer, &new.answer).map_or(Ok(()), |objection| Err(invalid(objection)))?;
        if old.session.space_id(buckets::NAME).await.is_ok() {
            return Err(invalid(
                "this replica set is a storage of a sharded cluster; move master = true in sharding instead",
            ));
        }
        // A reload would undo the switch on Tarantool, and lycosa would refuse half of it.
        let has_file = |it: &&Party| {
            it.answer.info.config.as_ref().is_some_and(|file| file.status.0 != "uninitialized")
        };
        if let Some(party) =
            [&old, &new].into_iter().filter(has_file).find(|it| it.answer.is_lycosa() || !is_forced)
        {
            return Err(invalid(format!(
                "{} takes its role from a YAML file; change leader or database.mode there, and reload the master first",
                party.answer.address
            )));
        }
        if !is_forced && !old.answer.is_lycosa() && new.answer.is_lycosa() {
            // The successor holds all the data already.
            let Findings { obstacles, unchecked } = old.session.check(usize::MAX).await?;
            unchecked.iter().for_each(|what| warn!("not checked: {what}"));
            if let [first, others @ ..] = &obstacles[..] {
                return Err(invalid(format!(
                    "{} stays the master, since {first}. `lycosa check` lists this and {} more; to switch all the same, add --force",
                    self.label,
                    others.len()
                )));
            }
        }
        // It changes nothing, but takes the same right as the last step.
        let rehearsal = new.session.call_json("box.cfg", &[json!({})]).await;
        rehearsal
            .map_err(|error| error.within(format_args!("cannot configure {}", successor.label)))?;
        let catch_up = async {
            old.set_read_only(true).await?;
            old.drain().await?;
            while !new.answer.info.vclock.covers(&old.answer.info.vclock) {
                sleep(POLL_INTERVAL).await;
                new.refresh().await?;
            }
            Ok(())
        };
        let late = || {
            Error::new(
                ErrorKind::Unavailable,
                format!("{} has not caught up within {time_limit:?}", successor.label),
            )
        };
        let caught_up = tokio::select! {
            outcome = timeout(time_limit, catch_up) => outcome.unwrap_or_else(|_| Err(late())),
            _ = interruption => Err(Error::new(ErrorKind::Unavailable, "interrupted")),
        };
        if let Err(cause) = caught_up {
            // This needs a new connection, since a reply may be due on the old one.
            let undo = async { Party::of(self, time_limit).await?.set_read_only(false).await };
            return Err(match undo.await {
                Ok(()) => cause.within(format_args!("{} stays the master", self.label)),
                Err(error) => error.within(format_args!("{cause}, and now nobody may take writes")),
            });
        }
        new.set_read_only(false)
            .await
            .map_err(|error| error.within("the old master is read-only; see `lycosa status`"))?;
        new.session.reinstate(&new.answer).await;
        new.session.record_former_master(old.answer.info.uuid).await;
        Ok(())
    }
}

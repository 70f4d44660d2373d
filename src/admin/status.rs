//! Asking each member of a replica set that can be reached for its `box.info`.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use futures_util::future::join_all;

use super::{Session, Target};
use crate::proto::status::{REPORTS, StatusReport};
use crate::proto::{self, Kind, msgpack};
use crate::replication::overview::{Answer, ReplicasetStatus};
use crate::typed::{Error, ErrorKind, Result};

const TIMEOUT: Duration = Duration::from_secs(3);
/// Every member can name several addresses for each other.
const MAX_ASKED: usize = 128;

impl Session {
    /// What the other members have told this node of themselves. The first release gives its status, which has none.
    async fn reports(&mut self) -> Result<Vec<StatusReport>> {
        let arguments = msgpack::serialize(&[REPORTS]);
        let results = self.ask(Kind::CALL, |out| proto::encode_call("box.info", &arguments, out));
        Ok(results.await?.into_iter().flat_map(|value| StatusReport::decode_all(&value)).collect())
    }

    async fn answer(&mut self, address: &str) -> Result<Answer> {
        let mut info = self.status().await?;
        // In Tarantool this takes a call of its own, which the user may not be allowed.
        if info.gc.vclock.is_none() {
            let gc = self.call_json("box.info.gc", &[]).await.unwrap_or_default();
            info.gc = serde_json::from_value(gc).unwrap_or_default();
        }
        if info.former_masters.is_none() {
            info.former_masters = Some(self.former_masters().await);
        }
        let vshard = match &info.sharding {
            Some(role) => {
                self.call_json(&format!("vshard.{role}.info"), &[]).await.unwrap_or_default()
            }
            None => Default::default(),
        };
        Ok(Answer { address: address.into(), info, vshard, age: None })
    }
}

impl Target {
    pub(super) async fn answer(&self) -> Result<Answer> {
        self.promptly(async { self.open().await?.answer(&self.label).await }).await
    }

    async fn answer_with_reports(&self) -> Result<(Answer, Vec<StatusReport>)> {
        self.promptly(async {
            let mut session = self.open().await?;
            let answer = session.answer(&self.label).await?;
            let reports = if answer.is_lycosa() { session.reports().await? } else { Vec::new() };
            Ok((answer, reports))
        })
        .await
    }

    async fn promptly<T>(&self, ask: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| {
            Error::new(
                ErrorKind::Unavailable,
                format!(
                    "{} does not answer within {TIMEOUT:?}; if it is loading, name its data directory, and if it uses TLS, add ?transport=ssl",
                    self.label
                ),
            )
        };
        tokio::time::timeout(TIMEOUT, ask).await.map_err(late)?
    }

    /// Gives the target for an address in this node's `replication`. A control socket has no login that would do there.
    fn neighbour(&self, peer: &str) -> Option<Self> {
        let address = self.address.neighbour(peer).filter(|address| address.login.is_some())?;
        Some(Self { label: address.to_string(), address, directory: None })
    }
}

impl ReplicasetStatus {
    /// Asks `targets`, and then with the same logins whomever they follow. Fails if none answers.
    pub async fn of(mut targets: Vec<Target>) -> Result<Self> {
        let (mut asked, mut answers, mut failures) =
            (BTreeSet::new(), Vec::<Answer>::new(), Vec::new());
        let (mut is_given, mut reports) = (true, Vec::new());
        while !targets.is_empty() {
            targets.retain(|target| {
                asked.len() < MAX_ASKED && asked.insert(target.address.endpoint.to_string())
            });
            let asking = targets.iter().map(Target::answer_with_reports);
            let (outcomes, mut next) = (join_all(asking).await, Vec::new());
            for (target, outcome) in targets.iter().zip(outcomes) {
                match outcome {
                    Ok((answer, _))
                        if answers.iter().any(|known| known.is_from_same_process(&answer)) => {}
                    Ok((answer, heard)) => {
                        reports.extend(heard.into_iter().map(|it| (answer.replicaset(), it)));
                        next.extend(
                            answer
                                .upstreams()
                                .filter_map(|(_, link)| target.neighbour(&link.peer.as_ref()?.0)),
                        );
                        answers.push(answer);
                    }
                    // An address that a node uses need not work from here. If it is down, that node's link says so.
                    Err(error) => failures.extend(is_given.then_some(error)),
                }
            }
            (targets, is_given) = (next, false);
        }
        if answers.is_empty() && !failures.is_empty() {
            return Err(failures.remove(0));
        }
        // A mesh gives each report up to 30 times, so only the youngest of each unasked member is decoded.
        let mut known =
            HashSet::<_>::from_iter(answers.iter().map(|it| (it.replicaset(), it.info.id)));
        reports.sort_by_key(|(_, report)| report.age);
        reports.retain(|(replicaset, report)| known.insert((*replicaset, Some(report.member))));
        answers.extend(reports.iter().filter_map(|(_, report)| Answer::of_report(report)));
        let mut status = Self::new(&answers);
        status.problems.splice(..0, failures.iter().map(ToString::to_string));
        Ok(status)
    }
}

//! `/status.json`: the replica set by the reports of its members. A peer that makes none is asked.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::{Value as Json, json};
use tokio::sync::Mutex;

use crate::actors::manager::DescribePeers;
use crate::actors::sharder::DescribeCluster;
use crate::client::{Remote, within};
use crate::config::Address;
use crate::node::Handle;
use crate::proto::msgpack::{self, Encode};
use crate::proto::status::{Status, cut_tuples};
use crate::proto::{self, Kind, reply};
use crate::replication::overview::{Answer, ReplicasetStatus};
use crate::replication::replicaset::LinkReport;
use crate::typed::Result;

/// However many pages are open, the peers are asked no more often than this.
const FRESHNESS: Duration = Duration::from_millis(900);
/// A peer that takes longer is shown as this node sees it.
const TIMEOUT: Duration = Duration::from_secs(1);
/// Tarantool logs each refusal.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct LastSurvey(Mutex<State>);

#[derive(Default)]
struct State {
    report: Option<(Instant, Result<Bytes>)>,
    /// The peers whose user may not call `box.info`.
    refusals: Vec<(Address, Instant)>,
}

impl LastSurvey {
    pub async fn report(&self, db: &Handle) -> Result<Bytes> {
        let mut state = self.0.lock().await;
        if let Some((_, report)) =
            state.report.as_ref().filter(|(made, _)| made.elapsed() < FRESHNESS)
        {
            return report.clone();
        }
        let report = state.survey(db).await;
        state.report = Some((Instant::now(), report.clone()));
        report
    }
}

impl State {
    async fn survey(&mut self, db: &Handle) -> Result<Bytes> {
        self.refusals.retain(|(_, since)| since.elapsed() < PAUSE_AFTER_REFUSAL);
        let reports = db.promptly(async { db.0.manager.send(DescribePeers).await.ok() }).await?;
        let reports = Vec::from_iter(reports.iter().filter_map(Answer::of_report));
        let is_silent =
            |link: &&LinkReport| reports.iter().all(|it| Some(it.info.uuid) != link.peer);
        let links = db.0.links.borrow().links.clone();
        let silent = Vec::from_iter(links.iter().filter(is_silent).map(|link| &link.address));
        let mut peers = db.0.config.borrow().replication.clone();
        peers.retain(|peer| silent.contains(&&peer.to_string()));
        peers.retain(|peer| self.refusals.iter().all(|(refusing, _)| refusing != peer));
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let asked = join_all(peers.iter().map(|peer| within(TIMEOUT, "asking", ask(peer))));
        let is_router = db.0.config.borrow().is_router;
        let cluster =
            async { if is_router { db.0.sharder.send(DescribeCluster).await.ok()? } else { None } };
        let (own, outcomes, mut cluster) = tokio::join!(db.inspect(), asked, cluster);
        let (own, spaces) = own?;
        let mut answers = vec![without_tuples(own)];
        for (peer, outcome) in peers.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => answers.push(answer),
                Err(error) if error.code.refuses_user() => {
                    self.refusals.push((peer, Instant::now()))
                }
                Err(_) => {}
            }
        }
        answers.extend(reports);
        let spaces = spaces
            .iter()
            .map(|space| json!({"name": space.name, "tuples": space.tuples, "bytes": space.bytes}));
        let mut info = json!(answers[0].info);
        if answers[0].info.sharding.is_some() {
            info["vshard"] = answers[0].vshard.clone();
        }
        let problems = cluster.iter_mut().flat_map(|cluster| &mut cluster.problems);
        problems.for_each(|text| *text = cut_tuples(text));
        let found = cluster.as_ref().map(|cluster| cluster.problems.clone());
        if found.as_ref().is_some_and(|found| !found.is_empty()) {
            // They say less of the same.
            answers[0].vshard = json!({"alerts": []});
        }
        let mut status = ReplicasetStatus::new(&answers);
        match found {
            Some(found) => status.problems.extend(found),
            None if is_router => status.problems.push("the storages have not answered yet".into()),
            None => {}
        }
        let spaces = Vec::from_iter(spaces.filter(|_| !db.0.config.borrow().only_routes));
        let report = json!({"time": time, "status": status, "info": info, "spaces": spaces, "cluster": cluster});
        Ok(report.to_string().into())
    }
}

async fn ask(peer: &Address) -> proto::Result<Answer> {
    let mut remote = Remote::logged_in(peer, TIMEOUT).await?;
    let reply = remote
        .ask(Kind::CALL, |out| proto::encode_call("box.info", Vec::new().array(0), out))
        .await?;
    let info = msgpack::items(reply::data_of(&reply.body)?).next().unwrap_or(msgpack::NIL);
    let (address, info) = (peer.endpoint.to_string(), Status::of_reply(proto::loosely(info)));
    Ok(without_tuples(Answer { address, info, vshard: Json::Null, age: None }))
}

/// These routes ask for no login. The alert of a transfer may quote tuples too.
fn without_tuples(mut answer: Answer) -> Answer {
    answer.info.hide_tuples();
    for alert in answer.vshard.get_mut("alerts").and_then(Json::as_array_mut).into_iter().flatten()
    {
        if let Some(Json::String(text)) = alert.get_mut(1) {
            *text = cut_tuples(text);
        }
    }
    answer
}

//! `/status.json`: the replica set as this node and the peers that it follows see it.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::{Value as Json, json};
use tokio::sync::Mutex;

use crate::client::{Remote, within};
use crate::config::Address;
use crate::node::Handle;
use crate::proto::msgpack::{self, Encode};
use crate::proto::{self, Kind, reply};
use crate::replication::overview::{Answer, ReplicasetStatus};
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
        let mut peers = db.0.config.borrow().replication.clone();
        peers.retain(|peer| self.refusals.iter().all(|(refusing, _)| refusing != peer));
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let asked = join_all(peers.iter().map(|peer| within(TIMEOUT, "asking", ask(peer))));
        let (own, outcomes) = tokio::join!(db.inspect(), asked);
        let (info, spaces) = own.map(|(info, spaces)| (without_tuples(info), spaces))?;

        let listen = info["listen"].as_str().or(info["listen"][0].as_str());
        let mut answers =
            vec![Answer { address: listen.unwrap_or("this node").into(), info: info.clone() }];
        for (peer, outcome) in peers.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => answers.push(answer),
                Err(error) if error.code.refuses_user() => {
                    self.refusals.push((peer, Instant::now()))
                }
                Err(_) => {}
            }
        }
        let spaces = spaces
            .iter()
            .map(|space| json!({"name": space.name, "tuples": space.tuples, "bytes": space.bytes}));
        let report = json!({"time": time, "status": ReplicasetStatus::new(&answers), "info": info, "spaces": Vec::from_iter(spaces)});
        Ok(report.to_string().into())
    }
}

async fn ask(peer: &Address) -> proto::Result<Answer> {
    let mut remote = Remote::logged_in(peer, TIMEOUT).await?;
    let reply = remote
        .ask(Kind::CALL, |out| proto::encode_call("box.info", Vec::new().array(0), out))
        .await?;
    let info = msgpack::items(reply::data_of(&reply.body)?).next().unwrap_or(msgpack::NIL);
    Ok(Answer { address: peer.endpoint.to_string(), info: without_tuples(proto::loosely(info)) })
}

/// The message of a link that a row has stopped may quote tuples, as may a transfer's alert, and these routes ask for no login.
fn without_tuples(mut value: Json) -> Json {
    let hide = |text: &mut Json| {
        if let Some((start, _)) = text.as_str().and_then(|text| text.split_once('[')) {
            *text = format!("{start}(hidden here)").into();
        }
    };
    if value["status"] == "stopped"
        && let Some(value) = value.get_mut("message")
    {
        hide(value);
    }
    let alerts = value.get_mut("alerts").and_then(Json::as_array_mut).into_iter().flatten();
    alerts.filter_map(|alert| alert.get_mut(1)).for_each(hide);
    match value {
        Json::Array(items) => items.into_iter().map(without_tuples).collect(),
        Json::Object(entries) => {
            entries.into_iter().map(|(key, value)| (key, without_tuples(value))).collect()
        }
        _ => value,
    }
}

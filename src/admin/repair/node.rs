//! What a repair asks of one node: by calls on lycosa, and by scripts on Tarantool.

use std::time::Duration;

use serde_json::json;

use crate::admin::{Session, Target};
use crate::diff;
use crate::proto::comparison::{self, Array, Difference, REPAIR, Repaired};
use crate::proto::msgpack::{EMPTY_ARRAY, Encode, encoded};
use crate::proto::status::{LinkStatus, Member, Status};
use crate::proto::{self, ForkPoint, InstanceUuid, Kind, Row, Vclock, encode_eval, reply};
use crate::typed::Result;

const POLL_PERIOD: Duration = Duration::from_millis(50);
const MAX_WAIT: Duration = Duration::from_secs(3);

/// One of the two nodes.
pub struct Node {
    session: Session,
    pub status: Status,
}

impl Node {
    pub async fn open(target: &Target) -> Result<Self> {
        let mut session = target.open().await?;
        let status = session.status().await.map_err(|error| error.within(&target.label))?;
        Ok(Self { session, status })
    }

    pub fn is_lycosa(&self) -> bool {
        self.status.package.0 == "lycosa"
    }

    pub async fn repair(&mut self, repair: comparison::Repair) -> proto::Result<()> {
        diff::call(&mut self.session.remote, REPAIR, &repair).await.map(drop)
    }

    /// Gives its background comparison a moment to see the repair, so that `lycosa status` is right afterwards.
    pub async fn wait_until_cleared(&mut self, peer: InstanceUuid) {
        let differs = |it: &Member| {
            it.uuid == peer && it.comparison.as_ref().is_some_and(|it| it.differences > 0)
        };
        let cleared = async {
            while self.session.status().await.is_ok_and(|it| it.replication.0.values().any(differs))
            {
                tokio::time::sleep(POLL_PERIOD).await;
            }
        };
        _ = tokio::time::timeout(MAX_WAIT, cleared).await;
    }

    /// Lets its links work again, whatever rows the two hold.
    pub async fn resume(&mut self) -> Result<()> {
        if self.is_lycosa() {
            let accept = [json!({"accept_divergence": true})];
            return self.session.call_json("box.ctl.resume", &accept).await.map(drop);
        }
        Ok(self.eval(include_str!("resume.lua"), EMPTY_ARRAY).await.map(drop)?)
    }

    /// A Tarantool can skip only its own LSNs, by writes that change nothing.
    pub async fn skip_to(&mut self, goal: &Vclock) -> proto::Result<()> {
        if self.is_lycosa() {
            return self.repair(comparison::Repair::Skip(goal.into())).await;
        }
        let own = self.status.id.map_or(0, |id| goal.get(id).0);
        let arguments: Vec<u8> = encoded(|out| out.array(1).uint(own));
        self.eval(include_str!("skip.lua"), &arguments).await.map(drop)
    }

    /// Gives each of its links with `other` that has diverged, and where if that is known.
    pub fn forks_with(&self, other: &Self) -> impl Iterator<Item = Option<ForkPoint>> {
        let member = self.status.replication.0.values().filter(|it| it.uuid == other.status.uuid);
        let links = member.flat_map(|member| member.upstream.iter().chain(&member.downstream));
        links.filter(|link| link.status == LinkStatus::Diverged).map(|link| link.position)
    }

    /// Changes the rows of a Tarantool master.
    pub async fn set_rows(&mut self, batch: &[Difference]) -> proto::Result<Vec<Repaired>> {
        let mut arguments = Vec::new();
        arguments.array(1).array(batch.len());
        for Difference { space, key, tuples } in batch {
            let [new, old] =
                tuples.each_ref().map(|tuple| tuple.as_ref().map_or(&[][..], Array::bytes));
            arguments.array(4).uint(space.0).str(key.bytes()).str(new).str(old);
        }
        let answer = self.eval(include_str!("set_rows.lua"), &arguments).await?;
        comparison::decode("the script", reply::data_of(&answer.body)?)
    }

    async fn eval(&mut self, script: &str, arguments: &[u8]) -> proto::Result<Row> {
        self.session.remote.ask(Kind::EVAL, |out| encode_eval(script, arguments, out)).await
    }
}

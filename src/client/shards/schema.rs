//! Bringing every replica set to the last change of the schema. Routers and masters both do this.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::{Cluster, Set, StorageCall};
use crate::proto::vshard::{Fault, SetId, Values};
use crate::proto::{Code, Detail, Error};
use crate::sharding::schema::journal::{Entry, SchemaState, foremost};
use crate::sharding::schema::{Description, Edit};

/// For a master to answer, or another to be elected.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A change may build an index over all that a replica set has.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(600);
/// A change, its reversion and a copy take one round each.
const MAX_ROUNDS: usize = 5;

pub type States = BTreeMap<SetId, SchemaState>;

pub fn state_request(with_description: bool) -> StorageCall {
    StorageCall::service("schema", &[with_description])
}

/// vshard's storages, and those of lycosa's first release, lack the function.
pub fn state_in(set: &SetId, reply: Result<Values, Fault>) -> Result<SchemaState, Fault> {
    match reply {
        Err(fault) if fault.is_plain() => Err(Code::UNSUPPORTED
            .error(format!(
                "Replica set {set} serves only vshard's own calls; upgrade it to this release of lycosa, or use vshard.router.callrw"
            ))
            .into()),
        reply => Ok(reply?.get(0, "a map")?),
    }
}

impl Set {
    pub async fn schema_state(&self, with_description: bool) -> Result<SchemaState, Fault> {
        let reply = self.call_master(&state_request(with_description), ANSWER_TIMEOUT).await;
        state_in(&self.id, reply.map(|(reply, _)| reply))
    }

    async fn entries_after(&self, number: u64) -> Result<Vec<Entry>, Fault> {
        let request = StorageCall::service("schema_entries", &[number]);
        Ok(self.call_master(&request, ANSWER_TIMEOUT).await?.0.get(0, "a list")?)
    }

    /// Has it log and make these changes. Gives false if it has another with one of their numbers.
    async fn make(&self, entries: &[Entry]) -> Result<bool, Fault> {
        let request = StorageCall::service("schema_make", &[entries]);
        Ok(self.call_master(&request, CHANGE_TIMEOUT).await?.0.get(0, "a boolean")?)
    }

    async fn copy_from(&self, source: &Self) -> Result<(), Fault> {
        let state = source.schema_state(true).await?;
        if state.is_at(state.logged()) {
            self.call_master(&StorageCall::service("schema_copy", &[state]), CHANGE_TIMEOUT)
                .await?;
        }
        Ok(())
    }

    async fn catch_up(
        &self,
        own: &SchemaState,
        (source, theirs): (&Self, &SchemaState),
    ) -> Result<(), Fault> {
        let entries = source.entries_after(own.logged()).await?;
        let has_gap = entries.first().is_some_and(|first| first.number > own.logged() + 1);
        if has_gap && own.progress.is_some() {
            let text = "it has missed changes that no other set keeps any more; take it out of sharding, or if it has no buckets, start it with empty directories";
            return Err(Code::UNSUPPORTED.error(text).into());
        }
        match has_gap || is_new(own, theirs) {
            true => self.copy_from(source).await,
            false => self.make(&entries).await.map(drop),
        }
    }
}

/// It lacks what was made before the first change through a router, which no entry has.
fn is_new(own: &SchemaState, foremost: &SchemaState) -> bool {
    own.progress.is_none() && !own.has_buckets && (foremost.has_buckets || foremost.logged() > 1)
}

fn unanswered(set: &SetId, fault: &Fault) -> Error {
    let error = fault.to_error();
    match error.code {
        Code::UNSUPPORTED => error,
        _ => Code::NO_CONNECTION
            .error(format!("the master of replica set {set} does not answer ({error})")),
    }
}

impl Cluster {
    /// Also gives why some master has not answered, if one has not.
    async fn schema_states(&self) -> (States, Option<Error>) {
        let (mut states, mut absence) = (States::new(), None);
        for (id, state) in
            self.for_each(None, |set| async move { set.schema_state(false).await }).await
        {
            match state {
                Ok(state) => _ = states.insert(id, state),
                Err(fault) => absence = Some(unanswered(&id, &fault)),
            }
        }
        (states, absence)
    }

    /// Returns once the masters that answer have all the changes that any of them has, with the result of
    /// [`schema_states`](Self::schema_states). `is_changing` says that a change is about to be made.
    pub async fn settle_schema(&self, is_changing: bool) -> Result<(States, Option<Error>), Error> {
        let mut trouble = None;
        for _ in 0..MAX_ROUNDS {
            let (states, absence) = self.schema_states().await;
            let Some((first, newest)) = foremost(&states) else { return Ok((states, absence)) };
            let (source, last) = (&*self.sets[first], newest.logged());
            let lags = |(_, state): &(_, &SchemaState)| {
                !state.is_at(last) || is_changing && is_new(state, newest)
            };
            if !states.iter().any(|it| lags(&it)) {
                return Ok((states, absence));
            }
            let failures = states.values().filter_map(|it| it.progress.as_ref());
            let failure = failures.filter(|it| it.logged == last).find_map(|it| it.failure.clone());
            let catch_up = |(id, state): (&SetId, &SchemaState)| {
                let (set, state) = (self.sets[id].clone(), state.clone());
                async move {
                    let caught_up = set.catch_up(&state, (source, newest)).await;
                    caught_up.err().map(|fault| (set.id.clone(), fault))
                }
            };
            let failed = match failure {
                Some(failure) => {
                    let revert = async {
                        let failed = source.entries_after(last - 1).await?;
                        source
                            .make(&Vec::from_iter(failed.first().map(|it| it.reversion(failure))))
                            .await
                    };
                    revert.await.err().map(|fault| (first.clone(), fault))
                }
                None => {
                    let all: Vec<_> = states.iter().filter(lags).map(catch_up).collect();
                    join_all(all).await.into_iter().flatten().next()
                }
            };
            trouble = failed.map(|(set, fault)| {
                let error = fault.to_error();
                error.code.error(format!(
                    "replica set {set} has not made change {last} of the schema: {error}"
                ))
            });
        }
        Err(trouble.unwrap_or_else(|| {
            Code::TRANSACTION_CONFLICT.error("other routers keep changing the schema; run it again")
        }))
    }

    /// Makes the change that `edits` gives for the schema as it is, on every replica set or on none.
    /// If its error is in doubt, the masters complete it by themselves.
    pub async fn change_schema(
        &self,
        edits: impl Fn(&Description) -> Result<Vec<Edit>, Error>,
    ) -> Result<(), Error> {
        let refused =
            |error: Error| error.code.error(format!("The schema is as it was, since {error}"));
        for _ in 0..MAX_ROUNDS {
            let (states, absence) = self.settle_schema(true).await.map_err(refused)?;
            absence.map_or(Ok(()), |absence| Err(refused(absence)))?;
            let Some((first, _)) = foremost(&states) else { break };
            let set = &self.sets[first];
            let state =
                set.schema_state(true).await.map_err(|fault| refused(unanswered(first, &fault)))?;
            if !state.is_at(states[first].logged()) || state.logged() != states[first].logged() {
                continue;
            }
            let edits = edits(state.description.as_ref().unwrap_or(&Description::default()))?;
            if edits.is_empty() {
                return Ok(());
            }
            let entry =
                Entry { number: state.logged() + 1, id: fastrand::u64(..), edits, reverts: None };
            match set.make(std::slice::from_ref(&entry)).await {
                Ok(false) => continue,
                Err(fault) if fault.is_undelivered() => {
                    return Err(refused(unanswered(first, &fault)));
                }
                _ => return self.complete(&entry).await,
            }
        }
        Err(refused(
            Code::TRANSACTION_CONFLICT.error("other routers keep changing it; run it again"),
        ))
    }

    async fn complete(&self, entry: &Entry) -> Result<(), Error> {
        let in_doubt = |error: Error| {
            let text = format!(
                "The change may have reached some replica sets, and the others then get it as soon as they can: {error}"
            );
            error.code.error(text).with(Detail::InDoubt)
        };
        let (states, absence) = self.settle_schema(false).await.map_err(in_doubt)?;
        let mut later = Vec::new();
        if let Some((first, _)) = foremost(&states) {
            let entries = self.sets[first].entries_after(entry.number - 1).await;
            later = entries.map_err(|fault| in_doubt(unanswered(first, &fault)))?;
        }
        match (later.get(1).and_then(|next| next.reverts.as_ref()), absence) {
            (Some(failure), _) if later[0].id == entry.id => Err(failure.to_error()),
            (_, Some(absence)) => Err(in_doubt(absence)),
            _ if later.first().is_some_and(|found| found.id == entry.id) => Ok(()),
            _ => Err(Code::TRANSACTION_CONFLICT.error(
                "The schema is as it was, since a master has changed meanwhile; run it again",
            )),
        }
    }
}

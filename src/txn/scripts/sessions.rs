//! What a connection may have to wait for: the verdict of its triggers, and a call that has one of its streams.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;

use super::{Notice, Recipient, SessionEvent, Task};
use crate::proto::{Result, StreamId};
use crate::storage::schema::Account;
use crate::txn::data::Data;
use crate::txn::streams::Stream;
use crate::txn::{Caller, Client, Effect, SessionId};

/// An entry goes when its connection does.
#[derive(Default)]
pub struct ScriptedSessions(HashMap<SessionId, Scripted>);

#[derive(Default)]
struct Scripted {
    admission: Option<Poll<Result<()>>>,
    login: Option<Poll<Result<()>>>,
    /// The calls that had these streams have ended.
    returned: Vec<(StreamId, Option<Stream>)>,
}

impl ScriptedSessions {
    pub fn awaits_verdict(&self, session: SessionId) -> bool {
        let is_awaited = |verdict: &Option<Poll<_>>| verdict.as_ref().is_some_and(Poll::is_pending);
        self.0.get(&session).is_some_and(|it| is_awaited(&it.admission) || is_awaited(&it.login))
    }

    pub fn has_returned(&self, session: SessionId, stream: StreamId) -> bool {
        self.0.get(&session).is_some_and(|it| it.returned.iter().any(|(id, _)| *id == stream))
    }

    pub(in crate::txn) fn lend(
        &mut self,
        caller: &mut Caller,
        id: StreamId,
    ) -> (StreamId, Option<Stream>) {
        self.0.entry(caller.session).or_default();
        (id, caller.streams.lend(id))
    }

    pub(super) fn give_back(&mut self, session: SessionId, stream: (StreamId, Option<Stream>)) {
        if let Some(scripted) = self.0.get_mut(&session) {
            scripted.returned.push(stream);
        }
    }

    pub fn reclaim(&mut self, caller: &mut Caller) {
        for (id, stream) in
            self.0.get_mut(&caller.session).into_iter().flat_map(|it| it.returned.drain(..))
        {
            caller.streams.take_back(id, stream);
        }
    }
}

impl Data {
    /// Tells whether the `on_connect` triggers let the client in. The first call starts them.
    pub(in crate::txn) fn admit(&mut self, client: &Arc<Client>) -> Poll<Result<()>> {
        if let Some(verdict) =
            self.scripted.0.get(&client.session).and_then(|it| it.admission.clone())
        {
            return verdict;
        }
        let scripts = self.scripts.get().filter(|it| it.has_trigger(SessionEvent::Connect));
        let Some(scripts) = scripts.filter(|_| !client.is_operator) else {
            return Poll::Ready(Ok(()));
        };
        self.scripted.0.entry(client.session).or_default().admission = Some(Poll::Pending);
        let task = Task::for_recipient(Recipient::Verdict(client.session, SessionEvent::Connect));
        scripts.notify(Notice::Connected(client.clone(), task));
        Poll::Pending
    }

    /// This is like [`admit`](Self::admit), for the `on_auth` triggers. Each login is asked about anew.
    pub(in crate::txn) fn review_login(
        &mut self,
        caller: &Caller,
        name: &str,
        outcome: &Result<Account>,
    ) -> Poll<Result<()>> {
        if let Some(verdict) =
            self.scripted.0.get_mut(&caller.session).and_then(|it| it.login.take())
        {
            return verdict;
        }
        let Some(scripts) = self.scripts.get().filter(|it| it.has_trigger(SessionEvent::Login))
        else {
            return Poll::Ready(Ok(()));
        };
        self.scripted.0.entry(caller.session).or_default().login = Some(Poll::Pending);
        scripts.notify(Notice::Login {
            client: caller.client.clone(),
            account: *outcome.as_ref().unwrap_or(&caller.account),
            name: name.into(),
            is_accepted: outcome.is_ok(),
            task: Task::for_recipient(Recipient::Verdict(caller.session, SessionEvent::Login)),
        });
        Poll::Pending
    }

    pub(super) fn give_verdict(
        &mut self,
        session: SessionId,
        event: SessionEvent,
        verdict: Result<()>,
    ) {
        let Some(scripted) = self.scripted.0.get_mut(&session) else { return };
        if event == SessionEvent::Login {
            scripted.login = Some(Poll::Ready(verdict));
            return;
        }
        self.effects.extend(verdict.clone().err().map(|refusal| Effect::Expel(session, refusal)));
        scripted.admission = Some(Poll::Ready(verdict));
    }

    pub(in crate::txn) fn disconnect(&mut self, client: Arc<Client>, account: Account) {
        self.scripted.0.remove(&client.session);
        self.scripts.notify(|| Notice::Disconnected(client, account));
    }
}

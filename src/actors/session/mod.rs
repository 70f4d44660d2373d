//! A Session is one client connection. Sessions run on the I/O threads, or without any on the Store's.

pub mod descriptors;
pub mod unauthenticated;

use std::sync::Arc;
use std::{io, mem, task};

use actix::prelude::*;
use tokio::sync::watch;
use tracing::{debug, warn};

use super::io_threads::{IoThreads, Seat};
use super::listener::Listeners;
use super::messages::{Connection, Watching};
use super::published::Published;
use super::shell::{Pump, Shell, handles_input};
use super::sockets;
use super::store::Store;
use crate::client::socket::Socket;
use crate::machine::Driver;
use crate::proto::Salt;
use crate::replication::replicaset;
use crate::session::{BALLOT, Effect, Handover, Input, SessionCore};
use crate::storage::schema::Account;
use crate::txn::{self, Caller, Client, Environment, Events, SessionId, Standing};
use unauthenticated::Unauthenticated;

/// What each session of a node is given.
#[derive(Clone)]
pub struct Handles {
    pub node: Arc<Published>,
    pub store: Addr<Store>,
    pub manager: Recipient<replicaset::Input>,
    /// This turns true when the node stops. Each session and each listener holds a receiver.
    pub stop: watch::Sender<bool>,
    pub listeners: Listeners,
    pub io_threads: IoThreads,
}

pub struct Session {
    client: Arc<Client>,
    driver: Driver<SessionCore>,
    handles: Handles,
    login_watch: Option<SpawnHandle>,
    awaits_ballots: bool,
    _seat: Seat,
    /// This turns true when the node stops, which then waits for every session to drop it. It is lent to the
    /// future that waits for it.
    stop: Option<watch::Receiver<bool>>,
    /// This is `None` once the user has logged in. It is last, so that whoever waits for it finds the rest gone.
    unauthenticated: Option<Unauthenticated>,
}

impl Session {
    /// A session without `unauthenticated` is the operator's. With an `account`, it begins as that user.
    pub fn new(
        handles: Handles,
        (socket, seat): (Socket, Seat),
        peer: String,
        (unauthenticated, account): (Option<Unauthenticated>, Option<Account>),
        stop: watch::Receiver<bool>,
    ) -> io::Result<Self> {
        let (id, mut salt) = (SessionId::next(), Salt([0; 32]));
        getrandom::fill(&mut salt.0).map_err(|error| io::Error::other(error.to_string()))?;
        let client = Client { session: id, address: peer, is_operator: unauthenticated.is_none() };
        let (mut caller, store) = (Caller::new(client, salt), handles.store.clone());
        caller.account = account.unwrap_or(caller.account);
        let client = caller.client.clone();
        caller.on_end = Some(Box::new(move |input| store.do_send(input)));
        let mut core = SessionCore::new(handles.node.instance(), sockets::accepted(socket), caller);
        core.is_on_io_thread = seat.is_on_io_thread();
        let driver = Driver::new(core, handles.node.clone());
        Ok(Self {
            client,
            driver,
            handles,
            login_watch: None,
            awaits_ballots: false,
            _seat: seat,
            stop: Some(stop),
            unauthenticated,
        })
    }

    /// The Store announces every other value. The receivers are passed on from one wait to the next, so that no change falls in between.
    fn await_ballots(
        mut sources: (watch::Receiver<Events>, watch::Receiver<Standing>),
        ctx: &mut Context<Self>,
    ) {
        let changed = async move {
            tokio::select! {
                changed = sources.0.changed() => changed,
                changed = sources.1.changed() => changed,
            }
            .map(|()| sources)
        };
        ctx.spawn(fut::wrap_future::<_, Self>(changed).map(|sources, _, ctx| {
            if let Ok(sources) = sources {
                ctx.address().do_send(Input::EventsChanged);
                Self::await_ballots(sources, ctx);
            }
        }));
    }

    /// Closes the connection if it has no rights when its time is up, or when another needs its place.
    fn await_login(&mut self, ctx: &mut Context<Self>) {
        let Some(unauthenticated) = &self.unauthenticated else { return };
        let Handles { node, store, .. } = self.handles.clone();
        let decision = unauthenticated.decision(node, store).into_actor(self);
        self.login_watch = Some(ctx.spawn(decision.map(|decision, session, ctx| match decision {
            _ if session.unauthenticated.is_none() => {}
            Some(reason) => {
                // The reason goes out only if the socket takes it at once.
                session.driver.core.expel(&reason);
                let task = &mut task::Context::from_waker(task::Waker::noop());
                sockets::exchange(&mut session.driver.core.wire, task);
                session.driver.core.wire.socket = None;
                ctx.stop();
            }
            None => {
                // It is looked at again later, since `guest` may lose its rights.
                session.unauthenticated =
                    Some(Unauthenticated::with_rights(session.handles.node.instance()));
                session.await_login(ctx);
            }
        })));
    }

    fn hand_over(&self, mut handover: Box<Handover>) {
        match sockets::detach(&mut handover.wire).map(descriptors::has_room_for_relay) {
            Ok(true) => self.handles.manager.do_send(replicaset::Input::Handover(handover)),
            Ok(false) => warn!(
                peer = handover.address,
                "cannot serve a replica: too few descriptors are left; raise the open file limit"
            ),
            Err(error) => debug!(peer = handover.address, "a connection broke: {error}"),
        }
    }
}

impl Actor for Session {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let Handles { node, store, .. } = &self.handles;
        node.resources.meters.connections.add(1);
        store.do_send(Connection(self.client.session, Some(ctx.address().recipient())));
        store.do_send(txn::Input::Connected(self.client.clone()));
        let mut stop = self.stop.take().expect("an actor starts once");
        let stopping = async move {
            _ = stop.wait_for(|stop| *stop).await;
            stop
        };
        ctx.spawn(stopping.into_actor(self).map(|stop, session, ctx| {
            session.stop = Some(stop);
            ctx.address().do_send(Input::Stop);
        }));
        self.await_login(ctx);
        ctx.spawn(Pump::default());
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.handles.node.resources.meters.connections.subtract(1);
        let (id, store) = (self.client.session, &self.handles.store);
        self.driver
            .core
            .watched_keys()
            .for_each(|key| store.do_send(Watching(id, key.clone(), false)));
        store.do_send(Connection(id, None));
    }
}

handles_input!(Session, Input);

impl Shell for Session {
    type Core = SessionCore;

    fn parts(&mut self) -> (&mut Driver<SessionCore>, &Addr<Store>) {
        (&mut self.driver, &self.handles.store)
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Spoke { is_peer } => {
                if let Some(unauthenticated) = &self.unauthenticated {
                    unauthenticated.note_request(is_peer);
                }
            }
            Effect::LoggedIn => {
                self.unauthenticated = None;
                if let Some(login_watch) = self.login_watch.take() {
                    ctx.cancel_future(login_watch);
                }
            }
            Effect::Watching(key, is_watching) => {
                let Handles { node, store, .. } = &self.handles;
                if key == BALLOT && !mem::replace(&mut self.awaits_ballots, true) {
                    Self::await_ballots((node.events.clone(), node.standing.clone()), ctx);
                }
                store.do_send(Watching(self.client.session, key, is_watching));
            }
            Effect::Yield => {
                let session = ctx.address();
                // It needs a task of its own, since a yield ends early if anything else wakes its task.
                actix_rt::spawn(async move {
                    tokio::task::yield_now().await;
                    session.do_send(Input::NextTurn);
                });
            }
            Effect::End(handover) => {
                if let Some(handover) = handover {
                    self.hand_over(handover);
                }
                ctx.stop();
            }
        }
    }
}

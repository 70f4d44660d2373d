//! One run of a node. It routes each effect as the actors do, and shows the [`Checks`] what passes.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::agenda::{Agenda, Event, MICROSECOND, MILLISECOND, SECOND};
use super::checks::Checks;
use super::environment::Surroundings;
use super::network::Network;
use super::scenario::Host;
use super::shell::{Actor, Alarm, Mailbox, RunQueue, Shell, Task};
use crate::durability::checkpoints::{self, CheckpointerCore};
use crate::durability::log::{self, LogCore};
use crate::machine::{CallToken, Effect, ReplyToken, StateMachine, Wire};
use crate::proto::reply::Reply;
use crate::proto::status::Status;
use crate::proto::{InstanceUuid, Result, Salt};
use crate::replication::downstream::{self, Downstream};
use crate::replication::links::LinkId;
use crate::replication::replicaset::{self, Lifecycle, ReplicaSet};
use crate::replication::upstream::{self, Upstream};
use crate::session::{self, SessionCore};
use crate::storage::Database;
use crate::storage::disk::simulated::Simulated;
use crate::txn::{
    self, Answer, Answered, Applied, Arrivals, Call, Caller, Environment, Question, SessionId,
    StoreCore, Token,
};

const MEMORY: usize = 1 << 30;

/// What a process can reach.
pub struct Outside<'a> {
    pub agenda: &'a mut Agenda,
    pub network: &'a mut Network,
    pub checks: &'a mut Checks,
}

pub enum Exit {
    /// It was asked to stop.
    Stopped,
    Failed(String),
}

enum StoreMessage {
    Input(txn::Input),
    Ask(Question, ReplyToken<Result<Answer>>),
    Apply(Arrivals, Box<dyn Fn(Applied) + Send>),
}

pub struct Process {
    pub env: Arc<Surroundings>,
    pub exit: Option<Exit>,
    pub is_stopping: bool,
    /// The process dies at the moment when its disk halts, in the middle of whatever it is writing.
    pub is_doomed: bool,
    host: Host,
    number: u32,
    disk: Simulated,
    queue: RunQueue,
    store: StoreCore,
    store_mailbox: Mailbox<StoreMessage>,
    store_alarm: Alarm,
    questions: BTreeMap<u64, ReplyToken<Result<Answer>>>,
    arrivals: BTreeMap<u64, Box<dyn Fn(Applied) + Send>>,
    /// This numbers tokens and sessions.
    serial: u64,
    wal: Shell<LogCore>,
    checkpointer: Shell<CheckpointerCore>,
    manager: Shell<ReplicaSet>,
    appliers: BTreeMap<LinkId, Shell<Upstream>>,
    relays: BTreeMap<InstanceUuid, Shell<Downstream>>,
    sessions: BTreeMap<SessionId, Shell<SessionCore>>,
}

fn has_io_threads(env: &dyn Environment) -> bool {
    env.config().io_threads_on(1) > 0
}

impl Process {
    pub fn start(
        (host, number): (Host, u32),
        env: Arc<Surroundings>,
        disk: Simulated,
        queue: &RunQueue,
    ) -> Self {
        let (task, wal_disk) = (|actor| Task { host, process: number, actor }, disk.clone());
        let log = LogCore::new(Box::new(move |_| Ok(Box::new(wal_disk.clone()))));
        let (checkpointer, manager) = (Default::default(), ReplicaSet::new(&*env, vec![], MEMORY));
        let audience =
            if has_io_threads(&*env) { txn::Audience::Sessions } else { txn::Audience::Nobody };
        Self {
            store: StoreCore::new(env.clone(), audience),
            store_mailbox: Mailbox::new(task(Actor::Store), queue),
            store_alarm: Alarm::default(),
            wal: Shell::start(log, env.clone(), task(Actor::WalWriter), queue),
            checkpointer: Shell::start(checkpointer, env.clone(), task(Actor::Checkpointer), queue),
            manager: Shell::start(manager, env.clone(), task(Actor::Manager), queue),
            questions: BTreeMap::new(),
            arrivals: BTreeMap::new(),
            appliers: BTreeMap::new(),
            relays: BTreeMap::new(),
            sessions: BTreeMap::new(),
            serial: 0,
            exit: None,
            is_stopping: false,
            is_doomed: false,
            queue: queue.clone(),
            env,
            host,
            number,
            disk,
        }
    }

    pub fn task(&self, actor: Actor) -> Task {
        Task { host: self.host, process: self.number, actor }
    }

    pub fn is_dead(&self) -> bool {
        self.is_doomed && self.disk.has_struck()
    }

    pub fn status(&self) -> Status {
        self.manager.driver.core.status(self.store.status(), &*self.env)
    }

    pub fn database(&self) -> Option<&Database> {
        self.store.database()
    }

    pub fn has_work_for_the_log(&self) -> bool {
        !self.wal.mailbox.is_empty()
    }

    pub fn tell_store(&self, input: txn::Input) {
        self.store_mailbox.send(StoreMessage::Input(input));
    }

    /// Clients are operators, so that they need no login.
    pub fn accept(&mut self, wire: Wire, peer: Host) {
        self.serial += 1;
        let id = SessionId(self.serial);
        let client = txn::Client {
            session: id,
            address: peer.to_string(),
            is_operator: peer == Host::CLIENTS,
        };
        let mut core =
            SessionCore::new(self.env.instance(), wire, Caller::new(client, Salt([7; 32])));
        core.is_on_io_thread = has_io_threads(&*self.env);
        self.sessions.insert(id, self.spawn(core, Actor::Session(id)));
    }

    /// Begins to stop in order, as on SIGTERM.
    pub fn stop(&mut self, agenda: &mut Agenda) {
        self.is_stopping = true;
        self.env.resources().cancel.store(true, Ordering::Relaxed);
        for session in self.sessions.values() {
            session.mailbox.send(session::Input::Stop);
        }
        agenda.after(MILLISECOND..3 * SECOND, Event::ClientsGone(self.host));
    }

    pub fn stop_manager(&self) {
        self.manager.mailbox.send(replicaset::Input::Stop);
    }

    fn spawn<M: StateMachine>(&self, core: M, actor: Actor) -> Shell<M> {
        Shell::start(core, self.env.clone(), self.task(actor), &self.queue)
    }

    fn wake_relays(&self) {
        for relay in self.relays.values() {
            relay.mailbox.waker.wake_by_ref();
        }
    }

    /// Runs one actor until it waits.
    pub fn run(&mut self, actor: Actor, outside: &mut Outside) {
        match actor {
            Actor::Store => self.run_store(outside),
            Actor::WalWriter => self.pump(actor, outside, |it| Some(&mut it.wal), Self::for_wal),
            Actor::Manager => {
                self.pump(actor, outside, |it| Some(&mut it.manager), Self::for_manager)
            }
            Actor::Checkpointer => self.pump(
                actor,
                outside,
                |it| Some(&mut it.checkpointer),
                |it, retained, _| it.manager.mailbox.send(replicaset::Input::Retained(retained)),
            ),
            Actor::Applier(link) => self.pump(
                actor,
                outside,
                |it| it.appliers.get_mut(&link),
                |it, effect, _| it.for_applier(link, effect),
            ),
            Actor::Relay(peer) => self.pump(
                actor,
                outside,
                |it| it.relays.get_mut(&peer),
                |it, effect, outside| it.for_relay(peer, effect, outside),
            ),
            Actor::Session(id) => self.pump(
                actor,
                outside,
                |it| it.sessions.get_mut(&id),
                |it, effect, _| it.for_session(id, effect),
            ),
            Actor::Client(_) => unreachable!("clients have a host of their own"),
        }
    }

    fn pump<M: StateMachine>(
        &mut self,
        actor: Actor,
        outside: &mut Outside,
        shell: impl Fn(&mut Self) -> Option<&mut Shell<M>>,
        carry_out: impl Fn(&mut Self, M::Effect, &mut Outside),
    ) {
        while shell(self).is_some_and(|it| it.step(outside.network, outside.agenda)) {
            while let Some(effect) = shell(self).and_then(|it| it.driver.next_effect()) {
                if self.is_dead() {
                    return;
                }
                match effect {
                    Effect::Store(input) => {
                        outside.checks.store_is_told(self.host, &input);
                        self.tell_store(input);
                    }
                    Effect::Ask(question, token) => {
                        outside.checks.store_is_asked(self.host, &question, &*self.env);
                        self.store_mailbox.send(StoreMessage::Ask(question, token));
                    }
                    Effect::Apply(rows, note) => {
                        self.store_mailbox.send(StoreMessage::Apply(rows, note))
                    }
                    Effect::Work(job) => {
                        let event = Event::Work(self.task(actor), job);
                        outside.agenda.after(50 * MICROSECOND..300 * MILLISECOND, event);
                    }
                    Effect::Run(job) => job(&*self.env),
                    Effect::Own(effect) => carry_out(self, effect, outside),
                }
            }
        }
    }

    fn for_wal(&mut self, effect: log::Effect, outside: &mut Outside) {
        match effect {
            log::Effect::Publish(position) => {
                outside.checks.logged(self.host, &position.vclock);
                self.env.position.set(*position);
                self.wake_relays();
            }
            log::Effect::Checkpointer(input) => self.checkpointer.mailbox.send(input),
        }
    }

    fn for_manager(&mut self, effect: replicaset::Effect, _: &mut Outside) {
        use replicaset::Effect::*;
        match effect {
            PublishConfig(config) => {
                self.env.config.set(config);
                self.wake_relays();
            }
            PublishStanding(standing) => {
                self.env.standing.set(*standing);
                self.wake_relays();
            }
            PublishReport(_) | Lifecycle(self::Lifecycle::Loaded(Ok(()))) => {}
            StartApplier(link, core) => {
                self.appliers.insert(link, self.spawn(*core, Actor::Applier(link)));
            }
            Applier(link, input) => {
                if let Some(applier) = self.appliers.get(&link) {
                    applier.mailbox.send(input);
                }
            }
            StartRelay(peer, core) => {
                self.relays.insert(peer, self.spawn(*core, Actor::Relay(peer)));
            }
            Relay(peer, input) => {
                if let Some(relay) = self.relays.get(&peer) {
                    relay.mailbox.send(input);
                }
            }
            ForgetRelay(peer) => _ = self.relays.remove(&peer),
            Log(input) => self.wal.mailbox.send(input),
            Checkpointer(input) => self.checkpointer.mailbox.send(input),
            Lifecycle(self::Lifecycle::Stopped(Ok(()))) => self.exit = Some(Exit::Stopped),
            Lifecycle(self::Lifecycle::Loaded(Err(_))) if self.is_stopping => {}
            Lifecycle(self::Lifecycle::Loaded(Err(failure))) => {
                self.exit = Some(Exit::Failed(failure.to_string()))
            }
            Lifecycle(
                self::Lifecycle::Broken(failure) | self::Lifecycle::Stopped(Err(failure)),
            ) => self.exit = Some(Exit::Failed(failure.to_string())),
        }
    }

    fn for_applier(&mut self, link: LinkId, effect: upstream::Effect) {
        match effect {
            upstream::Effect::Report(link, event) => {
                self.manager.mailbox.send(replicaset::Input::Upstream(link, event))
            }
            upstream::Effect::Closed => _ = self.appliers.remove(&link),
        }
    }

    fn for_relay(&mut self, peer: InstanceUuid, effect: downstream::Effect, outside: &mut Outside) {
        match effect {
            downstream::Effect::Report(_, event) => {
                if let downstream::Event::Ended(outcome) = &*event {
                    outside.checks.relay_ended(self.host, peer, outcome.as_ref().err());
                    self.relays.remove(&peer);
                }
                self.manager.mailbox.send(replicaset::Input::Downstream(peer, event));
            }
            downstream::Effect::Checkpointer(input) => self.checkpointer.mailbox.send(input),
            downstream::Effect::Defer(_) => {}
            downstream::Effect::Acknowledged(_) => {
                outside.checks.is_followed(self.host, peer, outside.agenda.now())
            }
        }
    }

    fn for_session(&mut self, id: SessionId, effect: session::Effect) {
        assert!(!matches!(effect, session::Effect::Yield), "no read takes simulated time");
        if let session::Effect::End(handover) = effect {
            self.sessions.remove(&id);
            if let Some(handover) = handover {
                self.manager.mailbox.send(replicaset::Input::Handover(handover));
            }
        }
    }

    fn run_store(&mut self, outside: &mut Outside) {
        let (now, mut has_batches) = (outside.agenda.now(), false);
        while let Some(message) = self.store_mailbox.receive() {
            self.serial += 1;
            let input = match message {
                StoreMessage::Input(input) => input,
                StoreMessage::Ask(question, token) => {
                    self.questions.insert(self.serial, token);
                    txn::Input::Ask(Token(self.serial), question)
                }
                StoreMessage::Apply(rows, note) => {
                    self.arrivals.insert(self.serial, note);
                    txn::Input::Apply(Token(self.serial), rows)
                }
            };
            has_batches = matches!(input, txn::Input::Execute(_));
            self.store.handle(input);
            if !has_batches {
                self.work_store(outside);
            }
        }
        if has_batches {
            self.work_store(outside);
        }
        if self.store.next_wakeup().is_some_and(|wakeup| wakeup <= now) {
            self.store.handle(txn::Input::Timer);
            self.work_store(outside);
        }
        let wakeup = self.store.next_wakeup().map(|wakeup| wakeup.max(now + MILLISECOND));
        self.store_alarm.set(wakeup, self.task(Actor::Store), outside.agenda);
    }

    fn work_store(&mut self, outside: &mut Outside) {
        let mut effects = Vec::new();
        loop {
            self.store.take_effects(&mut effects);
            for effect in mem::take(&mut effects) {
                self.for_store(effect, outside);
            }
            if !self.store.work() {
                return;
            }
        }
    }

    fn for_store(&mut self, effect: txn::Effect, outside: &mut Outside) {
        use txn::Effect::*;
        match effect {
            Append(append) => {
                outside.checks.appending(self.host, &append.rows);
                self.wal.mailbox.send(log::Input::Append(append));
            }
            Rotate => self.wal.mailbox.send(log::Input::Rotate),
            RolledBack => {
                // A write that crosses one of these later would be put in the wrong order.
                let is_stale = self.store.database().is_some_and(Database::remembers_undone_write);
                assert!(!is_stale, "{} has the version of a write that it has undone", self.host);
                self.wal.mailbox.send(log::Input::RolledBack)
            }
            Executed(it) => self.tell_session(it.caller.session, session::Input::Executed(it)),
            Answered(id, answered) => self.tell_session(id, session::Input::Answered(answered)),
            Expel(..) | Broadcast(_) => unreachable!("no simulated node runs Lua"),
            Forward(id, reply, call) => self.forward(id, reply, *call),
            Reply(token, answer) => {
                self.questions.remove(&token.0).expect("each is answered once").deliver(answer)
            }
            Applied(token, outcome) => {
                if let Some(note) = self.arrivals.get(&token.0) {
                    note(outcome.map_or_else(self::Applied::Failed, self::Applied::Written));
                }
            }
            Release(token) => self.arrivals.remove(&token.0).expect("each is released once")(
                self::Applied::Released,
            ),
            PublishEvents(events) => {
                self.env.events.set(*events);
                self.wake_relays();
            }
            PublishRaftState(state) => {
                let database = self.store.database().expect("only a loaded node has a Raft state");
                outside.checks.announced(self.host, &state.announcement, database);
                self.env.raft_state.set(*state);
                self.wake_relays();
            }
            MembershipChanged(members) => {
                outside.checks.committed_members(&members);
                self.manager.mailbox.send(replicaset::Input::MembershipChanged(members));
            }
            Build(mut build) => self.start_worker("an index build", outside, || {
                build.run();
                txn::Input::Built(build)
            }),
            Scan(scan, mut executed) => self.start_worker("a long read", outside, || {
                scan.run(&mut executed);
                txn::Input::Scanned(executed)
            }),
            Doubt(doubts) => outside.checks.doubted(self.host, &doubts),
            Yield => self.tell_store(txn::Input::NextTurn),
            LogStalled(Some(_)) => outside.checks.count("a stalled log"),
            // Slabs belong to the real process, so compacting them would make one run depend on others.
            Evacuate(_) | Free(_) | LogStalled(None) | PublishBuckets(_) | Finished(..) => {}
        }
    }

    fn start_worker(
        &self,
        what: &'static str,
        outside: &mut Outside,
        work: impl FnOnce() -> txn::Input + Send + 'static,
    ) {
        outside.checks.count(what);
        let store = self.store_mailbox.clone();
        let job = Box::new(move |_: &dyn Environment| store.send(StoreMessage::Input(work())));
        outside.agenda.after(MILLISECOND..SECOND, Event::Work(self.task(Actor::Store), job));
    }

    fn tell_session(&self, id: SessionId, input: session::Input) {
        if let Some(session) = self.sessions.get(&id) {
            session.mailbox.send(input);
        }
    }

    fn forward(&self, id: SessionId, reply: Reply, call: Call) {
        let session = self.sessions.get(&id).map(|session| session.mailbox.clone());
        let token = CallToken::new(move |outcome| {
            if let Some(session) = session {
                let values = outcome.as_ref().map(Option::as_deref);
                session.send(session::Input::Answered(Answered::to_call(reply, values)));
            }
        });
        match call {
            Call::Manager(call) => self.manager.mailbox.send(replicaset::Input::Call(call, token)),
            Call::Snapshot => self.checkpointer.mailbox.send(checkpoints::Input::Checkpoint(token)),
            Call::ChangeRole(change) => {
                let token = ReplyToken::new(|it: Result<_>| token.deliver(it.map(|_| None)));
                self.store_mailbox.send(StoreMessage::Ask(Question::ChangeRole(change), token));
            }
            Call::Linearize => unreachable!("no simulated node runs Lua"),
            Call::Comparison(_) => unreachable!("the simulator compares the data itself"),
            Call::Vshard { .. } | Call::Router(_) => unreachable!("no simulated node is sharded"),
        }
    }
}

//! The entry points of the core, and the queues of work that waits.
//!
//! Listeners, timers and, without I/O threads, Sessions share the Store's thread, and run only when its event loop polls. So the
//! core works for clients and for the host in turns. What is left at the end of one waits for the next, while
//! every other input, such as an acknowledgement or a vote, is handled as it comes.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{iter, mem};

use super::commits::Waiter;
use super::data::Data;
use super::input::Suspension;
use super::reads::Reader;
use super::scripts::{self, LazyScripts, Notice};
use super::{
    Arrivals, Audience, Effect, Environment, Execute, Input, Job, Question, ScriptRequest, Token,
};
use super::{requests, stopping};
use crate::proto::{Code, Detail, Error};
use crate::storage::Requester;

/// How long a client's requests wait for a loading node before they are refused. Most starts are
/// shorter, and a client that connects during one need not notice.
const LOADING_GRACE: Duration = Duration::from_secs(3);
/// A turn is longer than a full batch of simple requests takes, and far shorter than any timeout.
const TURN: Duration = Duration::from_millis(10);
/// While a write to the log is under way, a turn ends after about as long as that takes, so that its replies go
/// out between two batches. Otherwise the clients fall into step, and the Store idles while all of them wait.
const SHORT_TURN: Duration = Duration::from_micros(150);
/// Batches are run as one while they have no more than so many requests in all, which is about a short turn.
const MAX_REQUESTS_TOGETHER: usize = 64;

pub struct StoreCore {
    pub(super) env: Arc<dyn Environment>,
    /// This is `None` while the node loads.
    pub(super) data: Option<Data>,
    /// These hold the effects and the audience until there is data, which then takes them over.
    early_effects: Vec<Effect>,
    audience: Audience,
    pub scripts: Rc<LazyScripts>,
    queues: Queues,
    turn: Turn,
    is_draining: bool,
}

#[derive(Default)]
struct Queues {
    /// Batches that have not been looked at. A session has at most one batch in all queues.
    arrived: VecDeque<Execute>,
    /// Batches that wait for the data or for room, and since when.
    parked: VecDeque<(Instant, Execute)>,
    /// The host's transactions. Its handle bounds them.
    jobs: VecDeque<(Token, Job)>,
    /// Batches and jobs whose next statement has been suspended.
    suspended: Vec<Execute>,
    suspended_jobs: Vec<(Token, Job)>,
    /// The peers' rows. Their credits bound them.
    rows: VecDeque<(Token, Arrivals)>,
}

#[derive(Default)]
struct Turn {
    /// The time spent since the event loop was last known to have polled.
    spent: Duration,
    is_over: bool,
    is_next_requested: bool,
    /// Counts the pieces of work, so that the queues are served in rotation and none starves.
    served: usize,
}

impl StoreCore {
    pub fn new(env: Arc<dyn Environment>, audience: Audience) -> Self {
        let (early_effects, scripts, queues, turn) = Default::default();
        Self { env, data: None, early_effects, audience, scripts, queues, turn, is_draining: false }
    }

    pub fn handle(&mut self, input: Input) {
        match input {
            Input::Execute(batch) => return self.queues.arrived.push_back(batch),
            Input::Transact(token, job) => return self.queues.jobs.push_back((token, job)),
            Input::Apply(token, rows) => return self.queues.rows.push_back((token, rows)),
            Input::Ask(token, question) => self.ask(token, question),
            Input::Open(open) => {
                let (effects, audience) =
                    (mem::take(&mut self.early_effects), mem::take(&mut self.audience));
                let (env, scripts) = (self.env.clone(), self.scripts.clone());
                self.data = Some(Data::open(env, *open, effects, audience, scripts));
            }
            // No fiber would run, so nobody is to wait for one.
            Input::Script(ScriptRequest::RunShutdownTriggers(_))
                if self
                    .data
                    .as_ref()
                    .is_some_and(|data| data.raft.is_log_stalled && data.bars_writes()) => {}
            Input::Script(request) => self.scripts.notify(|| match request {
                ScriptRequest::AwaitStart(done) => Notice::AwaitStart(done),
                ScriptRequest::RunShutdownTriggers(done) => Notice::Stopping(done),
            }),
            Input::NextTurn => {
                self.turn = Turn { served: self.turn.served, ..Turn::default() };
                self.scripts.notify(|| Notice::NextTurn);
                if let Some(data) = self.open_data() {
                    data.tidy_memory();
                }
            }
            Input::Evacuate(_) | Input::OptionsChanged if self.is_draining => {}
            Input::HealthCheck => {
                if let Some(data) = &mut self.data {
                    data.handle(Input::HealthCheck);
                }
                self.refuse_stalled_writers();
            }
            input => {
                if matches!(input, Input::Timer) {
                    self.scripts.notify(|| Notice::Timer);
                }
                if let Some(data) = &mut self.data {
                    data.handle(input);
                }
            }
        }
        self.check_memory();
    }

    /// Does one piece of the work that waits, and returns whether there was any. The effects of one piece are
    /// to be carried out before the next, which may take long.
    pub fn work(&mut self) -> bool {
        self.resume_suspended();
        if self.apply_rows() {
            return true;
        }
        // A node that is loading or stopping only refuses, which takes no time.
        if self.turn.is_over
            && !self.is_draining
            && (self.data.is_some() || self.scripts.get().is_some())
        {
            return false;
        }
        let queues = [
            Self::serve_arrived,
            Self::serve_job,
            Self::serve_parked,
            Self::index_versions,
            Self::run_fibers,
            Self::expire_rows,
        ];
        (0..queues.len()).any(|_| {
            self.turn.served += 1;
            queues[self.turn.served % queues.len()](self)
        })
    }

    /// Moves the effects into `effects`, which must be empty. The two lists change places, so neither is allocated again.
    pub fn take_effects(&mut self, effects: &mut Vec<Effect>) {
        debug_assert!(effects.is_empty());
        mem::swap(self.effects(), effects);
    }

    pub fn next_wakeup(&self) -> Option<Instant> {
        let own = match &self.data {
            Some(data) => [data.raft.wakeup, data.memory.review_at, data.build.expires]
                .into_iter()
                .flatten()
                .min(),
            None => self.queues.parked.front().map(|(since, _)| *since + LOADING_GRACE),
        };
        own.into_iter().chain(self.scripts.get().and_then(|scripts| scripts.next_wakeup())).min()
    }

    /// The host's transactions that have run and are not answered. If the node fails, their outcome is unknown.
    pub fn jobs_in_doubt(&self) -> impl Iterator<Item = Token> {
        self.data.iter().flat_map(|data| data.commits.jobs())
    }

    fn effects(&mut self) -> &mut Vec<Effect> {
        self.data.as_mut().map_or(&mut self.early_effects, |data| &mut data.effects)
    }

    /// The data, unless the node is loading or stopping.
    fn open_data(&mut self) -> Option<&mut Data> {
        self.data.as_mut().filter(|_| !self.is_draining)
    }

    fn ask(&mut self, token: Token, question: Question) {
        let is_drain = matches!(question, Question::Drain);
        match self.open_data() {
            Some(data) => data.ask(token, question),
            None => self.effects().push(Effect::Reply(token, Err(stopping()))),
        }
        self.is_draining |= is_drain;
    }

    fn check_memory(&mut self) {
        if self.data.as_mut().is_some_and(Data::check_memory) {
            self.request_turn();
        }
    }

    fn request_turn(&mut self) {
        if !mem::replace(&mut self.turn.is_next_requested, true) {
            self.effects().push(Effect::Yield);
        }
    }

    /// Counts `work` towards this turn. It is given the time at which it should stop.
    fn spend_turn(&mut self, work: impl FnOnce(&mut Self, Instant)) {
        let started = self.env.now();
        work(self, started + TURN);
        if let Some(data) = &mut self.data {
            data.flush_scripts();
        }
        self.check_memory();
        self.turn.spent += self.env.now() - started;
        let is_logging = self.data.as_ref().is_some_and(|data| !data.commits.is_empty());
        if self.turn.spent >= if is_logging { SHORT_TURN } else { TURN } {
            self.turn.is_over = true;
            self.request_turn();
        }
    }

    fn is_blocked(&self, requester: impl Into<Requester>) -> bool {
        let data = self.data.as_ref().filter(|_| !self.is_draining);
        data.is_some_and(|data| data.database.builds.blocks(requester.into()))
    }

    fn is_suspended(&self, Execute { caller, .. }: &Execute) -> bool {
        match (caller.suspension, &self.data) {
            (Some(Suspension::Build), _) => self.is_blocked(caller.session),
            (Some(Suspension::Scan), Some(data)) => !self.is_draining && !data.may_scan(caller),
            (Some(Suspension::OwnWrite), Some(data)) => {
                data.commits.is_unwritten(caller.last_unqueued) && !data.raft.is_log_stalled
            }
            (Some(Suspension::Verdict), Some(data)) => {
                !self.is_draining && data.scripted.awaits_verdict(caller.session)
            }
            (Some(Suspension::Stream(id)), Some(data)) => {
                !self.is_draining && !data.scripted.has_returned(caller.session, id)
            }
            _ => false,
        }
    }

    fn run_fibers(&mut self) -> bool {
        let Some(scripts) = self.scripts.get().filter(|_| !self.is_draining) else { return false };
        let may_run = scripts.has_work() && !self.data.as_ref().is_some_and(Data::bars_writes);
        if !may_run && (self.data.is_none() || scripts.outbox().borrow().is_empty()) {
            return false;
        }
        let lazy = self.scripts.clone();
        self.spend_turn(|store, _| {
            let Some(scripts) = lazy.get().filter(|_| may_run) else { return };
            let rules = &mut None;
            if scripts.run(store.data.as_mut().map(|data| scripts::Turn::new(data, scripts, rules)))
            {
                store.request_turn();
            }
        });
        true
    }

    fn resume_suspended(&mut self) {
        for batch in mem::take(&mut self.queues.suspended) {
            match self.is_suspended(&batch) {
                true => self.queues.suspended.push(batch),
                false => self.queues.arrived.push_back(batch),
            }
        }
        for (token, job) in mem::take(&mut self.queues.suspended_jobs) {
            match self.is_blocked(token) {
                true => self.queues.suspended_jobs.push((token, job)),
                false => self.queues.jobs.push_front((token, job)),
            }
        }
    }

    fn apply_rows(&mut self) -> bool {
        let mut data = self.data.as_mut().filter(|_| !self.is_draining);
        if self.queues.rows.is_empty() || data.as_ref().is_some_and(|data| data.holds_back_peers())
        {
            return false;
        }
        let is_ready = |(_, rows): &mut _| !data.as_mut().is_some_and(|it| it.must_index_for(rows));
        let Some((token, rows)) = self.queues.rows.pop_front_if(is_ready) else { return false };
        match data.map(|data| data.apply(token, rows)) {
            Some(Some(rest)) => self.queues.rows.push_front((token, rest)),
            Some(None) => self.check_memory(),
            None => self.effects().push(Effect::Release(token)),
        }
        true
    }

    fn index_versions(&mut self) -> bool {
        let next = self.queues.rows.front().zip(self.data.as_mut());
        let is_due = next.is_some_and(|((_, rows), data)| data.must_index_for(rows));
        if is_due {
            self.spend_turn(|store, _| store.data.iter_mut().for_each(Data::index_versions));
        }
        is_due
    }

    fn expire_rows(&mut self) -> bool {
        let is_due = self.open_data().is_some_and(|data| data.has_rows_to_expire());
        if is_due {
            self.spend_turn(|store, _| store.data.iter_mut().for_each(Data::expire_rows));
        }
        is_due
    }

    fn must_wait(&self, batch: &Execute) -> bool {
        match &self.data {
            _ if self.is_draining => false,
            None => batch.needs_data(),
            Some(data) => {
                data.is_congested() && batch.has_writes(self.env.hooks())
                    || data.is_unready_for(batch)
                    || data.scripts.is_starting()
                        && !data.gate.awaits_followers
                        && batch.needs_data()
            }
        }
    }

    fn serve_arrived(&mut self) -> bool {
        let linearized = self.data.as_mut().and_then(|data| data.linearized.pop_front());
        match linearized.or_else(|| self.queues.arrived.pop_front()) {
            Some(batch) if self.is_suspended(&batch) => self.queues.suspended.push(batch),
            Some(batch) if self.must_wait(&batch) => {
                self.queues.parked.push_back((self.env.now(), batch))
            }
            Some(batch) => self.serve(batch),
            None => return false,
        }
        true
    }

    fn serve_parked(&mut self) -> bool {
        let is_due = self.queues.parked.front().is_some_and(|(since, batch)| {
            !self.must_wait(batch)
                || self.data.is_none() && self.env.now() >= *since + LOADING_GRACE
        });
        self.queues.parked.pop_front_if(|_| is_due).map(|(_, batch)| self.serve(batch)).is_some()
    }

    fn serve_job(&mut self) -> bool {
        let may_run = |data: &Data| !data.is_congested();
        let (is_draining, data) = (self.is_draining, &self.data);
        let is_due = |_: &mut _| is_draining || data.as_ref().is_some_and(may_run);
        let Some((token, job)) = self.queues.jobs.pop_front_if(is_due) else { return false };
        self.spend_turn(|store, _| match store.open_data() {
            Some(data) => {
                let suspended = data.serve_host(token, job);
                store.queues.suspended_jobs.extend(suspended.map(|job| (token, job)));
            }
            None => store.effects().push(Effect::Release(token)),
        });
        true
    }

    fn serve(&mut self, batch: Execute) {
        let is_draining = self.is_draining;
        match self.open_data() {
            Some(data) if batch.needs_linearizing() => {
                data.linearize(Reader::Batch(Box::new(batch)))
            }
            Some(_) => self.execute(batch, None),
            None if is_draining => self.execute(batch, Some(stopping())),
            None => self.execute(
                batch,
                Some(Code::LOADING.error("Instance bootstrap hasn't finished yet")),
            ),
        }
    }

    /// With a `refusal`, only the requests that need no data are served.
    fn execute(&mut self, batch: Execute, refusal: Option<Error>) {
        let others = if refusal.is_none() { self.take_company_of(&batch) } else { Vec::new() };
        self.spend_turn(|store, deadline| {
            let mut all_held = Vec::new();
            for batch in iter::once(batch).chain(others) {
                let data =
                    refusal.clone().map_or_else(|| store.data.as_mut().ok_or_else(stopping), Err);
                let session = batch.caller.session;
                let (effects, held) = requests::serve(&*store.env, data, batch, deadline);
                store.effects().extend(effects);
                all_held.extend(held);
                if let Some(data) = &mut store.data {
                    data.release_build(session);
                }
            }
            let Some(data) = &mut store.data else { return };
            if !all_held.is_empty() {
                data.submit(Waiter::Sessions(all_held));
            }
            data.look_for_readers();
        });
    }

    /// Short batches that have arrived together share their commit and one wake-up of the log.
    fn take_company_of(&mut self, first: &Execute) -> Vec<Execute> {
        let (mut others, mut len) = (Vec::new(), first.requests.len());
        while first.is_plain()
            && let Some(next) = self.queues.arrived.front()
            && len + next.requests.len() <= MAX_REQUESTS_TOGETHER
            && next.is_plain()
            && !self.must_wait(next)
        {
            len += next.requests.len();
            others.extend(self.queues.arrived.pop_front());
        }
        others
    }

    /// Writers whom a hung log keeps out had better go to the new leader.
    fn refuse_stalled_writers(&mut self) {
        let stalled = self.data.as_ref().filter(|data| data.raft.is_log_stalled);
        let Some(refusal) = stalled.and_then(Data::write_block).map(Error::from) else { return };
        let refusal = refusal.with(Detail::NotRun);
        for (since, batch) in mem::take(&mut self.queues.parked) {
            match batch.has_writes(self.env.hooks()) {
                true => self.execute(batch, Some(refusal.clone())),
                false => self.queues.parked.push_back((since, batch)),
            }
        }
        for (token, _) in mem::take(&mut self.queues.jobs) {
            self.effects().push(Effect::Finished(token, Err(refusal.clone().into()).into()));
        }
    }
}

//! Keeping the old data that readers hold within its [`Budget`].

use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::Effect;
use super::compactor::Compactor;
use super::data::Data;
use crate::storage::{Budget, MAX_ROWS_AT_ONCE, Pressure, copied_on_write, flush_free_lists};

/// A reader lets go without a word, so what it held is looked at again this often.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// While writes are held back, the review comes this often.
const URGENT_REVIEW_INTERVAL: Duration = Duration::from_millis(20);
/// A review looks at all old tuples, so with many it comes no more often than this for each of their bytes.
const REVIEW_NANOSECONDS_PER_BYTE: u32 = 2;
/// How long writes wait for a join before it is ended, if its replica has stopped reading.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The old tuples that one turn looks at, which takes about a millisecond if it frees them all.
const SWEEP_STEP: usize = 16 << 10;
/// The thread gives its list of free slots back this often, or each size that it ever freed would keep one.
const TURNS_PER_FLUSH: u64 = 16;

#[derive(Default)]
pub struct Memory {
    /// The default of `memtx_memory`.
    pub default_limit: usize,
    pub budget: Budget,
    pub compactor: Compactor,
    pressure: Pressure,
    waiting_since: Option<Instant>,
    /// The tree nodes that only readers held when they were last counted, and `copied_on_write` then.
    nodes: (usize, usize),
    /// The least that data and readers have held together since they were last measured in full.
    measured: usize,
    /// The committed changes and the transactions' memory at the last check.
    checked: (usize, usize),
    /// `Rollbacks::of_data` at the last check.
    rollbacks: u64,
    pub review_at: Option<Instant>,
    /// There is sweeping or compaction to do in the next turn.
    pub wants_turn: bool,
    turns: u64,
}

impl Memory {
    pub fn new(default_limit: usize) -> Self {
        Self { default_limit, ..Self::default() }
    }

    pub fn refuses_writes(&self) -> bool {
        self.pressure == Pressure::Refuse
    }

    pub fn is_under_pressure(&self) -> bool {
        self.pressure != Pressure::None
    }
}

impl Data {
    /// Whether clients' writes wait for memory to be freed.
    pub(super) fn is_short_of_memory(&self, wal_queue_max_size: usize) -> bool {
        // A short row may displace a long tuple, which is kept until the row commits.
        let is_committing = !self.commits.is_empty() || self.commits.unconfirmed_size() > 0;
        self.memory.pressure == Pressure::Wait
            || self.memory.compactor.is_urgent
            || is_committing && self.database.displaced_size() >= wal_queue_max_size.max(1 << 20)
    }

    /// Whether rows from peers wait, as they do for a build, for memory, for the log, and while a decision undoes something.
    /// A view that is not handed out yet may need a decision among them.
    pub(super) fn holds_back_peers(&self) -> bool {
        self.database.limbo().is_undoing()
            || self.commits.size() >= MAX_ROWS_AT_ONCE + self.env.config().wal_queue_max_size
            || self.scripts.is_starting()
            || self.build.rows.is_some_and(|token| self.database.builds.blocks(token.into()))
            || self.build.is_outrun()
            || self.memory.pressure == Pressure::Wait && !self.commits.has_view()
    }

    /// The estimate takes no time, and errs on the high side.
    fn estimate_memory(&mut self) {
        let (nodes, copied) = self.memory.nodes;
        let config = self.env.config();
        self.memory.budget = Budget {
            limit: config.memtx_memory.unwrap_or(self.memory.default_limit),
            used: self.database.memory(),
            retained: self.database.retained().size()
                + self.transaction_memory.size()
                + nodes
                + (copied_on_write() - copied),
            history: self.publisher.has_host().then_some(config.change_buffer_size),
        };
    }

    fn count_retained_nodes(&mut self) {
        self.memory.nodes = (self.database.retained_nodes(), copied_on_write());
        self.estimate_memory();
    }

    /// Frees all that no reader holds any more.
    fn measure_memory(&mut self) {
        self.database.forget_committed_copy();
        self.database.forget_cuts();
        self.free_views(0);
        let retained = self.database.retained();
        retained.begin_sweep();
        retained.sweep(usize::MAX);
        self.count_retained_nodes();
        self.memory.measured = self.memory.budget.total();
    }

    fn relieve_memory(&mut self, has_grown: bool) {
        self.measure_memory();
        let has_read_views = self.database.has_read_views();
        if Budget::may_abort(self.memory.pressure, has_read_views, has_grown) {
            self.abort_oldest_transactions();
        }
        let pressure = self.memory.budget.pressure(has_read_views);
        if std::mem::replace(&mut self.memory.pressure, pressure) != pressure {
            self.database.set_pinned_by_views(pressure == Pressure::Refuse);
            self.memory.waiting_since = (pressure == Pressure::Wait).then(|| self.env.now());
            log_pressure(pressure, self.memory.budget.retained);
        }
        if self.memory.waiting_since.is_some_and(|since| self.env.now() - since >= JOIN_TIMEOUT) {
            self.database.revoke_read_views();
        }
    }

    /// A host that has just dropped its views expects its next write to succeed.
    pub(super) fn look_for_dropped_views(&mut self) {
        if self.memory.pressure == Pressure::Refuse {
            self.relieve_memory(false);
        }
    }

    /// Several may hold the same data, so their number doubles between two measurements.
    fn abort_oldest_transactions(&mut self) {
        let (retained, mut total) = (self.memory.budget.retained, 0);
        while self.memory.budget.is_exceeded()
            && let count @ 1.. = self.transaction_memory.abort_oldest(total.max(1))
        {
            total += count;
            self.measure_memory();
        }
        if total > 0 {
            warn!(
                "aborted the {total} oldest open transactions, since readers held {retained} bytes; end transactions sooner, or raise memtx_memory"
            );
        }
    }

    /// Follows anything that may have changed the data, and costs next to nothing if that has not.
    /// Returns whether a turn is needed for [`tidy_memory`](Self::tidy_memory).
    #[inline]
    pub(super) fn check_memory(&mut self) -> bool {
        if std::mem::replace(&mut self.memory.rollbacks, self.rollbacks.of_data)
            != self.rollbacks.of_data
        {
            // Open transactions are lost anyway, and after a rejoin they hold data that nothing counts.
            self.transaction_memory.abort_oldest(usize::MAX);
            (self.memory.pressure, self.memory.waiting_since) = (Pressure::None, None);
            self.database.set_pinned_by_views(false);
            self.count_retained_nodes();
        }
        let state = (self.database.committed_changes(), self.transaction_memory.size());
        if std::mem::replace(&mut self.memory.checked, state) != state {
            self.enforce_budget();
            self.plan_tidying();
        }
        std::mem::take(&mut self.memory.wants_turn)
    }

    /// Does one turn's worth of sweeping and compaction.
    pub(super) fn tidy_memory(&mut self) {
        self.memory.turns += 1;
        if self.memory.turns.is_multiple_of(TURNS_PER_FLUSH) {
            flush_free_lists();
        }
        if self.database.retained().is_sweeping() || self.memory.compactor.is_running() {
            self.database.retained().sweep(SWEEP_STEP);
            self.compact();
            self.enforce_budget();
            self.plan_tidying();
        }
    }

    fn enforce_budget(&mut self) {
        self.estimate_memory();
        let Memory { budget, measured, .. } = self.memory;
        self.memory.measured = measured.min(budget.total());
        if budget.is_exceeded() && budget.total() >= measured + budget.step() {
            self.relieve_memory(true);
        }
        let retained = self.database.retained();
        if retained.has_doubled() && !retained.is_sweeping() {
            retained.begin_sweep();
        }
    }

    /// Looks at what readers hold, which they let go of without a word.
    pub(super) fn review_memory(&mut self) {
        self.free_views(0);
        self.count_retained_nodes();
        if self.memory.budget.is_exceeded() || self.memory.is_under_pressure() {
            self.relieve_memory(false);
        } else if !self.database.retained().is_sweeping() {
            self.database.retained().begin_sweep();
        }
        self.plan_tidying();
    }

    fn schedule_memory_review(&mut self) {
        let least = match self.memory.pressure {
            Pressure::None if self.memory.review_at.is_some() => return,
            // Even an idle timer makes each wait of the event loop dearer.
            Pressure::None
                if self.memory.budget.retained == 0 && !self.publisher.awaits_readers() =>
            {
                return;
            }
            Pressure::None => REVIEW_INTERVAL,
            Pressure::Wait | Pressure::Refuse => URGENT_REVIEW_INTERVAL,
        };
        let size = self.database.retained().size() as u64;
        let at =
            self.env.now() + least.max(Duration::from_nanos(size) * REVIEW_NANOSECONDS_PER_BYTE);
        if self.memory.review_at.is_none_or(|scheduled| at < scheduled) {
            self.memory.review_at = Some(at);
        }
    }

    fn plan_tidying(&mut self) {
        self.schedule_memory_review();
        let evacuation = self.memory.compactor.check(&self.memory.budget);
        self.effects.extend(evacuation.map(Effect::Evacuate));
        self.memory.wants_turn |=
            self.database.retained().is_sweeping() || self.memory.compactor.is_running();
    }
}

fn log_pressure(pressure: Pressure, retained: usize) {
    match pressure {
        Pressure::None => info!("readers have let go of old data, and writes go on"),
        Pressure::Wait => warn!(
            "writes wait for a checkpoint or a join, which holds up to {retained} bytes of old data; raise memtx_memory to avoid that"
        ),
        Pressure::Refuse => warn!(
            "writes are refused, since the application's views hold {retained} bytes of old data; drop them, or raise memtx_memory"
        ),
    }
}

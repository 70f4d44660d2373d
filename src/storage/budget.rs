//! What may be resident beside the data, and what is done when there is more.
//!
//! The data may take `memtx_memory`. A quarter on top is for what readers hold, and another for the free
//! slots in slabs. Either may also use what the data leaves of its own part.

use super::tuple::Fragmentation;

/// However small the limit, a checkpoint may hold this much, and this much may lie free in slabs.
const MIN_ALLOWANCE: usize = 4 << 20;

/// One node's memory, in bytes.
#[derive(Debug, Default, Clone, Copy)]
pub struct Budget {
    pub limit: usize,
    /// Tuples and indexes. Rows from peers may take it past the limit.
    pub used: usize,
    /// Open transactions, and the old data that they and views keep alive.
    pub retained: usize,
    /// The size of the history of change streams, which may hold old data under a limit of its own.
    /// `None` if no host reads this node.
    pub history: Option<usize>,
}

/// What clients' writes meet because readers that cannot be aborted hold too much.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Pressure {
    #[default]
    None,
    /// For a checkpoint or a join to end.
    Wait,
    /// Writes are refused until the host drops its views, which it may never do.
    Refuse,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compacting {
    Needless,
    Due,
    /// Writes wait for it, since they make holes faster than it closes them.
    Urgent,
}

impl Budget {
    /// What `retained` may reach.
    pub fn allowance(&self) -> usize {
        let beyond = (self.limit / 4).max(MIN_ALLOWANCE).saturating_add(self.history.unwrap_or(0));
        self.limit.saturating_sub(self.used).saturating_add(beyond)
    }

    pub fn total(&self) -> usize {
        self.used + self.retained
    }

    pub fn is_exceeded(&self) -> bool {
        self.retained > self.allowance()
    }

    /// Measuring is worth its cost again once the total may have grown by this much.
    pub fn step(&self) -> usize {
        self.limit.max(MIN_ALLOWANCE) / 32
    }

    /// Whether transactions are to be aborted, if the allowance is exceeded. A checkpoint or a join may
    /// be what holds the data, so writes are held back first. If it grows even so, peers are writing.
    pub fn may_abort(pressure: Pressure, has_read_views: bool, has_grown: bool) -> bool {
        match pressure {
            Pressure::None => !has_read_views,
            Pressure::Wait => !has_read_views || has_grown,
            Pressure::Refuse => has_grown,
        }
    }

    /// This holds once any transactions have been aborted.
    pub fn pressure(&self, has_read_views: bool) -> Pressure {
        match (self.is_exceeded(), has_read_views) {
            (true, true) => Pressure::Wait,
            (true, false) if self.history.is_some() => Pressure::Refuse,
            _ => Pressure::None,
        }
    }

    /// The free bytes in slabs that this node has room for.
    pub fn tolerance(&self) -> usize {
        self.limit.saturating_sub(self.total()).saturating_add(self.margin())
    }

    fn margin(&self) -> usize {
        (self.limit.max(self.used) / 8).max(MIN_ALLOWANCE)
    }

    /// The slabs are the process's, so `tolerance` is the sum for all its nodes.
    pub fn compacting(&self, slabs: Fragmentation, tolerance: usize) -> Compacting {
        if slabs.free <= tolerance || slabs.fresh < self.margin() / 2 {
            Compacting::Needless
        } else if slabs.free - tolerance <= self.margin() {
            Compacting::Due
        } else {
            Compacting::Urgent
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn budget(used: usize, retained: usize) -> Budget {
        Budget { limit: 64 * MIB, used: used * MIB, retained: retained * MIB, history: Some(0) }
    }

    #[test]
    fn readers_get_a_quarter_on_top_and_what_the_data_leaves() {
        assert_eq!([4, 64, 100].map(|used| budget(used, 0).allowance() / MIB), [76, 16, 16]);
        assert_eq!(budget(64, 16).pressure(true), Pressure::None);
        assert_eq!(budget(64, 17).pressure(true), Pressure::Wait);
        assert_eq!(budget(64, 17).pressure(false), Pressure::Refuse);
        assert_eq!(Budget { history: None, ..budget(64, 17) }.pressure(false), Pressure::None);
    }

    #[test]
    fn transactions_are_spared_while_holding_writes_back_is_enough() {
        assert!(Budget::may_abort(Pressure::None, false, true));
        assert!(!Budget::may_abort(Pressure::None, true, true));
        assert!(!Budget::may_abort(Pressure::Wait, true, false));
        assert!(Budget::may_abort(Pressure::Wait, true, true));
        assert!(Budget::may_abort(Pressure::Wait, false, false));
        assert!(!Budget::may_abort(Pressure::Refuse, false, false));
    }

    #[test]
    fn compaction_starts_when_free_slots_pass_the_limit_and_is_not_repeated_in_vain() {
        let compacting = |free, fresh| {
            let (budget, slabs) =
                (budget(40, 4), Fragmentation { free: free * MIB, fresh: fresh * MIB });
            budget.compacting(slabs, budget.tolerance())
        };
        assert_eq!(compacting(28, 28), Compacting::Needless);
        assert_eq!(compacting(29, 29), Compacting::Due);
        assert_eq!(compacting(37, 37), Compacting::Urgent);
        assert_eq!(compacting(37, 1), Compacting::Needless);
    }
}

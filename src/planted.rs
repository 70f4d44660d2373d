//! What the simulator changes in the production code: bugs that it must find, and smaller limits. No other build has them.

macro_rules! bugs {
    ($($bug:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Bug { $($bug,)* }

        #[cfg(test)]
        impl Bug {
            pub const ALL: &[Self] = &[$(Self::$bug,)*];
        }
    };
}

bugs! {
    AcknowledgeBeforeSync,
    IgnoreRedoFile,
    KeepFailedWrite,
    WinWithoutQuorum,
    ConfirmWithoutQuorum,
    ReadWithoutQuorum,
    WriteAsOrphan,
    FoundWithoutPeers,
    IgnoreFollowers,
    WithholdOwnRows,
    RejoinWithoutLocalSpaces,
    ForgetConflicts,
    IgnoreFormerMasters,
    SkipLaterWrites,
    IgnorePeersClocks,
    KeepUndoneVersions,
    ForgetUnseenWrites,
}

impl Bug {
    #[cfg(not(test))]
    pub const fn is_planted(self) -> bool {
        false
    }

    #[cfg(test)]
    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}

#[cfg(test)]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
    pub static IS_SIMULATED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// From now on, this thread has this bug, or none.
#[cfg(test)]
pub fn plant(bug: Option<Bug>) {
    PLANTED.set(bug);
}

/// The simulator's data is tiny, so this makes a size that only large data would reach a thousand times smaller there.
#[cfg(not(test))]
pub const fn scaled(size: usize) -> usize {
    size
}

#[cfg(test)]
pub fn scaled(size: usize) -> usize {
    if IS_SIMULATED.get() { size / 1000 } else { size }
}

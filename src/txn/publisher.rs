//! Showing other threads what has committed: as a view, and as a history for the host's change streams.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::{ArcSwapOption, Guard};

use super::Effect;
use super::data::Data;
use crate::changes::History;
use crate::storage::{Change, Committed, Database, Epoch};

/// A reader may have a view for so many commits. After that it counts as a keeper, and the nodes that it holds are counted.
const MAX_REPLACED: usize = 64;
/// Sessions lose their view if none has asked for it in so many health checks, which is five seconds.
const MAX_IDLE_CHECKS: usize = 10;

/// The history that change streams read on other threads. A change wakes them.
pub trait SharedHistory: Send {
    fn modify(&self, change: &mut dyn FnMut(&mut History));
}

/// Who reads the committed data on other threads.
#[derive(Default)]
pub enum Audience {
    #[default]
    Nobody,
    /// The Store shows them the data only while they read it, so that a load of pure writes pays nothing.
    Sessions,
    /// The history is changed after the view, so whoever it wakes finds the view at least as far.
    Host(Box<dyn SharedHistory>),
}

/// The place where the Store shows the committed data.
#[derive(Default)]
pub struct SharedView {
    data: ArcSwapOption<Committed>,
    is_wanted: AtomicBool,
}

impl SharedView {
    /// Gives `None` while the node loads, once it has stopped, and if it has no audience. Readers share no counter.
    #[inline]
    pub fn load(&self) -> Guard<Option<Arc<Committed>>> {
        self.data.load()
    }

    /// A session calls this whenever it has use for the view.
    #[inline]
    pub fn ask(&self) {
        if !self.is_wanted.load(Ordering::Relaxed) {
            self.is_wanted.store(true, Ordering::Relaxed);
        }
    }
}

pub struct Publisher {
    audience: Audience,
    view: Arc<SharedView>,
    shown: Option<Arc<Committed>>,
    /// A reader may still be in these. They are freed here, so that no reader has to. The oldest is first.
    replaced: VecDeque<Replaced>,
    /// The batches in the history, oldest first. What they displaced counts as retained once they leave it.
    in_history: VecDeque<Arc<[Change]>>,
    idle_checks: usize,
}

struct Replaced {
    view: Arc<Committed>,
    successor: Epoch,
    /// These are the large spaces that its successor lacks. A worker is to free them.
    dropped: Option<Box<dyn Send>>,
}

impl Publisher {
    pub fn new(audience: Audience, view: Arc<SharedView>, database: &mut Database) -> Self {
        let (shown, replaced, in_history) = Default::default();
        let mut publisher = Self { audience, view, shown, replaced, in_history, idle_checks: 0 };
        if let Audience::Host(history) = &publisher.audience {
            let first = database.open_mirror();
            // The other way round this once: whoever has a view may start a stream from it.
            history.modify(&mut |history| *history = History::starting_at(&first.vclock));
            publisher.show(Some(first));
        }
        publisher
    }

    pub fn has_host(&self) -> bool {
        matches!(self.audience, Audience::Host(_))
    }

    pub fn is_showing(&self) -> bool {
        self.shown.is_some()
    }

    pub fn awaits_readers(&self) -> bool {
        !self.replaced.is_empty()
    }

    /// Returns the view before.
    fn show(&mut self, view: Option<Committed>) -> Option<Arc<Committed>> {
        let view = view.map(Arc::new);
        self.view.data.store(view.clone());
        mem::replace(&mut self.shown, view)
    }

    /// Starts anew when a rejoin replaces the data. The view goes first, so that no stream of the new history starts from the old.
    pub fn restart(&mut self, database: &mut Database) {
        self.in_history.clear();
        self.replaced.clear();
        self.show(self.is_showing().then(|| database.open_mirror()));
        if let (Audience::Host(history), Some(shown)) = (&self.audience, &self.shown) {
            history.modify(&mut |history| history.break_off(&shown.vclock));
        }
    }

    /// Ends every change stream, since the data has changed in a way that none can show.
    pub fn end_streams(&self) {
        if let Audience::Host(history) = &self.audience {
            history.modify(&mut |history| history.breaks += 1);
        }
    }
}

impl Data {
    /// Shows what has committed, and frees what only earlier views had.
    pub(super) fn publish_data(&mut self) {
        let Self { publisher, database, .. } = self;
        let dropped = database.take_retired().map(|spaces| Box::new(spaces) as Box<dyn Send>);
        let next = publisher.shown.as_deref().and_then(|shown| database.mirrored(Some(shown)));
        let Some(next) = next else { return self.effects.extend(dropped.map(Effect::Free)) };
        let (successor, vclock) = (next.epoch, next.vclock.clone());
        let view = publisher.show(Some(next)).expect("only a view that is shown has a successor");
        let has_history = publisher.has_host() && !view.vclock.covers(&vclock);
        let shapes = has_history.then(|| view.shapes.clone());
        let mut changes = database.take_committed();
        // These hold whole spaces.
        changes.retain(|change| !matches!(change, Change::Space { .. }));
        publisher.replaced.push_back(Replaced { view, successor, dropped });
        self.free_views(MAX_REPLACED);

        let Self { publisher, database, env, .. } = self;
        let (Audience::Host(history), Some(shapes)) = (&publisher.audience, shapes) else {
            return database.retained().add_displaced_by(&changes);
        };
        let (changes, limit) = (Arc::<[Change]>::from(changes), env.config().change_buffer_size);
        publisher.in_history.push_back(changes.clone());
        let mut gone = Vec::new();
        history.modify(&mut |history| {
            gone = history.push(shapes.clone(), changes.clone(), &vclock, limit)
        });
        for changes in publisher.in_history.drain(..gone.len()) {
            database.retained().add_displaced_by(&changes);
        }
    }

    /// Lets go of the replaced views that no reader has, and of all but the newest `kept`.
    pub(super) fn free_views(&mut self, kept: usize) {
        let replaced = &mut self.publisher.replaced;
        loop {
            let is_late = replaced.len() > kept;
            let is_due = |oldest: &mut Replaced| is_late || Arc::strong_count(&oldest.view) == 1;
            let Some(Replaced { view, successor, dropped }) = replaced.pop_front_if(is_due) else {
                return;
            };
            drop(view);
            self.database.settle_mirror(successor);
            self.effects.extend(dropped.map(Effect::Free));
        }
    }

    /// Starts to show the data if a session has missed it.
    #[inline]
    pub(super) fn look_for_readers(&mut self) {
        let Publisher { audience, view, shown, .. } = &self.publisher;
        if matches!((audience, shown), (Audience::Sessions, None))
            && view.is_wanted.load(Ordering::Relaxed)
        {
            self.publisher.idle_checks = 0;
            self.publisher.show(Some(self.database.open_mirror()));
        }
    }

    /// Stops showing the data once the sessions have long had no use for it.
    pub(super) fn review_readers(&mut self) {
        let publisher = &mut self.publisher;
        if !matches!((&publisher.audience, &publisher.shown), (Audience::Sessions, Some(_))) {
            return;
        }
        let is_wanted = publisher.view.is_wanted.swap(false, Ordering::Relaxed);
        publisher.idle_checks = if is_wanted { 0 } else { publisher.idle_checks + 1 };
        if publisher.idle_checks >= MAX_IDLE_CHECKS {
            publisher.show(None);
            self.free_views(0);
            self.database.close_mirror();
        }
    }
}

/// A handle that outlives its node keeps none of the data alive.
impl Drop for Publisher {
    fn drop(&mut self) {
        self.show(None);
        if let Audience::Host(history) = &self.audience {
            history.modify(&mut |history| history.clear());
        }
    }
}

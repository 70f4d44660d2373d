//! Learning which arguments of a function are keys, so that a batch of calls can be [warmed](Database::warm).
//!
//! A wrong guess costs one needless descent.

use arrayvec::ArrayVec;
use foldhash::HashMap;

use crate::proto::msgpack::{self, Reader};
use crate::proto::{IndexId, SpaceId, UserId};
use crate::storage::{Database, Touch, WARM_BATCH};

/// One call in so many is watched. A prime does not fall into step with a client's cycle of functions.
const PERIOD: u32 = 251;
const MAX_FUNCTIONS: usize = 1024;
const MAX_HABITS: usize = 4;
const MAX_WATCHED_SIZE: usize = 4096;
const MAX_KEY_SIZE: usize = 64;

#[derive(Default)]
pub struct Habits {
    by_function: HashMap<String, ArrayVec<Habit, MAX_HABITS>>,
    calls: u32,
}

/// The function looks this argument up in this index.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Habit {
    space: SpaceId,
    index: IndexId,
    argument: usize,
}

/// A call that is being watched.
pub struct Lesson {
    function: String,
    arguments: Vec<u8>,
    habits: ArrayVec<Habit, MAX_HABITS>,
}

impl Lesson {
    #[cold]
    pub fn note(&mut self, space: SpaceId, index: IndexId, key: &[u8]) {
        let first = msgpack::item(key, 0);
        let is_first = |argument: &[u8]| Reader::new(argument).token().ok() == first;
        let argument = msgpack::items(&self.arguments).position(is_first);
        let habit = argument.map(|argument| Habit { space, index, argument });
        if let Some(habit) = habit.filter(|habit| !self.habits.contains(habit)) {
            _ = self.habits.try_push(habit);
        }
    }
}

impl Habits {
    #[inline]
    pub fn lesson(&mut self, function: &str, arguments: &[u8]) -> Option<Box<Lesson>> {
        self.calls = (self.calls + 1) % PERIOD;
        (self.calls == 0 && function.len() + arguments.len() <= MAX_WATCHED_SIZE).then(|| {
            let (function, arguments) = (function.into(), arguments.into());
            Box::new(Lesson { function, arguments, habits: ArrayVec::new() })
        })
    }

    #[cold]
    pub fn learn(&mut self, Lesson { function, habits, .. }: Lesson) {
        if self.by_function.len() == MAX_FUNCTIONS {
            self.by_function.clear();
        }
        match habits.is_empty() {
            true => self.by_function.remove(&function),
            false => self.by_function.insert(function, habits),
        };
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_function.is_empty()
    }

    /// Each call has its function's name and its arguments.
    pub fn warm<'a>(
        &self,
        database: &Database,
        user: UserId,
        calls: impl Iterator<Item = (&'a str, &'a [u8])>,
    ) {
        let mut keys = ArrayVec::<_, { WARM_BATCH * MAX_HABITS }>::new();
        for (function, arguments) in calls.take(WARM_BATCH) {
            for habit in self.by_function.get(function).into_iter().flatten() {
                let mut key = ArrayVec::<u8, MAX_KEY_SIZE>::new();
                key.push(rmp::Marker::FixArray(1).to_u8());
                let part = msgpack::items(arguments).nth(habit.argument);
                if part.is_some_and(|part| key.try_extend_from_slice(part).is_ok()) {
                    keys.push((habit, key));
                }
            }
        }
        for chunk in keys.chunks(WARM_BATCH) {
            let touches = chunk.iter().map(|(it, key)| Touch::reading(it.space, it.index, key));
            database.warm(Some(user), touches);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_call_teaches_each_argument_that_it_has_looked_up_once() {
        let (mut habits, arguments) = (Habits::default(), msgpack::serialize(&("a", 7, 9)));
        let mut lesson = (0..PERIOD).find_map(|_| habits.lesson("f", &arguments)).unwrap();
        for key in [9, 8, 9] {
            lesson.note(SpaceId(512), IndexId(1), &msgpack::serialize(&[key]));
        }
        habits.learn(*lesson);
        let expected = Habit { space: SpaceId(512), index: IndexId(1), argument: 2 };
        assert!(habits.by_function["f"][..] == [expected]);
    }
}

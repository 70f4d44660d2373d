//! Runs one core in a unit test. The test stands for the network, the Store and the other actors.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;

use super::{Driver, Effect, ReplyToken, Slot, StateMachine, Wire};
use crate::proto::{Result, Row, frame};
use crate::sim::Surroundings;
use crate::txn::{self, Answer, Applied, Arrivals, Environment, Question};

pub type Note = Box<dyn Fn(Applied) + Send>;

pub struct Harness<M: StateMachine> {
    pub driver: Driver<M>,
    pub env: Arc<Surroundings>,
    /// These four collect the core's effects. Its jobs are run at once.
    pub effects: Vec<M::Effect>,
    pub told: Vec<txn::Input>,
    pub asked: Vec<(Question, ReplyToken<Result<Answer>>)>,
    pub applied: Vec<(Arrivals, Note)>,
}

/// Gives a token, and the place where its answer will be.
pub fn token<T: Send + 'static>() -> (ReplyToken<T>, Slot<Option<T>>) {
    let answer = Slot::new(None);
    let place = answer.clone();
    (ReplyToken::new(move |it| place.update(|place| *place = Some(it))), answer)
}

impl<M: StateMachine> Harness<M> {
    pub fn new(core: M, env: Arc<Surroundings>) -> Self {
        let (driver, (effects, told, asked, applied)) =
            (Driver::new(core, env.clone()), Default::default());
        let mut harness = Self { driver, env, effects, told, asked, applied };
        harness.settle();
        harness
    }

    /// Polls the core until it waits for the test.
    pub fn settle(&mut self) {
        let mut has_news = true;
        while has_news {
            self.driver.poll(self.env.now());
            has_news = self.driver.next_wakeup().is_some_and(|wakeup| wakeup <= self.env.now());
            while let Some(effect) = self.driver.next_effect() {
                has_news = true;
                match effect {
                    Effect::Store(input) => self.told.push(input),
                    Effect::Ask(question, token) => self.asked.push((question, token)),
                    Effect::Apply(rows, note) => self.applied.push((rows, note)),
                    Effect::Work(job) | Effect::Run(job) => job(&*self.env),
                    Effect::Own(effect) => self.effects.push(effect),
                }
            }
        }
    }

    pub fn handle(&mut self, input: M::Input) {
        self.driver.handle(input);
        self.settle();
    }

    pub fn sleep(&mut self, duration: Duration) {
        let end = self.env.now() + duration;
        while self.env.now() < end {
            self.env.clock.advance_to(self.driver.next_wakeup().map_or(end, |it| it.min(end)));
            self.settle();
        }
    }

    /// Answers the oldest question for the Store, and gives it.
    pub fn answer(&mut self, answer: Answer) -> Question {
        let (question, token) = self.asked.remove(0);
        token.deliver(Ok(answer));
        self.settle();
        question
    }

    /// Works on the core's first wire. It gives `None` if there is none.
    pub fn wire<T>(&mut self, work: impl FnOnce(&mut Wire) -> T) -> Option<T> {
        let (mut work, mut result) = (Some(work), None);
        self.driver.core.wires(&mut |wire| {
            if let Some(work) = work.take() {
                result = Some(work(wire));
            }
        });
        self.settle();
        result
    }

    pub fn receive(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = Vec::new();
        encode(&mut bytes);
        let received = self.wire(|wire| {
            wire.input.extend(bytes);
            wire.note_received();
        });
        received.expect("the core has a connection");
    }

    /// Takes the frames that the core has written.
    pub fn take_sent(&mut self) -> Vec<Row> {
        let mut output = BytesMut::new();
        self.wire(|wire| {
            output.extend_from_slice(wire.unsent());
            wire.note_flushed();
        });
        let frames = std::iter::from_fn(|| frame::take(&mut output, frame::MAX_LEN).unwrap());
        frames.map(|frame| Row::from_frame(frame).unwrap()).collect()
    }
}

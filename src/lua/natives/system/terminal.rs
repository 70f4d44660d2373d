//! Standard input, for the console. A thread reads it, and asks Lua for completions.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::lua::Runtime;
use crate::lua::failure::Result;
use crate::lua::fibers::wait;
use crate::lua::host::{Input, OpenTerminal};
use crate::lua::natives::Natives;

/// Each is answered by one [`Event`], so neither channel ever holds more than one message.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Request {
    /// `previous` is a statement for the history.
    Read {
        prompt: String,
        previous: Option<String>,
    },
    Completions(Vec<String>),
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Line(String),
    /// The user wants this word completed.
    Complete(String),
    Interrupted,
    End,
}

struct Reader {
    requests: Sender<Request>,
    events: UnboundedReceiver<io::Result<Event>>,
}

fn serve(
    open: OpenTerminal,
    requests: Receiver<Request>,
    events: &UnboundedSender<io::Result<Event>>,
) -> io::Result<()> {
    let requests = Rc::new(requests);
    let (questions, answers) = (events.clone(), requests.clone());
    let mut terminal = open(Box::new(move |word| {
        _ = questions.send(Ok(Event::Complete(word.into())));
        if let Ok(Request::Completions(words)) = answers.recv() { words } else { Vec::new() }
    }))?;
    while let Ok(Request::Read { prompt, previous }) = requests.recv() {
        if let Some(statement) = previous {
            terminal.remember(&statement);
        }
        _ = events.send(Ok(match terminal.read_line(&prompt)? {
            Input::Line(line) => Event::Line(line),
            Input::Interrupted => Event::Interrupted,
            Input::End => Event::End,
        }));
    }
    Ok(())
}

impl Reader {
    /// The thread is not one of tokio's, since the process would wait for that at its end.
    fn start() -> Result<Self> {
        let runtime = Runtime::current()?;
        let command = runtime.setup.command.as_ref();
        let open =
            command.ok_or("only `lycosa lua` has a terminal; use console.listen")?.terminal();
        let ((requests, asked), (answers, events)) = (mpsc::channel(), unbounded_channel());
        thread::Builder::new().name("lua-terminal".into()).spawn(move || {
            if let Err(error) = serve(open, asked, &answers) {
                _ = answers.send(Err(error));
            }
        })?;
        Ok(Self { requests, events })
    }
}

pub fn register(natives: &mut Natives) {
    let reader = RefCell::new(None);
    natives.plain("terminal", move |request: Request| {
        let mut reader = reader.try_borrow_mut().map_err(|_| "the terminal is in use")?;
        let reader = match &mut *reader {
            Some(reader) => reader,
            none => none.insert(Reader::start()?),
        };
        _ = reader.requests.send(request);
        let event = wait(poll_fn(|task| reader.events.poll_recv(task)), None)?;
        Ok(event.flatten().transpose()?.unwrap_or(Event::End))
    });
}

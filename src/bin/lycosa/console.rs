//! `lycosa console`: Lua statements in, and YAML out, on a lycosa or a Tarantool node.

use std::cell::RefCell;
use std::rc::Rc;

use clap::{ArgMatches, Command};
use lycosa::internal::admin::Session;
use lycosa::internal::interpreter::Input;
use tokio::runtime::{Builder, Runtime};

use crate::arguments::{Given, node, print};
use crate::{Outcome, terminal};

pub fn command() -> Command {
    Command::new("console")
        .about("Run Lua on a node, from the terminal or from standard input")
        .arg(node())
}

/// The editor blocks, and asks the node for completions from within.
struct Node {
    session: RefCell<Session>,
    runtime: Runtime,
}

impl Node {
    /// Returns false, and runs nothing, if the statement `may_go_on` and is unfinished.
    fn run(&self, statement: &str, may_go_on: bool) -> Outcome<bool> {
        let mut session = self.session.borrow_mut();
        let show_push = |value| _ = print([format!("--- {value}\n...")]);
        let output = self.runtime.block_on(session.evaluate(statement, may_go_on, show_push))?;
        print(output.as_deref().map(str::trim_end)).map(|()| output.is_some())
    }

    fn complete(&self, word: &str) -> Vec<String> {
        self.runtime.block_on(self.session.borrow_mut().complete(word)).unwrap_or_default()
    }
}

pub fn run(arguments: &ArgMatches) -> Outcome {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let target = arguments.target()?;
    let node = Rc::new(Node { session: runtime.block_on(target.open())?.into(), runtime });
    let completing = node.clone();
    let mut terminal = terminal::open(Box::new(move |word| completing.complete(word)))?;
    let name = target.label();
    let (first, further) = (format!("{name}> "), format!("{:1$}> ", "", name.chars().count()));
    let mut statement = String::new();
    loop {
        match terminal.read_line(if statement.is_empty() { &first } else { &further })? {
            Input::Line(line) if statement.is_empty() && line.trim().is_empty() => {}
            Input::Line(line)
                if statement.is_empty() && ["\\q", "\\quit"].contains(&line.trim()) =>
            {
                return Ok(());
            }
            Input::Line(line) => {
                statement += &line;
                if node.run(&statement, true)? {
                    terminal.remember(&std::mem::take(&mut statement));
                } else {
                    statement.push('\n');
                }
            }
            Input::Interrupted => statement.clear(),
            Input::End if statement.is_empty() => return Ok(()),
            // The node says what it lacks.
            Input::End => return node.run(&statement, false).map(drop),
        }
    }
}

//! Running the functions of functional indexes.
//!
//! Those are pure, and are needed on any thread and before any script has run. So each thread that needs one has a
//! sandbox for them alone.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::codec::FormatId;
use super::fibers::DEFAULT_SLICE;
use super::vm::{Job, Lua, Value, Worker};
use super::{CURRENT, Runtime, Setup};
use crate::storage::KeyFunction;

const MAX_MEMORY: usize = 256 << 20;
/// The sandbox is made anew when it has compiled so many functions. Each redefinition of a space brings one.
const MAX_FUNCTIONS: usize = 4096;

struct Sandbox {
    /// It comes first, since its Lua stack belongs to the runtime.
    worker: Worker,
    formats: HashMap<u64, FormatId>,
    runtime: Rc<Runtime>,
}

thread_local! {
    static SANDBOX: RefCell<Option<Sandbox>> = const { RefCell::new(None) };
}

/// Makes this process build its functional indexes.
pub fn serve_indexes() {
    crate::storage::set_evaluator(evaluate);
}

fn evaluate(function: &KeyFunction, tuple: &[u8]) -> Result<Vec<u8>, String> {
    let outer = CURRENT.take();
    let outcome = SANDBOX.with_borrow_mut(|sandbox| {
        sandbox.take_if(|sandbox| sandbox.formats.len() >= MAX_FUNCTIONS);
        match sandbox {
            Some(sandbox) => sandbox,
            None => sandbox.insert(Sandbox::start()?),
        }
        .run(function, tuple)
    });
    outer.iter().for_each(|outer| outer.vm.interrupts.make_current());
    CURRENT.set(outer);
    outcome
}

impl Sandbox {
    fn start() -> Result<Self, String> {
        let setup = Setup { invocation: None, command: None, exit: Box::new(drop) };
        let runtime = Runtime::start(setup).map_err(|error| error.message)?;
        runtime.vm.memory.set_limit(MAX_MEMORY);
        let worker = Worker::new(&runtime.vm).map_err(|error| error.to_string())?;
        Ok(Self { worker, formats: HashMap::default(), runtime })
    }

    fn run(&mut self, function: &KeyFunction, tuple: &[u8]) -> Result<Vec<u8>, String> {
        let (runtime, serial) = (self.runtime.clone(), function.serial);
        CURRENT.set(Some(runtime.clone()));
        // The Lua side needs the source only at the first call.
        let known = self.formats.get(&serial).copied();
        let format = known
            .unwrap_or_else(|| runtime.schema.intern(function.field_names.clone(), Arc::default()));
        let (source, tuple) = (known.is_none().then(|| function.source.clone()), tuple.to_vec());
        let outcome = Rc::new(Cell::new(Err(String::new())));
        let slot = outcome.clone();
        let job: Job = Box::new(move |lua| {
            let call = |lua: &mut Lua| {
                let (hook, mut values) = (runtime.push_hook(lua, "index_key")?, Vec::new());
                lua.push_number(serial as f64);
                runtime.types.push_tuple(lua, format, &tuple);
                if let Some(source) = &source {
                    lua.push_str(&source.name);
                    lua.push_str(&source.body);
                    lua.push_bool(source.is_sandboxed);
                }
                lua.call(hook, None);
                runtime.encoder(&mut values).rest(lua, hook).map(|()| values)
            };
            let values = runtime
                .vm
                .protected(lua, |lua| call(lua).unwrap_or_else(|it| runtime.raise(lua, it)));
            slot.set(values.map_err(|_| match lua.last() {
                Value::Str(text) => String::from_utf8_lossy(text).into_owned(),
                _ => "it has raised an error".to_owned(),
            }));
        });
        let vm = &self.runtime.vm;
        vm.interrupts.make_current();
        vm.interrupts.begin(DEFAULT_SLICE);
        vm.memory.enforce();
        self.worker.resume(Some(job));
        vm.memory.relax();
        vm.interrupts.end();
        outcome.replace(Ok(Vec::new())).inspect(|_| _ = self.formats.insert(serial, format))
    }
}
